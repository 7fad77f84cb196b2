"""Convolution and pooling: layers that slide a window over one, two or three axes."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes import params
from torchpipes.errors import ParamError, ShapeError
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, builtin, known_size, require_multiple
from torchpipes.pipeops.layers.padding import FilledLayer, MaskedLayer, MaskedMean, refuse_on_padded
from torchpipes.shapes import Shape, Shapes, Size, assert_ndim, assert_positive_extent
from torchpipes.shapes.relations import exceeds

Extent = PositiveInt | tuple[PositiveInt, ...]
Margin = NonNegativeInt | tuple[NonNegativeInt, ...]


class _Windowed(FilledLayer, FloatLayer):
    """A window's parameters are one number for all `rank` axes, or one for each."""

    rank: ClassVar[int]

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        assert_ndim(shape, self.rank + 2)
        extents = [self._extent(size, self._window(param_vals, axis)) for axis, size in enumerate(shape[2:])]
        assert_positive_extent(extents, shape)
        result = Shape((shape[0], self._channels_out(shape, param_vals), *extents), shape.dtype)
        return [result, Shape(result, torch.int64)][: len(self.output)]

    def _mixed_axes(self, shape: Shape, param_vals: ParamVals) -> range:
        return range(2, len(shape))

    def _window(self, param_vals: ParamVals, axis: int) -> ParamVals:
        """The parameters for one axis."""
        window = {"dilation": 1}
        for name, value in param_vals.items():
            if isinstance(value, tuple) and len(value) != self.rank:
                raise ParamError(f"{self.id}: {name} takes one number or {self.rank}, got {value}.")
            window[name] = value[axis] if isinstance(value, tuple) else value
        if "kernel_size" in window:
            window["stride"] = window["stride"] or window["kernel_size"]
            window["span"] = window["dilation"] * (window["kernel_size"] - 1) + 1
        return ParamVals(window)

    def _extent(self, size: Size, window: ParamVals) -> Size:
        raise NotImplementedError

    def _channels_out(self, shape: Shape, param_vals: ParamVals) -> Size:
        return shape[1]


class _ConvParams(params.Params):
    out_channels: PositiveInt
    kernel_size: Extent
    stride: Extent = 1
    dilation: Extent = 1
    groups: PositiveInt = 1
    bias: bool = True


class _Weighted(_Windowed):
    def _channels_out(self, shape: Shape, param_vals: ParamVals) -> Size:
        channels = known_size(shape, 1, "the input channels")
        require_multiple(channels, "The number of input channels", param_vals.groups, "groups")
        require_multiple(param_vals.out_channels, "out_channels", param_vals.groups, "groups")
        return int(param_vals.out_channels)

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, in_channels=shapes_in[0][1])


class _Conv(_Weighted):
    class Params(_ConvParams):
        padding: Literal["same", "valid"] | Margin = 0
        padding_mode: Literal["zeros", "circular", "replicate", "reflect"] = "zeros"

    def _check_padded(self, param_vals: ParamVals) -> None:
        if param_vals.padding_mode != "zeros":
            refuse_on_padded(f"padding_mode={param_vals.padding_mode!r}")

    def _extent(self, size: Size, window: ParamVals) -> Size:
        if window.padding == "same" and window.stride > 1:
            raise ShapeError(f'padding="same" needs stride=1, got {window.stride}. Give the padding as a number.')
        both_sides: int = {"same": window.span - 1, "valid": 0}.get(window.padding, 2 * window.padding)
        widest = {"reflect": size - 1, "circular": size}.get(window.padding_mode)
        if widest is not None and exceeds(-(-both_sides // 2), widest):
            raise ShapeError(f"A size of {size} is too small for this padding with the mode {window.padding_mode!r}.")
        return (size + both_sides - int(window.span)) // int(window.stride) + 1


class _ConvTranspose(_Weighted):
    class Params(_ConvParams):
        padding: Margin = 0
        output_padding: Margin = 0
        padding_mode: Literal["zeros"] = "zeros"

    def _extent(self, size: Size, window: ParamVals) -> Size:
        if window.output_padding >= max(window.stride, window.dilation):
            raise ShapeError(f"output_padding must be below the stride or the dilation, got {window.output_padding}.")
        return (size - 1) * int(window.stride) + int(window.span + window.output_padding - 2 * window.padding)


class _PoolParams(params.Params):
    kernel_size: Extent
    stride: Extent | None = Field(None, description="By default, the kernel size.")
    padding: Margin = 0
    ceil_mode: bool = False


class _Pool(_Windowed):
    def _extent(self, size: Size, window: ParamVals) -> Size:
        if 2 * window.padding > window.kernel_size:
            raise ShapeError(f"padding must be at most half of kernel_size={window.kernel_size}, got {window.padding}.")
        reach: int = 2 * window.padding - window.span
        if window.ceil_mode:  # a last, partial window counts, unless it would start in the padding
            reach = min(reach + window.stride, window.padding) - 1
        return (size + reach) // int(window.stride) + 1


class _MaxPool(_Pool):
    neutral = -math.inf

    class Config(params.Params):
        return_indices: bool = Field(False, description="Adds the output `indices`.")

    class Params(_PoolParams):
        dilation: Extent = 1

    @property
    def outname(self) -> Sequence[str]:
        return ("output", "indices") if self.config.return_indices else ("output",)

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return {**param_vals, **self.config}


class _AvgParams(_PoolParams):
    count_include_pad: bool = True


class _DividedParams(_AvgParams):
    divisor_override: PositiveInt | None = None


class _AvgPool(_Pool):
    Params: ClassVar[type[params.Params]] = _AvgParams

    def _check_padded(self, param_vals: ParamVals) -> None:
        if param_vals.ceil_mode or not param_vals.count_include_pad:
            refuse_on_padded("ceil_mode=True or count_include_pad=False")

    def _extent(self, size: Size, window: ParamVals) -> Size:
        if self.rank == 3 and exceeds(window.kernel_size, size):  # torch leaves the padding out only here
            raise ShapeError(f"A size of {size} is smaller than kernel_size={window.kernel_size}.")
        return super()._extent(size, window)


class _AdaptiveAvgPool(_Windowed):
    class Params(params.Params):
        output_size: Extent

    def _extent(self, size: Size, window: ParamVals) -> Size:
        return int(window.output_size)

    _masked = MaskedLayer._masked

    def _check_padded(self, param_vals: ParamVals) -> None:
        if param_vals.output_size not in (1, (1,) * self.rank):
            refuse_on_padded("an output_size other than 1")

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        if "mask" in shapes_in:
            return MaskedMean.over(self._mixed_axes(shapes_in[0], param_vals), shapes_in, keepdim=True)
        return super()._make_module(shapes_in, param_vals, task)


@builtin
class Conv1d(_Conv):
    """A convolution of `(batch, channels, length)`."""

    default_id, module_generator, rank = "nn_conv1d", torch.nn.Conv1d, 1


@builtin
class Conv2d(_Conv):
    """A convolution of `(batch, channels, height, width)`."""

    default_id, module_generator, rank = "nn_conv2d", torch.nn.Conv2d, 2


@builtin
class Conv3d(_Conv):
    """A convolution of `(batch, channels, depth, height, width)`."""

    default_id, module_generator, rank = "nn_conv3d", torch.nn.Conv3d, 3


@builtin
class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution of `(batch, channels, length)`."""

    default_id, module_generator, rank = "nn_conv_transpose1d", torch.nn.ConvTranspose1d, 1


@builtin
class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution of `(batch, channels, height, width)`."""

    default_id, module_generator, rank = "nn_conv_transpose2d", torch.nn.ConvTranspose2d, 2


@builtin
class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution of `(batch, channels, depth, height, width)`."""

    default_id, module_generator, rank = "nn_conv_transpose3d", torch.nn.ConvTranspose3d, 3


@builtin
class MaxPool1d(_MaxPool):
    """The maximum in each window of `(batch, channels, length)`."""

    default_id, module_generator, rank = "nn_max_pool1d", torch.nn.MaxPool1d, 1


@builtin
class MaxPool2d(_MaxPool):
    """The maximum in each window of `(batch, channels, height, width)`."""

    default_id, module_generator, rank = "nn_max_pool2d", torch.nn.MaxPool2d, 2


@builtin
class MaxPool3d(_MaxPool):
    """The maximum in each window of `(batch, channels, depth, height, width)`."""

    default_id, module_generator, rank = "nn_max_pool3d", torch.nn.MaxPool3d, 3


@builtin
class AvgPool1d(_AvgPool):
    """The mean in each window of `(batch, channels, length)`."""

    default_id, module_generator, rank = "nn_avg_pool1d", torch.nn.AvgPool1d, 1


@builtin
class AvgPool2d(_AvgPool):
    """The mean in each window of `(batch, channels, height, width)`."""

    default_id, module_generator, rank = "nn_avg_pool2d", torch.nn.AvgPool2d, 2
    Params = _DividedParams


@builtin
class AvgPool3d(_AvgPool):
    """The mean in each window of `(batch, channels, depth, height, width)`."""

    default_id, module_generator, rank = "nn_avg_pool3d", torch.nn.AvgPool3d, 3
    Params = _DividedParams


@builtin
class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Means that give a fixed `output_size` from `(batch, channels, length)`."""

    default_id, module_generator, rank = "nn_adaptive_avg_pool1d", torch.nn.AdaptiveAvgPool1d, 1


@builtin
class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means that give a fixed `output_size` from `(batch, channels, height, width)`."""

    default_id, module_generator, rank = "nn_adaptive_avg_pool2d", torch.nn.AdaptiveAvgPool2d, 2


@builtin
class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Means that give a fixed `output_size` from `(batch, channels, depth, height, width)`."""

    default_id, module_generator, rank = "nn_adaptive_avg_pool3d", torch.nn.AdaptiveAvgPool3d, 3
