"""What the built-in layers share: short names for their signatures, and a module that calls a method."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import pydantic
import torch

from torchpipes.data.task import Task
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.graph.weightless import FLOATS
from torchpipes.params import ParamVals
from torchpipes.registry.lookups import mlr_pipeops
from torchpipes.shapes import Shape, Shapes, assert_known_dims, assert_ndim, valid_axis

type OptionalTask = Task | None
type Arguments = dict[str, Any]
Axes = int | Annotated[tuple[int, ...], pydantic.Field(min_length=1)]

builtin = mlr_pipeops.builtin


class FloatLayer(PipeOpTorch):
    """A layer that computes on floats."""

    input_dtypes = (FLOATS,)


class ShapeKeeping(PipeOpTorch):
    """A layer whose output has its input's shape. `_check` may refuse that shape."""

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        self._check(shape, param_vals)
        return [shape if shape.dtype is None or shape.dtype in FLOATS else tuple(shape)]

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        pass


class FeatureWise(ShapeKeeping, FloatLayer):
    """A layer with one weight for each entry of the last axis. Its module takes `n_features`."""

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        assert_ndim(shape, min=2)
        assert_known_dims(shape, -1, "the features")

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, n_features=shapes_in[0][-1])


class Method(torch.nn.Module):
    """Calls a method of its first input, with the other inputs after the fixed arguments."""

    def __init__(self, name: str, *arguments: Any, **keywords: Any) -> None:
        super().__init__()
        self.name, self.arguments, self.keywords = name, arguments, keywords

    def forward(self, input: torch.Tensor, *others: torch.Tensor) -> Any:
        return getattr(input, self.name)(*self.arguments, *others, **self.keywords)

    def extra_repr(self) -> str:
        keywords = [f"{name}={value!r}" for name, value in self.keywords.items()]
        return ", ".join([self.name, *map(repr, self.arguments), *keywords])


def known_size(shape: Shape, axis: int, what: str) -> int:
    """The size of an axis that a module needs for its weights."""
    assert_known_dims(shape, axis, what)
    return int(shape[axis])


def distinct_axes(dims: int | Sequence[int], shape: Shape) -> list[int]:
    """One or several axes, resolved and checked."""
    axes = [valid_axis(dim, shape) for dim in ([dims] if isinstance(dims, int) else dims)]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"The axes {dims} name one axis of {shape} twice.")
    return axes


def common_dtype(shapes: Iterable[Shape]) -> torch.dtype | None:
    """The dtype of a result, if all inputs state the same one."""
    dtypes = {shape.dtype for shape in shapes}
    return dtypes.pop() if len(dtypes) == 1 else None


def required_dtype(shapes: Iterable[Shape], what: str) -> torch.dtype | None:
    """The dtype of tensors that PyTorch does not convert to a common one, if any of them states it."""
    dtypes = list(dict.fromkeys(shape.dtype for shape in shapes if shape.dtype is not None))
    if len(dtypes) > 1:
        raise ShapeError(f'{what} need one dtype, got {dtypes[0]} and {dtypes[1]}. nn("cast", dtype=...) converts.')
    return dtypes[0] if dtypes else None


def require_multiple(size: int, what: str, divisor: int, name: str) -> None:
    """Raise unless a size can be split into `divisor` equal parts."""
    if size % divisor:
        raise ShapeError(f"{what} ({size}) must be a multiple of {name}={divisor}.")
