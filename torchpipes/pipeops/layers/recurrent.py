"""Recurrent layers over `(batch, length, features)`. The length may be unknown."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pydantic
import torch
from pydantic import Field, PositiveInt
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import handle_torch_function, has_torch_function

from torchpipes import params
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, builtin
from torchpipes.pipeops.layers.padding import MaskedLayer
from torchpipes.shapes import Shape, Shapes, assert_known_dims, assert_ndim


class _RecurrentParams(params.Params):
    hidden_size: PositiveInt
    num_layers: PositiveInt = 1
    bias: bool = True
    dropout: params.Probability = Field(0.0, description="Between stacked layers.")
    bidirectional: bool = Field(False, description="Doubles the output's last axis.")
    return_sequences: bool = Field(True, description="If False, only each direction's final state: `(batch, out)`.")

    @pydantic.model_validator(mode="after")
    def _dropout_needs_layers(self) -> Any:
        if self.dropout and self.num_layers == 1:
            raise ValueError('dropout acts between stacked layers; raise num_layers, or add nn("dropout")')
        return self


def _packed(input: Any, mask: Any) -> Any:
    """Sequences without their padding, so that reading backwards starts at each one's own end."""
    if has_torch_function((input, mask)):  # fx is recording
        return handle_torch_function(_packed, (input, mask), input, mask)
    return pack_padded_sequence(input, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)


def _padded(packed: Any, mask: Any) -> Any:
    if has_torch_function((packed, mask)):
        return handle_torch_function(_padded, (packed, mask), packed, mask)
    return pad_packed_sequence(packed, batch_first=True, total_length=mask.size(1))[0]


class _Recurrent(MaskedLayer, FloatLayer):
    Params: ClassVar[type[params.Params]] = _RecurrentParams

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        assert_ndim(shape, 3)
        assert_known_dims(shape, -1, "the input features")
        width = param_vals.hidden_size * (1 + param_vals.bidirectional)
        return [Shape((*shape[: 1 + param_vals.return_sequences], width), shape.dtype)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        arguments = dict(param_vals, input_size=shapes_in[0][-1], batch_first=True)
        del arguments["return_sequences"]
        return arguments

    def _mixed_axes(self, shape: Shape, param_vals: ParamVals) -> list[int]:
        return [1] if param_vals.bidirectional or not param_vals.return_sequences else []  # padding comes last

    def _call_module(self, module: Callable[..., Any], inputs: Sequence[Any], param_vals: ParamVals) -> Any:
        is_packed, width = len(inputs) > 1 and param_vals.bidirectional, param_vals.hidden_size
        sequence = _padded(module(_packed(*inputs))[0], inputs[1]) if is_packed else module(inputs[0])[0]
        if param_vals.return_sequences:
            return sequence
        if len(inputs) == 1:
            last = sequence[:, -1]
        else:
            last = sequence.take_along_dim(inputs[1].sum(1)[:, None, None] - 1, 1)[:, 0]
        return torch.cat([last[:, :width], sequence[:, 0, width:]], dim=1) if param_vals.bidirectional else last


@builtin
class Lstm(_Recurrent):
    """A long short-term memory: `(batch, length, in) -> (batch, length, hidden_size)`."""

    default_id, module_generator = "nn_lstm", torch.nn.LSTM


@builtin
class Gru(_Recurrent):
    """A gated recurrent unit: `(batch, length, in) -> (batch, length, hidden_size)`."""

    default_id, module_generator = "nn_gru", torch.nn.GRU
