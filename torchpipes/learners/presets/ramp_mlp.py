"""A small perceptron on ramps, with one quick cycle of training: what `auto` bags."""

from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.data.selectors import selector_cardinality_greater_than
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.parts import embedded_levels, ingress_of, numbers_and_categories
from torchpipes.params.tuning import to_tune
from torchpipes.registry.lookups import mlr_learners, nn, po


class _RampMlp(Preset):
    default_optimizer = "adamw_scaled"
    default_callbacks = ("lr_triangle",)
    training_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 48,
        "validate": 0.125,
        "eval_freq": 2,
        "opt.lr": 0.025,
        "opt.betas": (0.9, 0.95),
        "opt.weight_decay": 0.02,
        "opt.lr_factors": {"ramp_linear.scale": 20.0},
        # Free factors on weights that decay fast make the network do without the features that it does not need.
        "opt.decay_factors": {
            "ramp_linear.weight": 50.0,
            "ramp_linear.scale": 2.5,
            "tokenizer_categ.*": 50.0,
            "levels.*": 50.0,
        },
    }
    default_search_space: ClassVar = {
        "n_layers": to_tune(1, 3),
        "p": to_tune([0.0, 0.05, 0.15, 0.3]),
        "ramp_height": to_tune(0.5, 6.0, logscale=True),
        "opt.lr": to_tune(0.005, 0.05, logscale=True),
        "opt.weight_decay": to_tune(0.003, 0.1, logscale=True),
    }

    class Params(params.Params):
        n_layers: PositiveInt = Field(2, description="Hidden layers, the one on the ramps included.")
        neurons: PositiveInt = Field(128, description="The hidden layers' width.")
        p: params.Probability = Field(0.0, description="The dropout after each hidden layer.")
        n_ramps: NonNegativeInt = Field(256, description="For all numbers together.")
        ramp_height: PositiveFloat = Field(4.0, description="Lower ramps give smoother predictions.")
        max_levels: int = Field(64, ge=2, description="A category's rarer levels are pooled.")
        max_one_hot: PositiveInt = Field(64, description="A category with more levels is embedded.")
        d_token: PositiveInt = Field(8, description="For each embedded category.")

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        width, finish = param_vals.neurons, nn("silu") >> nn("dropout", p=param_vals.p)
        many = selector_cardinality_greater_than(param_vals.max_one_hot)
        numbers = ingress_of("numbers", ~many, po("encode", max_levels=param_vals.max_one_hot)) >> nn("smooth_clip")
        first = numbers >> nn(
            "ramp_linear", out_features=width, n_ramps=param_vals.n_ramps, height=param_vals.ramp_height
        )
        if param_vals.max_levels > param_vals.max_one_hot:
            embedded = embedded_levels(many, d_token=param_vals.d_token)
            first = [first, embedded >> nn("linear", id="levels", out_features=width, bias=False)] >> nn("merge_sum")
        others = [nn("linear", out_features=width) >> finish] * (param_vals.n_layers - 1)
        table = numbers_and_categories("scaleiqr", param_vals.max_levels)
        return chain_graphs([table, first, finish, *others, nn("head")])


@mlr_learners.builtin
class ClassifRampMlp(_RampMlp):
    """A small perceptron on piecewise-linear ramps, for classification, from a raw frame. `classif.auto` bags it."""

    default_id = "classif.ramp_mlp"


@mlr_learners.builtin
class RegrRampMlp(_RampMlp):
    """A small perceptron on piecewise-linear ramps, for regression, from a raw frame. `regr.auto` bags it."""

    default_id = "regr.ramp_mlp"
