"""TabM (Gorishniy et al., 2025): an ensemble of perceptrons that share most of their weights."""

from typing import Any, ClassVar, Literal

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.parts import (
    NUMBERS,
    Activation,
    activation_op,
    ingress_of,
    numbers_and_categories,
)
from torchpipes.params.tuning import to_tune
from torchpipes.pipeops.layers.ensemble import ScaleInit
from torchpipes.registry.lookups import mlr_learners, nn, po
from torchpipes.training.settings import EARLY_STOPPING


class _TabM(Preset):
    default_optimizer = "adamw"
    training_defaults = EARLY_STOPPING | {"clip_norm": 1.0, "opt.lr": 2e-3, "opt.weight_decay": 3e-4}
    default_search_space: ClassVar = {
        "n_blocks": to_tune(1, 4),
        "d_block": to_tune([128, 256, 512]),
        "dropout": to_tune([0.0, 0.1, 0.25, 0.4]),
        "num_embeddings": to_tune(["none", "piecewise_linear"]),
        "opt.lr": to_tune(1e-4, 5e-3, logscale=True),
        "opt.weight_decay": to_tune(1e-4, 1e-1, logscale=True),
    }

    class Params(params.Params):
        arch_type: Literal["tabm", "tabm-mini"] = Field(
            "tabm", description='In "tabm-mini", members have only their first factors and their heads to themselves.'
        )
        k: PositiveInt = Field(32, description="The number of members.")
        n_blocks: NonNegativeInt | None = Field(None, description="By default 3, or 2 with embeddings.")
        d_block: PositiveInt = 512
        dropout: params.Probability = 0.1
        activation: Activation = Field("relu", description="A key of `nn`, or a module class.")
        start_scaling_init: ScaleInit | None = Field(None, description='By default signs, or "normal" with embeddings.')
        num_embeddings: Literal["none", "linear_relu", "periodic", "piecewise_linear"] = "none"
        d_embedding: PositiveInt | None = Field(None, description="By default 32, 24 or 16, in that order.")
        embedding_activation: bool | None = Field(None, description="A ReLU after them; by default, unless piecewise.")
        n_frequencies: PositiveInt = 48
        frequency_init_scale: PositiveFloat = 0.01
        lite: bool = Field(False, description="The periodic embeddings share their linear map.")
        n_bins: PositiveInt = 48

        @pydantic.model_validator(mode="after")
        def _lite_needs_an_activation(self) -> Any:
            if self.num_embeddings == "periodic" and self.lite and self.embedding_activation is False:
                raise ValueError("lite needs embedding_activation: the next linear layer would absorb the shared map")
            return self

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        embedding = _embedding(param_vals)
        numbers = chain_graphs([ingress_of("numbers", NUMBERS), *embedding])
        categories = ingress_of("one_hot", ~NUMBERS, po("encode"))
        start = param_vals.start_scaling_init or ("normal" if embedding else "random-signs")
        members = [numbers, categories] >> nn("ensemble_scale", k=param_vals.k, initialization=start)
        n_blocks = (2 if embedding else 3) if param_vals.n_blocks is None else param_vals.n_blocks
        blocks = [
            _linear(param_vals, number) >> activation_op(param_vals.activation) >> nn("dropout", p=param_vals.dropout)
            for number in range(n_blocks)
        ]
        return chain_graphs([numbers_and_categories("scalequantile"), members, *blocks, nn("ensemble_head")])


def _linear(values: params.ParamVals, number: int) -> Any:
    if values.arch_type == "tabm-mini":
        return nn("linear", out_features=values.d_block)
    return nn("batch_ensemble_linear", out_features=values.d_block, scale_input=number > 0)


def _embedding(values: params.ParamVals) -> list[GraphLike]:
    kind, width = values.num_embeddings, values.d_embedding
    if kind == "none":
        return []
    if kind == "linear_relu":
        op = nn("tokenizer_num", d_token=width or 32)
    elif kind == "periodic":
        waves = {name: values[name] for name in ("n_frequencies", "frequency_init_scale", "lite")}
        op = nn("periodic_embedding", d_embedding=width or 24, **waves)
    else:
        op = nn("piecewise_linear_embedding", d_embedding=width or 16, n_bins=values.n_bins)
    is_activated = kind != "piecewise_linear" if values.embedding_activation is None else values.embedding_activation
    return [op, nn("relu")] if is_activated else [op]


@mlr_learners.builtin
class ClassifTabM(_TabM):
    """`k` perceptrons that share most weights, for classification, from a raw frame."""

    default_id = "classif.tabm"


@mlr_learners.builtin
class RegrTabM(_TabM):
    """`k` perceptrons that share most weights, for regression, from a raw frame."""

    default_id = "regr.tabm"
