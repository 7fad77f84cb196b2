"""RealMLP with its tuned defaults (Holzmueller et al., 2024)."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.data.selectors import selector_cardinality_greater_than, selector_union
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.parts import NUMBERS, embedded_levels, ingress_of, numbers_and_categories
from torchpipes.params.tuning import to_tune
from torchpipes.pipeops.layers.activations import BlendedActivation
from torchpipes.registry.lookups import mlr_learners, nn, po
from torchpipes.training.settings import LAST_OF_EQUALS

_TRAINING: dict[str, Any] = {
    "epochs": 256,
    "batch_size": 256,
    "validate": 0.2,
    "opt.betas": (0.9, 0.95),
    "opt.weight_decay": 0.02,
    "opt.lr_factors": {"feature_scale.*": 6.0, "pbld_embedding.*": 0.1, "*activation.weight": 0.1, "*.bias": 0.1},
    "opt.decay_factors": {"*linear.bias": 0.0, "head.bias": 0.0},
    "opt.by_fan_in": ("*linear.weight", "head.weight"),
}
# The loss is best long before the errors are.
_BY_ERROR_RATE = {"measures_valid": "classif.ce", "min_delta": LAST_OF_EQUALS}
_SEARCH_SPACE = {
    "p": to_tune([0.0, 0.15, 0.3]),
    "activation": to_tune(["relu", "selu", "mish"]),
    "frequency_init_scale": to_tune(0.05, 0.5, logscale=True),
    "opt.lr": to_tune(0.02, 0.3, logscale=True),
    "opt.weight_decay": to_tune([0.0, 0.02]),
}


class _Params(params.Params):
    n_layers: PositiveInt = 3
    neurons: PositiveInt = Field(256, description="The hidden layers' width.")
    p: params.Probability = Field(0.15, description="The dropout after each hidden layer.")
    activation: BlendedActivation = "selu"
    d_embedding: Annotated[int, Field(ge=2)] = Field(4, description="For each number.")
    n_frequencies: PositiveInt = 16
    frequency_init_scale: PositiveFloat = 0.1
    max_one_hot: NonNegativeInt = Field(8, description="A category with more levels is embedded.")
    d_token: PositiveInt = Field(8, description="For each embedded category.")


class _RealMlp(Preset):
    default_optimizer = "adamw_scaled"
    default_callbacks = ("init_from_data", "lr_coslog", "fade_regularization")

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        waves = {name: param_vals[name] for name in ("d_embedding", "n_frequencies", "frequency_init_scale")}
        many = selector_cardinality_greater_than(param_vals.max_one_hot + 1)  # one level is for the rare ones
        numbers = ingress_of("numbers", NUMBERS) >> nn("smooth_clip") >> nn("pbld_embedding", **waves) >> nn("flatten")
        one_hot = ingress_of("one_hot", ~selector_union(NUMBERS, many), po("encode"), po("scaleiqr"))
        embedded = embedded_levels(many, d_token=param_vals.d_token, initialization="normal")
        features = [numbers, one_hot >> nn("smooth_clip"), embedded] >> nn("merge_cat") >> nn("feature_scale")
        activation = nn("parametric_activation", activation=param_vals.activation)
        hidden = nn("linear", out_features=param_vals.neurons) >> activation >> nn("dropout", p=param_vals.p)
        layers = nn("block", hidden, n_blocks=param_vals.n_layers)
        return chain_graphs([numbers_and_categories("scaleiqr", max_levels=256), features, layers, nn("head")])


@mlr_learners.builtin
class ClassifRealMlp(_RealMlp):
    """A perceptron with numeric embeddings and a tuned training recipe, for classification, from a raw frame."""

    default_id = "classif.realmlp"
    training_defaults = _TRAINING | {"opt.lr": 0.04, "loss.label_smoothing": 0.1, "calibrate": True} | _BY_ERROR_RATE
    default_search_space = _SEARCH_SPACE | {"loss.label_smoothing": to_tune([0.0, 0.1])}
    Params = _Params

    def _defaults_for(self, task: Task) -> dict[str, Any]:
        """Where the plain error rate is not the aim, or cannot tell the epochs apart, the loss picks the best epoch."""
        given = self.param_set.values
        has_other_aim = task.task_type != "classif" or self.config.loss or given.get("loss.class_weight") is not None
        goes_by_loss = "measures_valid" not in given and (has_other_aim or _is_mostly_one_class(task))
        return {"measures_valid": ()} if goes_by_loss else {}


def _is_mostly_one_class(task: Task) -> bool:
    return isinstance(task, TaskClassif) and bool((totals := task.class_totals()).max() > 0.9 * totals.sum())


@mlr_learners.builtin
class RegrRealMlp(_RealMlp):
    """A perceptron with numeric embeddings and a tuned training recipe, for regression, from a raw frame."""

    default_id = "regr.realmlp"
    training_defaults = _TRAINING | {"opt.lr": 0.2}
    default_search_space = _SEARCH_SPACE

    class Params(_Params):
        activation: BlendedActivation = "mish"
