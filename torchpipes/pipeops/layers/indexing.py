"""Layers that take or set parts of a tensor."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.channel import channel_names
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.graph.weightless import INDICES
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Method, OptionalTask, builtin, required_dtype
from torchpipes.pipeops.layers.layout import Rearranging
from torchpipes.shapes import Shape, Shapes, Size, assert_same_ndim, common_size, valid_axis
from torchpipes.shapes.relations import exceeds


def _require_size(needed: Size, size: Size, what: str) -> None:
    if exceeds(needed, size):
        raise ShapeError(f"{what} needs a size of at least {needed}, got {size}.")


@builtin
class Narrow(Rearranging):
    """A view of `length` entries of the axis `dim`, from `start`, which may count from the end."""

    default_id = "nn_narrow"

    class Params(params.Params):
        dim: int
        start: int
        length: PositiveInt

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        axis, start, length = valid_axis(param_vals.dim, shape), param_vals.start, param_vals.length
        if start < 0 < start + length:
            raise ShapeError(f"From start={start}, length={length} runs past the end.")
        _require_size(-start if start < 0 else start + length, shape[axis], f"This range of axis {axis}")
        return shape.resized(axis, length)


@builtin
class Select(Rearranging):
    """A view of the entry `index` of the axis `dim`, without that axis."""

    default_id = "nn_select"

    class Params(params.Params):
        dim: int
        index: int

    def _sizes(self, shape: Shape, param_vals: ParamVals) -> Sequence[Size]:
        axis, index = valid_axis(param_vals.dim, shape), param_vals.index
        _require_size(-index if index < 0 else index + 1, shape[axis], f"index={index} on axis {axis}")
        return (*shape[:axis], *shape[axis + 1 :])


@builtin
class Split(PipeOpTorch):
    """Views of consecutive parts of the axis `dim`, one on each output."""

    default_id = "nn_split"
    only_moves_data = True

    class Config(params.Params):
        sections: Annotated[tuple[PositiveInt, ...], Field(min_length=2)] = Field(
            description="The parts' sizes. They fix the number of outputs, so one size for all will not do."
        )

    class Params(params.Params):
        dim: int = -1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "split_size_or_sections" in kwargs:  # torch's name
            args = (*args, kwargs.pop("split_size_or_sections"))
        super().__init__(*args, **kwargs)

    @property
    def outname(self) -> Sequence[str]:
        return channel_names("output", len(self.config.sections))

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape, sections = shapes_in[0], self.config.sections
        axis = valid_axis(param_vals.dim, shape)
        common_size([sum(sections), shape[axis]], f"The sum of the sections and the size of axis {axis}")
        return [shape.resized(axis, size) for size in sections]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method("split", list(self.config.sections), param_vals.dim)


def _check_index(shapes_in: Shapes, dim: int) -> None:
    """The index must fit into the input on all axes but `dim`, and into a source on all."""
    assert_same_ndim(shapes_in)
    along = valid_axis(dim, shapes_in["input"])
    for channel, shape in shapes_in.items():
        for axis, (needed, size) in enumerate(zip(shapes_in["index"], shape, strict=True)):
            if (channel, axis) != ("input", along):
                _require_size(needed, size, f"For this index, axis {axis} of {channel!r}")


@builtin
class Gather(PipeOpTorch):
    """The input's values at the positions along `dim` that `index` holds. Has the shape of `index`."""

    default_id = "nn_gather"
    inname = ("input", "index")
    input_dtypes = (None, INDICES)

    class Params(params.Params):
        dim: int

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        _check_index(shapes_in, param_vals.dim)
        return [Shape(tuple(shapes_in["index"]), shapes_in["input"].dtype)]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method("gather", param_vals.dim)


@builtin
class Scatter(PipeOpTorch):
    """A copy of the input, with the values of `src` at the positions along `dim` that `index` holds."""

    default_id = "nn_scatter"
    input_dtypes = (None, INDICES)

    class Config(params.Params):
        value: int | float | None = Field(None, description="One number to write, in place of the input `src`.")

    class Params(params.Params):
        dim: int

    @property
    def inname(self) -> Sequence[str]:
        return ("input", "index", "src") if self.config.value is None else ("input", "index")

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        _check_index(shapes_in, param_vals.dim)
        required_dtype([shapes_in["input"], *shapes_in[2:]], "input and src")
        return [shapes_in["input"]]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method("scatter", param_vals.dim, **({} if self.config.value is None else self.config))


class OneHotEncoding(torch.nn.Module):
    """Turns each code into a vector with one 1."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.one_hot(input, self.num_classes)


@builtin
class OneHot(PipeOpTorch):
    """Codes as int64 vectors with one 1: `(...) -> (..., num_classes)`. `cast` makes floats of them."""

    default_id, module_generator = "nn_one_hot", OneHotEncoding
    input_dtypes = ({torch.int64},)

    class Params(params.Params):
        num_classes: PositiveInt

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return [Shape((*shapes_in[0], param_vals.num_classes), torch.int64)]
