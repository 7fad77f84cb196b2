"""The multi-layer perceptron."""

from typing import Any, ClassVar

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes import params
from torchpipes.data.task import Task
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.network import model_op
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.parts import Activation, activation_op
from torchpipes.params.tuning import to_tune
from torchpipes.registry.lookups import mlr_learners, nn, po, ppl
from torchpipes.training.settings import EARLY_STOPPING


class _Mlp(Preset):
    training_defaults = EARLY_STOPPING
    default_search_space: ClassVar = {
        "neurons": to_tune([(64, 64), (128, 128), (256, 256), (128, 128, 128), (256, 256, 256)]),
        "p": to_tune([0.0, 0.1, 0.25, 0.4]),
        "opt.lr": to_tune(1e-4, 1e-2, logscale=True),
        "opt.weight_decay": to_tune(1e-7, 1e-2, logscale=True),
    }

    class Params(params.Params):
        neurons: PositiveInt | tuple[PositiveInt, ...] = Field((128, 128), description="The hidden layers' widths.")
        n_layers: NonNegativeInt | None = Field(None, description="Repeats a single width.")
        p: params.Probability = Field(0.1, description="The dropout after each hidden layer.")
        activation: Activation = Field("relu", description="A key of `nn`, or a module class.")
        activation_args: dict[str, Any] = Field(default_factory=dict)

        @pydantic.model_validator(mode="after")
        def _one_width_to_repeat(self) -> Any:
            if self.n_layers is not None and isinstance(self.neurons, tuple) and len(set(self.neurons)) != 1:
                raise ValueError(f"n_layers repeats one width, but neurons is {self.neurons}")
            return self

    def _defaults(self) -> dict[str, Any]:
        """Early stopping, unless the user has said how long to train, or that no rows are to be held out."""
        given = model_op(self._parts["training"]).param_set.values
        has_own_plan = "epochs" in given or given.get("patience") == 0 or given.get("validate", 0) is None
        return {} if has_own_plan else super()._defaults()

    def _defaults_for(self, task: Task) -> dict[str, Any]:
        """No early stopping by default if there are too few rows to hold some out."""
        is_unasked = self._defaults() and not {"validate", "patience"} & self.param_set.values.keys()
        return {"patience": 0} if is_unasked and not _can_spare_rows(task) else {}

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        widths = (param_vals.neurons,) if isinstance(param_vals.neurons, int) else param_vals.neurons
        if param_vals.n_layers is not None:
            widths = widths[:1] * param_vals.n_layers
        activation = activation_op(param_vals.activation, **param_vals.activation_args)
        hidden = [nn("linear", out_features=width) >> activation >> nn("dropout", p=param_vals.p) for width in widths]
        return chain_graphs([ppl("robustify"), po("torch_ingress_num", lazy=True), *hidden, nn("head")])


def _can_spare_rows(task: Task) -> bool:
    n_rows = task.nrow if task.weights is None else np.count_nonzero(task.weights)
    return bool(n_rows >= 30) and (task.groups is None or len(np.unique(task.groups)) > 1)


@mlr_learners.builtin
class ClassifMlp(_Mlp):
    """A multi-layer perceptron for classification, from a raw frame."""

    default_id = "classif.mlp"


@mlr_learners.builtin
class RegrMlp(_Mlp):
    """A multi-layer perceptron for regression, from a raw frame."""

    default_id = "regr.mlp"
