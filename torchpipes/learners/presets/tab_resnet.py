"""The residual network for tables (Gorishniy et al., 2021)."""

from typing import Any, ClassVar

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.parts import numbers_and_categories
from torchpipes.params.tuning import to_tune
from torchpipes.registry.lookups import mlr_learners, nn, po
from torchpipes.training.settings import EARLY_STOPPING


class _TabResNet(Preset):
    default_optimizer = "adamw"
    training_defaults = EARLY_STOPPING | {"opt.lr": 1e-3, "opt.weight_decay": 1e-5}
    default_search_space: ClassVar = {
        "n_blocks": to_tune(1, 4),
        "d_block": to_tune([64, 128, 192, 256]),
        "dropout1": to_tune(0.0, 0.5),
        "dropout2": to_tune([0.0, 0.1, 0.25]),
        "opt.lr": to_tune(1e-4, 1e-2, logscale=True),
        "opt.weight_decay": to_tune(1e-6, 1e-1, logscale=True),
    }

    class Params(params.Params):
        n_blocks: NonNegativeInt = 2
        d_block: PositiveInt = Field(192, description="The width between the blocks.")
        d_hidden: PositiveInt | None = Field(None, description="The width inside a block. Set this or the multiplier.")
        d_hidden_multiplier: PositiveFloat | None = Field(None, description="That width over `d_block`; by default 2.")
        dropout1: params.Probability = Field(0.15, description="After a block's first linear layer.")
        dropout2: params.Probability = Field(0.0, description="After its second.")

        @pydantic.model_validator(mode="after")
        def _one_width(self) -> Any:
            if self.d_hidden and self.d_hidden_multiplier:
                raise ValueError("set d_hidden or d_hidden_multiplier, not both")
            return self

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        width = param_vals.d_block
        d_hidden = param_vals.d_hidden or max(int(width * (param_vals.d_hidden_multiplier or 2)), 1)
        widen = nn("batch_norm1d") >> nn("linear", out_features=d_hidden) >> nn("relu")
        narrow = nn("dropout", p=param_vals.dropout1) >> nn("linear", out_features=width)
        block = [po("nop"), widen >> narrow >> nn("dropout", p=param_vals.dropout2)] >> nn("merge_sum")
        inputs = numbers_and_categories("scalequantile") >> po("encode") >> po("torch_ingress_num", lazy=True)
        blocks = nn("block", block, n_blocks=param_vals.n_blocks)
        return chain_graphs([inputs, nn("linear", id="stem", out_features=width), blocks, nn("head")])


@mlr_learners.builtin
class ClassifTabResNet(_TabResNet):
    """A residual network with batch norm for classification, from a raw frame."""

    default_id = "classif.tab_resnet"


@mlr_learners.builtin
class RegrTabResNet(_TabResNet):
    """A residual network with batch norm for regression, from a raw frame."""

    default_id = "regr.tab_resnet"
