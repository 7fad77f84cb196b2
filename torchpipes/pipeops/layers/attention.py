"""Attention over `(batch, length, features)`. The length may be unknown."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.errors import ParamError
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.graph.weightless import FLOATS
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import (
    Arguments,
    OptionalTask,
    builtin,
    known_size,
    require_multiple,
)
from torchpipes.pipeops.layers.padding import MaskedLayer
from torchpipes.shapes import Shape, Shapes, assert_ndim, common_size, is_known

_MASKS = FLOATS | {torch.bool}


def check_sequence(shape: Shape, n_heads: int = 1, name: str = "") -> None:
    """Raise unless the shape is `(batch, length, features)`, with features that the heads can share."""
    assert_ndim(shape, 3)
    require_multiple(known_size(shape, -1, "the features"), "The number of features", n_heads, name)


@builtin
class MultiheadAttention(MaskedLayer):
    """Attention with several heads. The output has the query's shape."""

    default_id, module_generator = "nn_multihead_attention", torch.nn.MultiheadAttention
    input_dtypes = (FLOATS,) * 3
    mixed_input = -1

    class Config(params.Params):
        mode: Literal["self", "cross", "general"] = Field(
            "self", description="The inputs are `input`; `query`, `key_value`; or `query`, `key`, `value`."
        )
        need_weights: bool = Field(False, description="Adds the output `weights`.")

    class Params(params.Params):
        num_heads: PositiveInt
        dropout: params.Probability = 0.0
        bias: bool = True
        add_bias_kv: bool = False
        add_zero_attn: bool = False
        avg_weights: bool = Field(True, description="The weights are `(batch, queries, keys)`, and not by head.")

    @property
    def inname(self) -> Sequence[str]:
        by_mode = {"self": ("input",), "cross": ("query", "key_value"), "general": ("query", "key", "value")}
        return by_mode[self.config.mode]

    @property
    def outname(self) -> Sequence[str]:
        return ("output", "weights") if self.config.need_weights else ("output",)

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        query, key, value = _query_key_value(shapes_in)
        check_sequence(query, param_vals.num_heads, "num_heads")
        check_sequence(key)
        check_sequence(value)
        batch = common_size([query[0], key[0], value[0]], "The batch sizes")
        n_keys = common_size([key[1], value[1]], "The lengths of key and value")
        heads = () if param_vals.avg_weights else (param_vals.num_heads,)
        weights = (batch, *heads, query[1], n_keys + int(param_vals.add_bias_kv + param_vals.add_zero_attn))
        return [query.resized(0, batch), Shape(weights, query.dtype)][: len(self.output)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        query, key, value = _query_key_value(shapes_in[: len(self.input)])
        arguments = dict(param_vals, embed_dim=query[-1], kdim=key[-1], vdim=value[-1], batch_first=True)
        del arguments["avg_weights"]
        return arguments

    def _call_module(self, module: Callable[..., Any], inputs: Sequence[Any], param_vals: ParamVals) -> Any:
        tensors = _query_key_value(inputs[: len(self.input)])
        padding = {"key_padding_mask": ~inputs[-1]} if len(inputs) > len(self.input) else {}
        if self.config.need_weights:
            return module(*tensors, average_attn_weights=param_vals.avg_weights, **padding)
        return module(*tensors, need_weights=False, **padding)[0]


def _query_key_value(inputs: Sequence[Any]) -> list[Any]:
    """Query, key and value, with the last input standing for those that are left out."""
    return [*inputs, *[inputs[-1]] * (3 - len(inputs))]


@builtin
class TransformerEncoderLayer(MaskedLayer):
    """Self-attention and a feed-forward network, each with a skip path and a layer norm. Keeps the shape."""

    default_id, module_generator = "nn_transformer_encoder_layer", torch.nn.TransformerEncoderLayer
    input_dtypes = (FLOATS, _MASKS, _MASKS)

    class Config(params.Params):
        src_mask: bool = Field(False, description="Adds an input of that name: `(length, length)`, or one a head.")
        src_key_padding_mask: bool = Field(False, description="Adds an input of that name: `(batch, length)`.")

    class Params(params.Params):
        nhead: PositiveInt
        dim_feedforward: PositiveInt = 2048
        dropout: params.Probability = 0.1
        activation: Literal["relu", "gelu"] | Callable[..., Any] = "relu"
        layer_norm_eps: PositiveFloat = 1e-5
        norm_first: bool = False
        bias: bool = True
        is_causal: bool = Field(False, description="Each position sees only itself and those before it.")

    @property
    def inname(self) -> Sequence[str]:
        return ("input", *(mask for mask in self.config if self.config[mask]))

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in["input"]
        check_sequence(shape, param_vals.nhead, "nhead")
        if self.config.src_mask:
            if param_vals.is_causal:
                raise ParamError(f"{self.id}: is_causal makes its own mask, so it cannot go with src_mask.")
            mask = shapes_in["src_mask"]
            assert_ndim(mask, (2, 3))
            # A first axis written as None is taken for the batch, but a mask's is not.
            for size in mask[-2:]:
                if is_known(size) or size != shape[0]:
                    common_size([shape[1], size], "The length and the sizes of src_mask")
            if len(mask) == 3 and is_known(mask[0]) and is_known(shape[0]):
                common_size([mask[0], shape[0] * param_vals.nhead], "Axis 0 of src_mask and batch * nhead")
        if self.config.src_key_padding_mask:
            assert_ndim(shapes_in["src_key_padding_mask"], 2)
            for sizes in zip(shape, shapes_in["src_key_padding_mask"], strict=False):
                common_size(sizes, "The sizes of the input and of src_key_padding_mask")
        return [shape]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        arguments = dict(param_vals, d_model=shapes_in[0][-1], batch_first=True)
        del arguments["is_causal"]
        return arguments

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        module: Any = super()._make_module(shapes_in, param_vals, task)
        if len(self.input) > 1:  # this turns off torch's kernel for prediction, which reads a float mask as booleans
            module.activation_relu_or_gelu = 0
        return module  # type: ignore[no-any-return]

    def _call_module(self, module: Callable[..., Any], inputs: Sequence[Any], param_vals: ParamVals) -> Any:
        masks = dict(zip(self.inname[1:], inputs[1:], strict=False))
        for is_real in inputs[len(self.input) :]:
            # torch wants its masks in one dtype, and a user's may be floats. Among booleans, -inf is True.
            own = masks.get("src_key_padding_mask", masks.get("src_mask", is_real).new_zeros(is_real.size()))
            masks["src_key_padding_mask"] = own.masked_fill(~is_real, -math.inf)
        if param_vals.is_causal:
            length = inputs[0].size(1)
            masks.update(src_mask=inputs[0].new_ones((length, length), dtype=torch.bool).triu(1), is_causal=True)
        return module(inputs[0], **masks)
