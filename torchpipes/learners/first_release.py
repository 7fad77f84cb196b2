"""The migration of version 0.1's checkpoints: their fits go on with the defaults that they began with."""

from collections.abc import Container, Mapping
from typing import Any

from torchpipes.data.selectors import selector_none
from torchpipes.graph.graph import Graph
from torchpipes.pipeops.model import PipeOpTorchModel
from torchpipes.pipeops.preprocessing.spacing import Respace
from torchpipes.training.settings import EARLY_STOPPING

_OF_MLP = {"epochs": 100, "patience": 0}


def restore_defaults(
    graph: Graph, model: PipeOpTorchModel, identity: Mapping[str, Any], learner_id: str, given: Container[str]
) -> None:
    """No graph had `respace`, `mlp` did not stop early, and `realmlp` went by the error rate for rare classes too.

    `identity` is the checkpoint's, and `given` are the names that the user has set.
    """
    for op in graph.pipeops.values():
        if isinstance(op, Respace):
            op.param_set["affect_columns"] = selector_none()
    if learner_id.endswith(".mlp"):
        model.param_set.set_values({name: value for name, value in _OF_MLP.items() if name not in given})
    elif identity["number of validation rows"] == "0" and model.param_vals.patience == EARLY_STOPPING["patience"]:
        # A graph that was taken from `mlp` has its defaults as set values.
        defaults = [name for name in _OF_MLP if model.param_vals[name] == EARLY_STOPPING[name]]
        model.param_set.set_values({name: _OF_MLP[name] for name in defaults})
    elif (
        learner_id == "classif.realmlp"
        and not model.param_vals.measures_valid
        and "classif.ce" in identity["measures_valid"]
    ):
        model.param_set["measures_valid"] = "classif.ce"
