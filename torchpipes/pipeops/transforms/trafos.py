"""The steps that lazy tensors take in training and in prediction alike."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from torchpipes.errors import ShapeError
from torchpipes.params import ParamVals
from torchpipes.pipeops.preprocessing.base import builtin
from torchpipes.pipeops.transforms.base import PipeOpPreprocTorch, TrafoParams, Transform
from torchpipes.pipeops.transforms.images import (
    ImageOp,
    ImageSize,
    Interpolation,
    Padding,
    PaddingMode,
    padded,
    resized,
)
from torchpipes.shapes import Shape, ShapeLike, Size, assert_ndim, is_known, reshape_output_shape


@builtin
class Nop(PipeOpPreprocTorch):
    """Changes nothing, except that bytes become floats."""

    default_id = "trafo_nop"

    def _function(self, values: ParamVals) -> Transform:
        return torch.nn.Identity()


@builtin
class Reshape(PipeOpPreprocTorch):
    """Gives each row another shape."""

    default_id = "trafo_reshape"

    class Params(TrafoParams):
        shape: tuple[int, ...] = Field(min_length=1, description="With -1 for the batch axis: `(-1, 1, 28, 28)`.")

    def _function(self, values: ParamVals) -> Transform:
        return partial(torch.reshape, shape=values.shape)

    def _shape_out(self, shape: Shape, values: ParamVals) -> ShapeLike:
        result = reshape_output_shape(shape, values.shape)
        if values.shape[0] != -1 or (all(map(is_known, shape[1:])) and result[0] != shape[0]):
            raise ShapeError(f"Reshaping {shape} to {values.shape} must keep the rows, with -1 for their number.")
        return (shape[0], *result[1:])


def _normalized(batch: Tensor, mean: float | Sequence[float], std: float | Sequence[float]) -> Tensor:
    axis = _channel_axis(batch.ndim)
    center, scale = (torch.tensor(one).reshape(-1, *[1] * (-1 - axis)) for one in (mean, std))
    return (batch - center) / scale


def _channel_axis(ndim: int) -> int:
    return -3 if ndim >= 4 else -1


@builtin
class Normalize(PipeOpPreprocTorch):
    """Subtracts `mean` and divides by `std`: one number, or one for each channel of images or feature of sequences."""

    default_id = "trafo_normalize"

    class Params(TrafoParams):
        mean: float | tuple[float, ...]
        std: PositiveFloat | tuple[PositiveFloat, ...]

    def _function(self, values: ParamVals) -> Transform:
        return partial(_normalized, **values)

    def _shape_out(self, shape: Shape, values: ParamVals) -> ShapeLike:
        assert_ndim(shape, min=2)
        channels = shape[_channel_axis(len(shape))]
        for name, value in values.items():
            if isinstance(value, tuple) and is_known(channels) and len(value) not in (1, channels):
                raise ShapeError(f"{name} has {len(value)} numbers, but {shape} has {channels} channels.")
        return shape


@builtin
class Resize(ImageOp):
    """Resizes images, with antialiasing."""

    default_id, name = "trafo_resize", "resize"

    class Params(TrafoParams):
        size: ImageSize = Field(description="`(height, width)`, or one number for the shorter side.")
        interpolation: Interpolation = "bilinear"

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return resized(height, width, values.size)


@builtin
class Pad(ImageOp):
    """Adds a border to images."""

    default_id, name = "trafo_pad", "pad"

    class Params(TrafoParams):
        padding: Padding
        fill: float = 0.0
        padding_mode: PaddingMode = "constant"

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return padded(height, width, values.padding, values.padding_mode)


class _Colors(ImageOp):
    channels = (1, 3)


@builtin
class AdjustGamma(ImageOp):
    """Turns each value `x` into `gain * x ** gamma`."""

    default_id, name = "trafo_adjust_gamma", "adjust_gamma"

    class Params(TrafoParams):
        gamma: NonNegativeFloat
        gain: float = 1.0


@builtin
class AdjustBrightness(_Colors):
    """Multiplies the values of images, and keeps them from 0 to 1."""

    default_id, name = "trafo_adjust_brightness", "adjust_brightness"

    class Params(TrafoParams):
        brightness_factor: NonNegativeFloat


@builtin
class AdjustSaturation(_Colors):
    """Scales the saturation of images: 0 gives gray, and 1 changes nothing."""

    default_id, name = "trafo_adjust_saturation", "adjust_saturation"

    class Params(TrafoParams):
        saturation_factor: NonNegativeFloat


@builtin
class AdjustHue(_Colors):
    """Turns the hue of images by a share of the full circle."""

    default_id, name = "trafo_adjust_hue", "adjust_hue"

    class Params(TrafoParams):
        hue_factor: Annotated[float, Field(ge=-0.5, le=0.5)]


@builtin
class Grayscale(_Colors):
    """Gray images, with one channel or three equal ones."""

    default_id, name = "trafo_grayscale", "rgb_to_grayscale"

    class Params(TrafoParams):
        num_output_channels: Literal[1, 3]

    def _channels_out(self, channels: Size, values: ParamVals) -> Size:
        return int(values.num_output_channels)


@builtin
class RgbToGrayscale(_Colors):
    """Gray images. The channel axis stays, with the size 1."""

    default_id, name = "trafo_rgb_to_grayscale", "rgb_to_grayscale"

    def _channels_out(self, channels: Size, values: ParamVals) -> Size:
        return 1
