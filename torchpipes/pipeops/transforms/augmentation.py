"""The steps that images take in training alone. Random ones draw anew for each row and epoch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.params import ParamVals
from torchpipes.params.schema import Probability
from torchpipes.pipeops.preprocessing.base import builtin
from torchpipes.pipeops.transforms import batched
from torchpipes.pipeops.transforms.base import AugmentParams, Transform
from torchpipes.pipeops.transforms.images import (
    ImageOp,
    ImageSize,
    Interpolation,
    Padding,
    PaddingMode,
    padded,
    pair,
    resized,
)
from torchpipes.shapes import Dim, Shape, Size
from torchpipes.shapes.relations import exceeds


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound should come first")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_ascending)]
PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]


class _Augmentation(ImageOp):
    Params: ClassVar[type[params.Params]] = AugmentParams


class _Flip(_Augmentation):
    dim: ClassVar[int]

    def _function(self, values: ParamVals) -> Transform:
        return partial(torch.flip, dims=[self.dim])


@builtin
class HFlip(_Flip):
    """Swaps left and right in every image."""

    default_id, dim = "augment_hflip", -1


@builtin
class VFlip(_Flip):
    """Turns every image upside down."""

    default_id, dim = "augment_vflip", -2


class _RandomFlip(_Flip):
    is_random = True

    class Params(AugmentParams):
        p: Probability = 0.5

    def _function(self, values: ParamVals) -> Transform:
        return partial(batched.random_flip, dim=self.dim, p=values.p)


@builtin
class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right with the probability `p`."""

    default_id, dim = "augment_random_horizontal_flip", -1


@builtin
class RandomVerticalFlip(_RandomFlip):
    """Turns an image upside down with the probability `p`."""

    default_id, dim = "augment_random_vertical_flip", -2


@builtin
class ColorJitter(_Augmentation):
    """Changes brightness, contrast, saturation and hue at random, by at most the given amounts or within ranges."""

    default_id, name, channels = "augment_color_jitter", "ColorJitter", (1, 3)
    rowwise = is_random = True

    class Params(AugmentParams):
        brightness: NonNegativeFloat | Range = 0.0
        contrast: NonNegativeFloat | Range = 0.0
        saturation: NonNegativeFloat | Range = 0.0
        hue: Annotated[float, Field(ge=0, le=0.5)] | Range = 0.0


class _BoxParams(AugmentParams):
    top: NonNegativeInt
    left: NonNegativeInt
    height: PositiveInt
    width: PositiveInt


@builtin
class Crop(_Augmentation):
    """A box of each image. What lies outside the image is 0."""

    default_id, name = "augment_crop", "crop"
    Params = _BoxParams

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return values.height, values.width


@builtin
class CenterCrop(_Augmentation):
    """The middle of each image. A smaller image gets a border of 0."""

    default_id, name = "augment_center_crop", "CenterCrop"

    class Params(AugmentParams):
        size: ImageSize

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return pair(values.size)


@builtin
class ResizedCrop(_Augmentation):
    """A box of each image, resized as by `trafo_resize`."""

    default_id, name = "augment_resized_crop", "resized_crop"

    class Params(_BoxParams):
        size: ImageSize
        interpolation: Interpolation = "bilinear"

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return resized(values.height, values.width, values.size)


@builtin
class RandomCrop(_Augmentation):
    """A box of `size` at a random place, after the padding."""

    default_id, is_random = "augment_random_crop", True

    class Params(AugmentParams):
        size: ImageSize
        padding: Padding = 0
        pad_if_needed: bool = False
        fill: float = 0.0
        padding_mode: PaddingMode = "constant"

    def _function(self, values: ParamVals) -> Transform:
        return partial(batched.random_crop, **values)

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        padded_size = padded(height, width, values.padding, values.padding_mode)
        if not values.pad_if_needed and any(map(exceeds, pair(values.size), padded_size)):
            raise ShapeError(f"The images are {padded_size}, smaller than size={values.size}. Pass pad_if_needed=True.")
        return pair(values.size)


@builtin
class RandomResizedCrop(_Augmentation):
    """A box of a random area, proportion and place, resized to `size`."""

    default_id, name = "augment_random_resized_crop", "RandomResizedCrop"
    rowwise = is_random = True

    class Params(AugmentParams):
        size: ImageSize
        scale: PositiveRange = Field((0.08, 1.0), description="The box's share of the area.")
        ratio: PositiveRange = Field((3 / 4, 4 / 3), description="Its width over its height.")
        interpolation: Interpolation = "bilinear"

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return pair(values.size)


@builtin
class RandomAffine(_Augmentation):
    """Turns, scales and moves each image at random. The size stays."""

    default_id, is_random = "augment_random_affine", True

    class Params(AugmentParams):
        degrees: NonNegativeFloat | Range = Field(description="The largest angle to either side, or a range.")
        translate: tuple[Probability, Probability] = Field(
            (0.0, 0.0), description="The largest shares of width and height."
        )
        scale: PositiveRange = (1.0, 1.0)
        interpolation: Literal["nearest", "bilinear"] = "nearest"
        fill: float = 0.0

    def _function(self, values: ParamVals) -> Transform:
        return partial(batched.random_affine, **values)


@builtin
class Rotate(_Augmentation):
    """Turns every image counter-clockwise by `angle` degrees."""

    default_id, name = "augment_rotate", "rotate"

    class Params(AugmentParams):
        angle: float
        interpolation: Literal["nearest", "bilinear"] = "nearest"
        expand: bool = Field(False, description="Enlarge the image so that no corner is lost.")
        center: tuple[float, float] | None = Field(None, description="`(x, y)`. By default, the middle.")
        fill: float | None = None

    def _extent(self, height: Size, width: Size, values: ParamVals) -> Sequence[Size]:
        return (Dim(), Dim()) if values.expand else (height, width)


class _OfFunctions(_Augmentation):
    rowwise = is_random = True

    class Params(AugmentParams):
        transforms: tuple[Callable[..., Any], ...] = Field(min_length=1, description="Functions of one image.")

    def _shape_out(self, shape: Shape, values: ParamVals) -> Any:
        return None


@builtin
class RandomChoice(_OfFunctions):
    """Applies one of the functions, chosen at random."""

    default_id, name = "augment_random_choice", "RandomChoice"


@builtin
class RandomOrder(_OfFunctions):
    """Applies all the functions, in a random order."""

    default_id, name = "augment_random_order", "RandomOrder"
