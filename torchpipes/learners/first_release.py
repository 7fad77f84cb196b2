"""The migration of version 0.1's checkpoints: their fits go on with the data as that version prepared them."""

from collections.abc import Container

from torchpipes.data.selectors import selector_none
from torchpipes.graph.graph import Graph
from torchpipes.pipeops.model import PipeOpTorchModel
from torchpipes.pipeops.preprocessing.spacing import Respace

_OF_MLP = {"epochs": 100, "patience": 0}


def restore_defaults(graph: Graph, model: PipeOpTorchModel, learner_id: str, given: Container[str]) -> None:
    """No graph had `respace`, and `mlp` ran 100 epochs without stopping early. The user has set the `given` names."""
    for op in graph.pipeops.values():
        if isinstance(op, Respace):
            op.param_set["affect_columns"] = selector_none()
    if learner_id.endswith(".mlp"):
        model.param_set.set_values({name: value for name, value in _OF_MLP.items() if name not in given})
