"""The block of the FT-Transformer."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import pydantic
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.activations import GEGLU, ReGLU
from torchpipes.pipeops.layers.attention import check_sequence
from torchpipes.pipeops.layers.base import (
    Axes,
    FloatLayer,
    OptionalTask,
    builtin,
)
from torchpipes.pipeops.layers.padding import MaskedLayer
from torchpipes.shapes import Shapes
from torchpipes.shapes.relations import exceeds
from torchpipes.tape import Grads, Recorded, Tape, detached, grad_of, record_layer, rule, rule_for
from torchpipes.tape.masks import can_draw
from torchpipes.tape.torch_layers import record_dropout, record_linear

ModuleFactory = Callable[..., torch.nn.Module]


def _can_record(block: "FTBlock") -> bool:
    """Whether the block normalizes first, and all its parts have rules."""
    attention, parts = block.attention, (block.attention_norm, block.ffn_norm, *block.ffn, block.residual_dropout)
    is_usual = type(attention) is torch.nn.MultiheadAttention and (not attention.dropout or can_draw(attention.dropout))
    return block.prenormalization and is_usual and all(map(rule_for, parts))


class FTBlock(torch.nn.Module):
    """Attention and then a feed-forward network, each added to its input (Gorishniy et al., 2021)."""

    def __init__(self, d_token: int, values: ParamVals) -> None:
        super().__init__()
        self.prenormalization, self.query_idx = values.prenormalization, values.query_idx and list(values.query_idx)
        has_first_norm = not (values.prenormalization and values.is_first_layer)
        self.attention_norm = values.attention_normalization(d_token) if has_first_norm else torch.nn.Identity()
        self.attention = torch.nn.MultiheadAttention(
            d_token, values.attention_n_heads, values.attention_dropout, values.attention_bias, batch_first=True
        )
        for weight in self.attention.in_proj_weight.detach().chunk(3):
            if values.attention_initialization == "kaiming":
                torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
            else:
                torch.nn.init.xavier_uniform_(weight, gain=1 / math.sqrt(2))
        d_hidden = values.ffn_d_hidden or max(round(d_token * values.ffn_d_hidden_multiplier), 1)
        activation = values.ffn_activation()
        is_gated = isinstance(activation, ReGLU | GEGLU | torch.nn.GLU)
        self.ffn_norm = values.ffn_normalization(d_token)
        self.ffn = torch.nn.Sequential(
            torch.nn.Linear(d_token, d_hidden * (1 + is_gated), values.ffn_bias_first),
            activation,
            torch.nn.Dropout(values.ffn_dropout),
            torch.nn.Linear(d_hidden, d_token, values.ffn_bias_second),
        )
        self.residual_dropout = torch.nn.Dropout(values.residual_dropout)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Any:
        padding = None if mask is None else ~mask
        keys = self.attention_norm(input) if self.prenormalization else input
        queries, x = (keys, input) if self.query_idx is None else (keys[:, self.query_idx], input[:, self.query_idx])
        x = x + self.residual_dropout(self.attention(queries, keys, keys, padding, need_weights=False)[0])
        if self.prenormalization:
            return x + self.residual_dropout(self.ffn(self.ffn_norm(x)))
        x = self.attention_norm(x)
        return self.ffn_norm(x + self.residual_dropout(self.ffn(x)))

    @rule(applies=_can_record)
    def record(self, tape: Tape, x: Tensor, mask: Tensor | None = None) -> Recorded:
        keys, norm_backward = _chain(tape, [self.attention_norm], x)
        places = self.query_idx and torch.tensor(self.query_idx) % x.shape[1]

        def chosen(tokens: Tensor) -> Tensor:
            if places is None:
                return tokens
            return tape.result((len(x), len(places), x.shape[2]), torch.index_select, tokens, 1, places)

        def add_chosen(total: Tensor, part: Tensor) -> None:
            tape.call(*((total.add_, part) if places is None else (total.index_add_, 1, places, part)))

        attended, attention_backward = _attention(tape, self.attention, chosen(keys), keys, mask)
        update, update_backward = _chain(tape, [self.attention.out_proj, self.residual_dropout], attended)
        middle = tape.total([chosen(x), update])
        fed, fed_backward = _chain(tape, [self.ffn_norm, *self.ffn, self.residual_dropout], middle)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            by_middle = fed_backward(dy)
            tape.call(by_middle.add_, dy)
            by_queries, by_keys = attention_backward(update_backward(by_middle))
            add_chosen(by_keys, by_queries)
            dx = norm_backward(by_keys)
            add_chosen(dx, by_middle)
            return [dx, None][: len(wanted)]

        return tape.total([middle, fed]), backward


@builtin
class FTTransformerBlock(MaskedLayer, FloatLayer):
    """A block of the FT-Transformer. Keeps the shape, or only the tokens `query_idx`."""

    default_id = "nn_ft_transformer_block"

    class Params(params.Params):
        attention_n_heads: PositiveInt = 8
        attention_dropout: params.Probability = 0.2
        attention_initialization: Literal["kaiming", "xavier"] = "kaiming"
        attention_normalization: ModuleFactory = torch.nn.LayerNorm
        attention_bias: bool = True
        ffn_d_hidden: PositiveInt | None = Field(None, description="Set this or the multiplier.")
        ffn_d_hidden_multiplier: PositiveFloat | None = Field(None, description="The hidden width over the token's.")
        ffn_dropout: params.Probability = 0.1
        ffn_activation: ModuleFactory = ReGLU
        ffn_normalization: ModuleFactory = torch.nn.LayerNorm
        ffn_bias_first: bool = True
        ffn_bias_second: bool = True
        residual_dropout: params.Probability = 0.0
        prenormalization: bool = True
        is_first_layer: bool = Field(False, description="With prenormalization, leaves out the attention's norm.")
        query_idx: Axes | None = Field(None, description="The tokens that query; all are keys.")

        @pydantic.field_validator("query_idx")
        @classmethod
        def _as_tuple(cls, positions: Any) -> Any:
            return (positions,) if isinstance(positions, int) else positions

        @pydantic.model_validator(mode="after")
        def _one_width(self) -> Any:
            if (self.ffn_d_hidden is None) == (self.ffn_d_hidden_multiplier is None):
                raise ValueError("set exactly one of ffn_d_hidden and ffn_d_hidden_multiplier")
            return self

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape, queries = shapes_in[0], param_vals.query_idx
        check_sequence(shape, param_vals.attention_n_heads, "attention_n_heads")
        if queries is None:
            return [shape]
        if exceeds(max(max(queries) + 1, -min(queries)), shape[1]):
            raise ShapeError(f"query_idx={queries} is out of range for {shape[1]} tokens.")
        return [shape.resized(1, len(queries))]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return FTBlock(int(shapes_in[0][-1]), param_vals)


def _chain(tape: Tape, layers: Iterable[torch.nn.Module], x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    backwards: list[Any] = []
    for layer in layers:
        x, backward = record_layer(tape, layer, x)
        backwards.append(backward)

    def through(dy: Tensor) -> Tensor:
        for backward in reversed(backwards):
            [dy] = backward(dy, [True])
        return dy

    return x, through


def _attention(
    tape: Tape, layer: torch.nn.MultiheadAttention, queries: Tensor, keys: Tensor, mask: Tensor | None
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Up to the output's projection. The backward pass gives the gradients of the queries and of the keys."""

    def by_head(tokens: Tensor) -> Tensor:
        return tape.copy_of(tokens.unflatten(2, (layer.num_heads, layer.head_dim)).transpose(1, 2))

    def by_token(heads: Tensor) -> Tensor:
        return tape.copy_of(heads.transpose(1, 2)).flatten(2)

    own = detached([layer], stacked=True)
    thirds = zip((queries, keys, keys), _thirds(own.in_proj_weight), _thirds(own.in_proj_bias), strict=True)
    projections = [record_linear(tape, *given) for given in thirds]
    q, k, v = (by_head(projected) for projected, _ in projections)
    scores, scale = tape.matmul(q, k.mT), layer.head_dim**-0.5
    tape.call(scores.mul_, scale)
    if mask is not None:
        tape.call(scores.add_, tape.elementwise(torch.log, mask)[:, None, None])
    shares = tape.elementwise(torch.softmax, scores, -1)
    kept, dropout_backward = record_dropout(tape, lambda: layer.dropout * layer.training, shares)

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        dy = by_head(dy)
        by_share: Any = dropout_backward(tape.matmul(dy, v.mT), [True])[0]
        tape.call(by_share.mul_, shares)
        tape.call(
            by_share.addcmul_, shares, tape.result((*shares.shape[:-1], 1), torch.sum, by_share, -1, True), value=-1
        )
        tape.call(by_share.mul_, scale)
        grads = (tape.matmul(by_share, k), tape.matmul(by_share.mT, q), tape.matmul(kept.mT, dy))
        by_input: list[Any] = [
            own(by_token(grad), [True])[0] for (_, own), grad in zip(projections, grads, strict=True)
        ]
        tape.call(by_input[1].add_, by_input[2])
        return by_input[0], by_input[1]

    return by_token(tape.matmul(kept, v)), backward


def _thirds(packed: Tensor | None) -> Sequence[Any]:
    """The parts of a weight, with those of its gradient, for the queries, the keys and the values."""
    parts: Sequence[Any] = [None] * 3 if packed is None else packed.chunk(3, 1)
    if (grad := grad_of(packed)) is not None:
        for part, own in zip(parts, grad.chunk(3, 1), strict=True):
            part.grad = own
    return parts
