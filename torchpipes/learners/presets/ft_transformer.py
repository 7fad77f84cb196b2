"""The FT-Transformer (Gorishniy et al., 2021): attention among a row's features."""

from typing import Any, ClassVar

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes import params
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.parts import numbers_and_categories
from torchpipes.params.tuning import to_tune
from torchpipes.pipeops.layers.ft_transformer import FTTransformerBlock
from torchpipes.pipeops.layers.tokens import Initialization
from torchpipes.registry.lookups import mlr_learners, nn, po
from torchpipes.training.settings import EARLY_STOPPING

_OF_A_BLOCK: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in FTTransformerBlock.Params.model_fields.items()
    if name not in ("is_first_layer", "query_idx")
}


class _OwnParams(params.Params):
    n_blocks: NonNegativeInt = 3
    d_token: PositiveInt = Field(192, description="A multiple of `attention_n_heads`.")
    init_token: Initialization = "uniform"

    @pydantic.model_validator(mode="after")
    def _one_width(self) -> Any:
        if vars(self)["ffn_d_hidden"] and vars(self)["ffn_d_hidden_multiplier"]:
            raise ValueError("set ffn_d_hidden or ffn_d_hidden_multiplier, not both")
        return self


class _FTTransformer(Preset):
    default_optimizer = "adamw"
    training_defaults = EARLY_STOPPING | {"opt.lr": 1e-4, "opt.weight_decay": 1e-5}
    default_search_space: ClassVar = {
        "n_blocks": to_tune(1, 4),
        "d_token": to_tune([48, 96, 192]),
        "attention_dropout": to_tune(0.0, 0.5),
        "ffn_dropout": to_tune(0.0, 0.5),
        "opt.lr": to_tune(3e-5, 1e-3, logscale=True),
    }

    Params = pydantic.create_model("Params", __base__=_OwnParams, **_OF_A_BLOCK)

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        token = {"d_token": param_vals.d_token, "initialization": param_vals.init_token}
        numbers = po("torch_ingress_num", lazy=True) >> nn("tokenizer_num", **token)
        categories = po("torch_ingress_categ") >> nn("tokenizer_categ", **token)
        tokens = [numbers, categories] >> nn("merge_cat", dim=1) >> nn("ft_cls")
        shared = {name: value for name, value in self.param_set.values.items() if name in _OF_A_BLOCK}
        if not (param_vals.ffn_d_hidden or param_vals.ffn_d_hidden_multiplier):
            shared["ffn_d_hidden_multiplier"] = 4 / 3
        last = param_vals.n_blocks - 1  # only the appended token is read after it
        blocks = [
            nn("ft_transformer_block", is_first_layer=not number, query_idx=-1 if number == last else None, **shared)
            for number in range(param_vals.n_blocks)
        ]
        appended = nn("flatten") if blocks else nn("select", id="last_token", dim=1, index=-1)
        head = appended >> nn("layer_norm") >> nn("relu") >> nn("head")
        return chain_graphs([numbers_and_categories("scalequantile", max_levels=256), tokens, *blocks, head])


@mlr_learners.builtin
class ClassifFTTransformer(_FTTransformer):
    """A transformer with a token for each feature, for classification, from a raw frame."""

    default_id = "classif.ft_transformer"


@mlr_learners.builtin
class RegrFTTransformer(_FTTransformer):
    """A transformer with a token for each feature, for regression, from a raw frame."""

    default_id = "regr.ft_transformer"
