"""What the ops on images share: their parameters' types, their shape rules, and the import of torchvision."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes.data.lazy.extras import require
from torchpipes.errors import ShapeError, advice
from torchpipes.params import ParamVals
from torchpipes.pipeops.transforms.base import PipeOpPreprocTorch, Transform
from torchpipes.shapes import Dim, Shape, ShapeLike, Size, assert_ndim, is_known

ImageSize = PositiveInt | tuple[PositiveInt, PositiveInt]
Padding = Annotated[
    NonNegativeInt
    | tuple[NonNegativeInt, NonNegativeInt]
    | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt],
    Field(description="For all sides; left and right, top and bottom; or left, top, right, bottom."),
]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
Interpolation = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]

_SMALLEST_SIDE = 8  # of what is taken for an image with its channels last


def transforms_v2(purpose: str) -> Any:
    return require("torchvision.transforms.v2", purpose)


class ImageOp(PipeOpPreprocTorch):
    """An op on `(batch, channels, height, width)`, by the function or class `name` in torchvision's v2 transforms."""

    name: ClassVar[str]
    channels: ClassVar[tuple[int, ...] | None] = None

    def _function(self, values: ParamVals) -> Transform:
        v2, arguments = transforms_v2(self.id), dict(values)
        arguments |= {name: list(value) for name, value in arguments.items() if isinstance(value, tuple)}
        if "interpolation" in arguments:
            arguments["interpolation"] = v2.InterpolationMode(values.interpolation)
        if self.name[0].isupper():
            transform: Transform = getattr(v2, self.name)(**arguments)
            return transform
        return partial(getattr(v2.functional, self.name), **arguments)

    def _shape_out(self, shape: Shape, values: ParamVals) -> ShapeLike:
        if len(shape) == 3:
            raise ShapeError(
                f"Images need the 4 axes (batch, channels, height, width), got {shape}. For gray ones, pass "
                "array[:, None] to as_lazy_tensor" + advice(graph=', or put po("trafo_reshape") first.', preset=".")
            )
        assert_ndim(shape, min=4)
        if shape[-1] in (1, 3, 4) and all(is_known(size) and size >= _SMALLEST_SIDE for size in shape[-3:-1]):
            raise ShapeError(
                f"The channels must come before the height and the width, but {shape} seems to end with them. Pass "
                "array.transpose(0, 3, 1, 2) to as_lazy_tensor, or let the dataset give image.transpose(2, 0, 1)."
            )
        if self.channels and is_known(shape[-3]) and shape[-3] not in self.channels:
            raise ShapeError(f"The images need {' or '.join(map(str, self.channels))} channels, got the shape {shape}.")
        return (*shape[:-3], self._channels_out(shape[-3], values), *self._extent(shape[-2], shape[-1], values))

    def _channels_out(self, channels: Size, values: ParamVals) -> Size:
        return channels

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return height, width


def pair(size: int | Sequence[int]) -> Sequence[int]:
    return (size, size) if isinstance(size, int) else size


def resized(height: Size, width: Size, size: int | Sequence[int]) -> Sequence[Size]:
    """The size after a resize. A single number sets the shorter side, and keeps the aspect ratio."""
    if not isinstance(size, int):
        return size
    if not (is_known(height) and is_known(width)):
        return Dim(), Dim()
    return height * size // min(height, width), width * size // min(height, width)


def padded(height: Size, width: Size, padding: int | Sequence[int], mode: str) -> tuple[Size, Size]:
    left, top, right, bottom = (*pair(padding), *pair(padding))[:4]
    for size, widest in ((height, max(top, bottom)), (width, max(left, right))):
        if is_known(size) and widest > {"reflect": size - 1, "symmetric": size}.get(mode, widest):
            raise ShapeError(f"A size of {size} is too small for a padding of {widest} with the mode {mode!r}.")
    return height + top + bottom, width + left + right
