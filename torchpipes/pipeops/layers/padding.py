"""Keeping the padding of sequences out of the layers that mix positions.

The size of a padded axis is a formula of one symbol, such as `length // 2`, and the descriptor maps that symbol to
the network input that holds each row's length. So a layer finds its mask from its input's shape alone, wherever it
stands in the graph.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import sympy
import torch
from torch import Tensor

from torchpipes import params
from torchpipes.errors import DataError, ShapeError
from torchpipes.graph.descriptor import ModelDescriptor
from torchpipes.graph.layer import Source
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, OptionalTask, builtin
from torchpipes.shapes import Dim, Shape, Shapes, assert_not_batch_dim, valid_axis
from torchpipes.shapes.dim import expression

Scaling = tuple[int, int, int]  # n becomes (n * factor + offset) // stride


def _scalings(size: Any) -> tuple[Scaling, ...] | None:
    """The steps that turn a symbol into this size, or None if windows and slices cannot have given that size."""
    if size.is_Symbol:
        return ()
    offset, rest = (size.args[0] if isinstance(size, sympy.floor) else size).as_coeff_Add()
    factor, inner = rest.as_coeff_Mul()
    earlier = _scalings(inner) if inner.is_Symbol or isinstance(inner, sympy.floor) else None
    stride = math.lcm(offset.q, factor.q)
    return None if earlier is None else (*earlier, (int(factor * stride), int(offset * stride), stride))


def _lengths_of(descriptor: ModelDescriptor, axis: int) -> Source | None:
    """The input that has the rows' lengths, if this axis is padded."""
    shape = descriptor.source.shape
    size = shape[axis]
    if not isinstance(size, Dim) or _scalings(size.expr) is None:
        return None
    lengths = descriptor.lengths.get(size.symbols[0])
    return lengths if lengths is not None and lengths.shape[0] == shape[0] else None


def _add_input(output: ModelDescriptor, name: str, source: Source) -> None:
    """Give the layer that was just made one more input."""
    layer = output.source.layer
    layer.sources = [*layer.sources, source]
    layer.shapes_in = Shapes([*layer.shapes_in.keys(), name], [*layer.shapes_in, source.shape])


def _helper(op: PipeOpTorch, id: str, *inputs: ModelDescriptor) -> ModelDescriptor:
    """Add an automatic layer and return its output. Its id has `__`, which no user's id may, so they cannot clash."""
    op._id = id
    output: ModelDescriptor = op.train(list(inputs))[0]
    return output


def _along(mask: Tensor, dim: int, ndim: int) -> Tensor:
    """A mask `(batch, length)` with `ndim` axes, and the length on `dim`."""
    return mask[(slice(None), *[None] * (dim - 1), slice(None), *[None] * (ndim - dim - 1))]


class Mask(torch.nn.Module):
    """True at the positions on `dim` that lie within each row's length."""

    def __init__(self, dim: int, scalings: Sequence[Scaling] = ()) -> None:
        super().__init__()
        self.dim, self.scalings = dim, scalings

    def forward(self, input: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            return input.new_ones((input.size(0), input.size(self.dim)), dtype=torch.bool)
        left = lengths
        for factor, offset, stride in self.scalings:
            left = (left * factor + offset) // stride
        if self.scalings and not isinstance(left, torch.fx.Proxy) and left.min() < 1:  # a proxy is only recorded
            raise DataError(
                f"A sequence of length {lengths.min()} is too short for the network's windows. Give them padding."
            )
        return torch.arange(input.size(self.dim), device=input.device) < left.unsqueeze(1)


@builtin
class SequenceMask(PipeOpTorch):
    """For a layer of your own: `(batch, length)`, True within each sequence and False at its padding."""

    default_id, module_generator = "nn_sequence_mask", Mask

    class Params(params.Params):
        dim: int = 1

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        axis = valid_axis(param_vals.dim, shape)
        assert_not_batch_dim(axis, shape)
        return [Shape((shape[0], shape[axis]), torch.bool)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        size = expression(shapes_in[0][param_vals.dim])
        return dict(param_vals, scalings=_scalings(size) if "lengths" in shapes_in else ())

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        [output], dim = super()._train(inputs), self.param_vals.dim
        if (lengths := _lengths_of(inputs[0], dim)) is not None:
            _add_input(output, "lengths", lengths)
        elif inputs[0].lengths and isinstance(inputs[0].source.shape[dim], Dim):
            raise output.source.layer.refusal(
                f"Axis {dim} does not follow from the sequences' length. Take the mask at an earlier layer."
            )
        return [output]


class MaskedLayer(PipeOpTorch):
    """A layer that gets a last input, `mask`, if one of its `_mixed_axes` is padded."""

    mixed_input: ClassVar[int] = 0

    def _mixed_axes(self, shape: Shape, param_vals: ParamVals) -> Iterable[int]:
        """The axes along which one position's output depends on others."""
        return [1]

    def _padded_axis(self, input: ModelDescriptor) -> int | None:
        axes = self._mixed_axes(input.source.shape, self.param_vals) if input.lengths else ()
        return next((axis for axis in axes if _lengths_of(input, axis) is not None), None)

    def _check_padded(self, param_vals: ParamVals) -> None:
        """Raise if padding cannot be kept out under these values."""

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        outputs, input = super()._train(inputs), inputs[self.mixed_input]
        if (axis := self._padded_axis(input)) is None:
            return outputs
        self._check_padded(self.param_vals)
        return self._masked(input, _helper(SequenceMask(dim=axis), f"{self.id}__mask", input), axis, outputs)

    def _masked(
        self, input: ModelDescriptor, mask: ModelDescriptor, axis: int, outputs: list[ModelDescriptor]
    ) -> list[ModelDescriptor]:
        _add_input(outputs[0], "mask", mask.source)
        return outputs


class Fill(torch.nn.Module):
    """Sets the padding on `dim` to a value."""

    def __init__(self, dim: int, ndim: int, value: float) -> None:
        super().__init__()
        self.dim, self.ndim, self.value = dim, ndim, value

    def forward(self, input: Tensor, mask: Tensor) -> Tensor:
        return torch.where(_along(mask, self.dim, self.ndim), input, input.new_full((), self.value))


class _FillLayer(PipeOpTorch):
    default_id, module_generator = "fill", Fill
    inname = ("input", "mask")

    class Params(params.Params):
        dim: int
        value: float

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return [shapes_in[0]]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        value, dtype = param_vals.value, shapes_in[0].dtype
        if value and dtype is not None and not dtype.is_floating_point:
            value = dtype != torch.bool and torch.iinfo(dtype).min
        return {"dim": param_vals.dim, "ndim": len(shapes_in[0]), "value": value}


class FilledLayer(MaskedLayer):
    """A layer whose module needs no mask, since the value `neutral` at the padding has no effect on it."""

    neutral: ClassVar[float] = 0.0

    def _masked(
        self, input: ModelDescriptor, mask: ModelDescriptor, axis: int, outputs: list[ModelDescriptor]
    ) -> list[ModelDescriptor]:
        filled = _helper(_FillLayer(dim=axis, value=self.neutral), f"{self.id}__filled", input, mask)
        output, *others = outputs
        output.source.layer.sources = [filled.source]
        keeps_axis = len(output.source.shape) == len(input.source.shape) and _lengths_of(output, axis) is not None
        if self.neutral and keeps_axis:  # an infinite value in the padding would make the gradients NaN
            mask = _helper(SequenceMask(dim=axis), f"{self.id}__output_mask", output)
            output = _helper(_FillLayer(dim=axis, value=0), f"{self.id}__output", output, mask)
        return [output, *others]


def refuse_on_padded(what: str) -> None:
    """Raise for parameter values with which a layer's result would depend on the padding."""
    raise ShapeError(f"With {what}, a sequence's result would depend on its padding, and so on its batch.")


class MaskedMean(torch.nn.Module):
    """The mean over `dims`, without the padding on `padded_dim`."""

    def __init__(self, dims: Sequence[int], padded_dim: int, ndim: int, keepdim: bool) -> None:
        super().__init__()
        self.dims, self.padded_dim, self.ndim, self.keepdim = tuple(dims), padded_dim, ndim, keepdim

    @classmethod
    def over(cls, dims: Sequence[int], shapes_in: Shapes, keepdim: bool) -> "MaskedMean":
        shape, length = shapes_in[0], shapes_in["mask"][1]
        return cls(dims, next(dim for dim in dims if shape[dim] == length), len(shape), keepdim)

    def forward(self, input: Tensor, mask: Tensor) -> Tensor:
        is_real = _along(mask, self.padded_dim, self.ndim)
        mean = torch.where(is_real, input, 0).mean(self.dims, self.keepdim)
        return mean / is_real.to(input.dtype).mean(self.dims, self.keepdim)
