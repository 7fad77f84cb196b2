"""Normalization layers. All keep the shape."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import (
    Arguments,
    FloatLayer,
    OptionalTask,
    ShapeKeeping,
    builtin,
    known_size,
    require_multiple,
)
from torchpipes.pipeops.layers.padding import MaskedLayer
from torchpipes.shapes import Shape, Shapes, assert_known_dims, assert_ndim


class _BatchNorm(ShapeKeeping, FloatLayer):
    ranks: ClassVar[tuple[int, ...]]

    class Params(params.Params):
        eps: PositiveFloat = 1e-5
        momentum: params.Probability | None = 0.1
        affine: bool = True
        track_running_stats: bool = True

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        assert_ndim(shape, self.ranks)
        assert_known_dims(shape, 1, "the channels")

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, num_features=shapes_in[0][1])


class MaskedBatchNorm1d(torch.nn.BatchNorm1d):
    """Takes its statistics from the positions that are no padding."""

    def forward(self, input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        by_position = input.transpose(1, 2)
        normalized = super().forward(by_position[mask])
        return normalized.new_zeros(by_position.shape).index_put((mask,), normalized).transpose(1, 2).contiguous()


@builtin
class BatchNorm1d(MaskedLayer, _BatchNorm):
    """Batch normalization of `(batch, features)` or `(batch, channels, length)`."""

    default_id, module_generator, ranks = "nn_batch_norm1d", torch.nn.BatchNorm1d, (2, 3)

    def _mixed_axes(self, shape: Shape, param_vals: ParamVals) -> range:
        return range(2, len(shape))

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        if "mask" in shapes_in:
            return MaskedBatchNorm1d(**self._shape_dependent_params(shapes_in, param_vals, task))
        return super()._make_module(shapes_in, param_vals, task)


@builtin
class BatchNorm2d(_BatchNorm):
    """Batch normalization of `(batch, channels, height, width)`."""

    default_id, module_generator, ranks = "nn_batch_norm2d", torch.nn.BatchNorm2d, (4,)


@builtin
class BatchNorm3d(_BatchNorm):
    """Batch normalization of `(batch, channels, depth, height, width)`."""

    default_id, module_generator, ranks = "nn_batch_norm3d", torch.nn.BatchNorm3d, (5,)


class _TrailingParams(params.Params):
    dims: PositiveInt = Field(1, description="How many of the last axes are normalized together.")
    elementwise_affine: bool = True


class _TrailingNorm(ShapeKeeping, FloatLayer):
    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        assert_ndim(shape, min=param_vals.dims + 1)
        assert_known_dims(shape, range(-param_vals.dims, 0), "a normalized axis")

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        arguments = dict(param_vals)
        return dict(normalized_shape=shapes_in[0][-arguments.pop("dims") :], **arguments)


@builtin
class LayerNorm(_TrailingNorm):
    """Gives the last `dims` axes of each row mean 0 and variance 1."""

    default_id, module_generator = "nn_layer_norm", torch.nn.LayerNorm

    class Params(_TrailingParams):
        eps: PositiveFloat = 1e-5
        bias: bool = True


@builtin
class RmsNorm(_TrailingNorm):
    """Divides the last `dims` axes of each row by their root mean square."""

    default_id, module_generator = "nn_rms_norm", torch.nn.RMSNorm

    class Params(_TrailingParams):
        eps: PositiveFloat | None = None


@builtin
class GroupNorm(ShapeKeeping, FloatLayer):
    """Normalizes each row of `(batch, channels, ...)` within `num_groups` groups of channels."""

    default_id, module_generator = "nn_group_norm", torch.nn.GroupNorm

    class Params(params.Params):
        num_groups: PositiveInt
        eps: PositiveFloat = 1e-5
        affine: bool = True

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        assert_ndim(shape, min=2)
        channels = known_size(shape, 1, "the channels")
        require_multiple(channels, "The number of channels", param_vals.num_groups, "num_groups")

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, num_channels=shapes_in[0][1])
