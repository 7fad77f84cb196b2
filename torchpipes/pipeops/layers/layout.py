"""Layers that rearrange a tensor's axes or memory, and compute nothing."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Axes, Method, OptionalTask, builtin, distinct_axes
from torchpipes.shapes import Shape, Shapes, Size, assert_ndim, common_size, reshape_output_shape, valid_axis


class Rearranging(PipeOpTorch):
    """A layer that calls the tensor method of its name, with the parameters in order."""

    only_moves_data = True

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return [Shape(self._sizes(shapes_in[0], param_vals), shapes_in[0].dtype)]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method(self.default_id.removeprefix("nn_"), *(param_vals[name] for name in param_vals))

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        return shape


class ComputedShape(torch.nn.Module):
    """Reshapes or views its input with a shape that is a function of the input's."""

    def __init__(self, method: str, shape: Callable[[tuple[int, ...]], Sequence[int]], rank: int) -> None:
        super().__init__()
        self.method, self.shape, self.rank = method, shape, rank

    def forward(self, input: torch.Tensor) -> Any:
        sizes = tuple(input.size(axis) for axis in range(self.rank))  # fx cannot iterate over input.shape
        return getattr(input, self.method)(tuple(self.shape(sizes)))


@builtin
class Reshape(Rearranging):
    """The same values in another shape; a view where the layout allows, or else a copy."""

    default_id = "nn_reshape"

    class Params(params.Params):
        shape: tuple[int, ...] | Callable[..., Any] = Field(
            description="The sizes, the batch included, with at most one -1; or a function of the input's shape."
        )

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        return reshape_output_shape(shape, param_vals.shape)

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        if callable(param_vals.shape):
            return ComputedShape(self.default_id.removeprefix("nn_"), param_vals.shape, len(shapes_in[0]))
        return super()._make_module(shapes_in, param_vals, task)


@builtin
class View(Reshape):
    """The same memory in another shape. A layout that does not allow it is refused."""

    default_id = "nn_view"
    needs_layout = True


@builtin
class Flatten(Rearranging):
    """Merges the axes from `start_dim` to `end_dim` into one."""

    default_id = "nn_flatten"

    class Params(params.Params):
        start_dim: int = 1
        end_dim: int = -1

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        start, end = valid_axis(param_vals.start_dim, shape), valid_axis(param_vals.end_dim, shape)
        if end < start:
            raise ShapeError(f"end_dim (axis {end}) comes before start_dim (axis {start}).")
        return (*shape[:start], reduce(operator.mul, shape[start : end + 1]), *shape[end + 1 :])

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return torch.nn.Flatten(**param_vals)


@builtin
class Transpose(Rearranging):
    """A view with two axes swapped."""

    default_id = "nn_transpose"

    class Params(params.Params):
        dim0: int
        dim1: int

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        first, second = valid_axis(param_vals.dim0, shape), valid_axis(param_vals.dim1, shape)
        return shape.resized(first, shape[second]).resized(second, shape[first])


@builtin
class Permute(Rearranging):
    """A view with the axes in the order `dims`."""

    default_id = "nn_permute"

    class Params(params.Params):
        dims: tuple[int, ...]

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        assert_ndim(shape, len(param_vals.dims))
        return [shape[axis] for axis in distinct_axes(param_vals.dims, shape)]


@builtin
class Contiguous(Rearranging):
    """A copy in row-major order, unless the input is in that order already."""

    default_id = "nn_contiguous"


def _padded(shape: Shape, sizes: Sequence[int], name: str) -> list[Size]:
    """The shape with leading axes of size 1, one for each further entry of `sizes`."""
    if len(sizes) < len(shape):
        raise ShapeError(f"{name} needs an entry for each of the {len(shape)} axes, the batch included, got {sizes}.")
    return [*[1] * (len(sizes) - len(shape)), *shape]


def _stretched(old: Size, new: int) -> Size:
    return new if old == 1 else common_size([old, new], "Only a size of 1 stretches, so the sizes")


@builtin
class Expand(Rearranging):
    """A view in which axes of size 1 are stretched, with stride 0."""

    default_id = "nn_expand"

    class Params(params.Params):
        size: tuple[Literal[-1] | PositiveInt, ...] = Field(description="The new sizes; -1 keeps a size.")

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        pairs = zip(_padded(shape, param_vals.size, "size"), param_vals.size, strict=True)
        if -1 in param_vals.size[: len(param_vals.size) - len(shape)]:
            raise ShapeError("A new leading axis has no size for -1 to keep.")
        return [old if new == -1 else _stretched(old, new) for old, new in pairs]


@builtin
class Repeat(Rearranging):
    """A copy in which the input is repeated along each axis."""

    default_id = "nn_repeat"

    class Params(params.Params):
        repeats: tuple[PositiveInt, ...]

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        return list(map(operator.mul, _padded(shape, param_vals.repeats, "repeats"), param_vals.repeats))


@builtin
class Squeeze(Rearranging):
    """Drops those of the axes `dim` that are known to have size 1. Without `dim`, all but the batch."""

    default_id = "nn_squeeze"

    class Params(params.Params):
        dim: Axes | None = None

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        dropped = self._dropped(shape, param_vals.dim)
        return [size for axis, size in enumerate(shape) if axis not in dropped]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method("squeeze", self._dropped(shapes_in[0], param_vals.dim))

    def _dropped(self, shape: Shape, dim: int | Sequence[int] | None) -> tuple[int, ...]:
        dims = range(1, len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
        return tuple(axis for axis in sorted({valid_axis(one, shape) for one in dims}) if shape[axis] == 1)


@builtin
class Unsqueeze(Rearranging):
    """A view with a new axis of size 1 at `dim`; -1 appends it."""

    default_id = "nn_unsqueeze"

    class Params(params.Params):
        dim: int

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        axis = valid_axis(param_vals.dim, shape, insert=True)
        return (*shape[:axis], 1, *shape[axis:])


@builtin
class Cast(PipeOpTorch):
    """The values in another dtype."""

    default_id = "nn_cast"

    class Params(params.Params):
        dtype: torch.dtype = torch.float32

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return [Shape(shapes_in[0], param_vals.dtype)]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method("to", param_vals.dtype)

    def _gives(self, of_inputs: Sequence[Gives | None], param_vals: ParamVals) -> Gives | None:
        return of_inputs[0]
