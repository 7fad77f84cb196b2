"""Layers that join several tensors, or reduce an axis of one."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor

from torchpipes import params
from torchpipes.graph.channel import channel_names
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.graph.weightless import FLOATS
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import ParamVals
from torchpipes.pipeops.control import CountOrAny
from torchpipes.pipeops.layers.base import (
    Arguments,
    Axes,
    FloatLayer,
    Method,
    OptionalTask,
    builtin,
    common_dtype,
    distinct_axes,
)
from torchpipes.pipeops.layers.padding import FilledLayer, MaskedLayer, MaskedMean
from torchpipes.shapes import Shape, Shapes, Size, assert_same_ndim, broadcast_shapes, common_size, valid_axis
from torchpipes.tape import Grads, Recorded, Tape, rule


class VariadicLayer(PipeOpTorch):
    """A layer with `innum` inputs, or with any number."""

    class Config(params.Params):
        innum: CountOrAny = 0

    @property
    def inname(self) -> Sequence[str]:
        return channel_names("input", self.config.innum)


class Sum(torch.nn.Module):
    """Adds its inputs."""

    takes_any_layout = True

    def forward(self, *inputs: Tensor) -> Tensor:
        return reduce(operator.add, inputs)

    @rule()
    def record(self, tape: Tape, *xs: Tensor) -> Recorded:

        def share(dy: Tensor, x: Tensor) -> Tensor:
            if x.shape == dy.shape:
                return dy
            return tape.result(x.shape, lambda out: out.copy_(dy.sum_to_size(x.shape)))

        return tape.total(xs), lambda dy, wanted: [share(dy, x) if w else None for x, w in zip(xs, wanted, strict=True)]


class Product(torch.nn.Module):
    """Multiplies its inputs."""

    takes_any_layout = True

    def forward(self, *inputs: Tensor) -> Tensor:
        return reduce(operator.mul, inputs)


class Join(torch.nn.Module):
    """Joins its inputs along an axis, or along a new one."""

    takes_any_layout = True

    def __init__(self, dim: int, new_axis: bool = False) -> None:
        super().__init__()
        self.dim, self.new_axis = dim, new_axis

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack(inputs, self.dim) if self.new_axis else torch.cat(inputs, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, new_axis={self.new_axis}"

    @rule(applies=lambda layer: not layer.new_axis)
    def record(self, tape: Tape, *xs: Tensor) -> Recorded:

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            parts = zip(dy.split([x.shape[self.dim] for x in xs], self.dim), wanted, strict=True)
            return [tape.result(part.shape, torch.cat, [part]) if is_wanted else None for part, is_wanted in parts]

        return tape.result(torch.cat(xs, self.dim).shape, torch.cat, xs, self.dim), backward


class _Elementwise(VariadicLayer):
    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return [Shape(broadcast_shapes(shapes_in), common_dtype(shapes_in))]


@builtin
class MergeSum(_Elementwise):
    """The sum of the inputs. They need the same number of axes, and a known size of 1 stretches."""

    default_id, module_generator = "nn_merge_sum", Sum

    def _gives(self, of_inputs: Sequence[Gives | None], param_vals: ParamVals) -> Gives | None:
        if len(of_inputs) == 1 or set(of_inputs) == {"any_value"}:
            return of_inputs[0]
        return None if None in of_inputs else "other"


@builtin
class MergeProduct(_Elementwise):
    """The product of the inputs. They need the same number of axes, and a known size of 1 stretches."""

    default_id, module_generator = "nn_merge_prod", Product

    def _gives(self, of_inputs: Sequence[Gives | None], param_vals: ParamVals) -> Gives | None:
        return of_inputs[0] if len(of_inputs) == 1 else "other"


def _equal_sizes(shapes: Shapes, but_sum: int | None = None) -> list[Size]:
    assert_same_ndim(shapes)
    return [
        sum(sizes) if axis == but_sum else common_size(sizes, f"The sizes on axis {axis}")
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    ]


@builtin
class MergeCat(VariadicLayer):
    """The inputs one after another along the axis `dim`. Their other sizes must be equal."""

    default_id, module_generator = "nn_merge_cat", Join

    class Params(params.Params):
        dim: int = -1

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return [Shape(_equal_sizes(shapes_in, valid_axis(param_vals.dim, shapes_in[0])), common_dtype(shapes_in))]


@builtin
class Stack(VariadicLayer):
    """Inputs of one shape, along a new axis `dim`."""

    default_id, module_generator = "nn_stack", Join

    class Params(params.Params):
        dim: int

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        sizes = _equal_sizes(shapes_in)
        sizes.insert(valid_axis(param_vals.dim, sizes, insert=True), len(shapes_in))
        return [Shape(sizes, common_dtype(shapes_in))]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, new_axis=True)


class _Reduction(MaskedLayer):
    method: ClassVar[str]

    class Params(params.Params):
        dim: Axes
        keepdim: bool = False

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        axes = distinct_axes(param_vals.dim, shape)
        sizes = [
            1 if axis in axes else size for axis, size in enumerate(shape) if param_vals.keepdim or axis not in axes
        ]
        return [Shape(sizes, shape.dtype if shape.dtype in (*FLOATS, torch.int64) else None)]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method(self.method, **param_vals)

    def _mixed_axes(self, shape: Shape, param_vals: ParamVals) -> list[int]:
        return distinct_axes(param_vals.dim, shape)


@builtin
class ReduceMean(_Reduction, FloatLayer):
    """The mean over one or several axes."""

    default_id, method = "nn_mean", "mean"

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        if "mask" in shapes_in:
            return MaskedMean.over(self._mixed_axes(shapes_in[0], param_vals), shapes_in, param_vals.keepdim)
        return super()._make_module(shapes_in, param_vals, task)


@builtin
class ReduceSum(_Reduction, FilledLayer):
    """The sum over one or several axes."""

    default_id, method = "nn_sum", "sum"


@builtin
class ReduceMax(_Reduction, FilledLayer):
    """The maximum over one or several axes."""

    default_id, method, neutral = "nn_max", "amax", -math.inf
