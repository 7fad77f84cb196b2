"""Layers for a table's numbers: clipping, scaling, and what the embeddings of each number share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from torchpipes import params
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FeatureWise, FloatLayer, OptionalTask, ShapeKeeping, builtin
from torchpipes.shapes import Shape, Shapes, assert_known_dims, assert_ndim
from torchpipes.tape import Grads, Recorded, Tape, rule


def uniform_weights(*sizes: int, fan_in: int) -> torch.nn.Parameter:
    """Weights that start as those of a linear layer with `fan_in` inputs do."""
    bound = max(fan_in, 1) ** -0.5
    return torch.nn.Parameter(torch.empty(sizes).uniform_(-bound, bound))


class SmoothClip(torch.nn.Module):
    """`x / sqrt(1 + (x / limit)^2)`."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, input: Tensor) -> Tensor:
        ratio = (input / self.limit).clamp(-1e4, 1e4)  # the result is at its limit there, and the square is finite
        return self.limit * ratio * (1 + ratio * ratio).rsqrt()

    def extra_repr(self) -> str:
        return f"limit={self.limit}"

    @rule()
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        y = tape.elementwise(torch.clamp, x, -1e4 * self.limit, 1e4 * self.limit)
        factor = tape.elementwise(torch.addcmul, x.new_ones(()), y, y, value=self.limit**-2)
        tape.call(factor.rsqrt_)
        tape.call(y.mul_, factor)
        return y, lambda dy, _: [tape.elementwise(torch.mul, dy, tape.elementwise(torch.pow, factor, 3))]


@builtin
class ClipSmoothly(ShapeKeeping, FloatLayer):
    """`x / sqrt(1 + (x / limit)^2)`: about `x` near 0, and never beyond `limit`. It tames outliers."""

    default_id, module_generator = "nn_smooth_clip", SmoothClip

    class Params(params.Params):
        limit: PositiveFloat = 3.0


class FeatureScale(torch.nn.Module):
    """Multiplies each feature by a learned factor."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(n_features))

    def forward(self, input: Tensor) -> Tensor:
        return input * self.weight

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        rows, weight = tape.rows(x), self.weight.unsqueeze(1)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = tape.rows(dy)
            tape.sum_into(self.weight.grad, 1, dy, times=rows)
            return [tape.elementwise(torch.mul, dy, weight).view(x.shape) if wanted[0] else None]

        return tape.elementwise(torch.mul, rows, weight).view(x.shape), backward


@builtin
class ScaleFeatures(FeatureWise):
    """A learned factor, initially 1, for each entry of the last axis: a soft feature selection."""

    default_id, module_generator = "nn_feature_scale", FeatureScale


class NumberEmbedding(FloatLayer):
    """A vector for each number: `(batch, features) -> (batch, features, d)`."""

    width_name = "d_embedding"

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        assert_ndim(shapes_in[0], 2)
        assert_known_dims(shapes_in[0], 1, "the features")
        return [Shape((*shapes_in[0], param_vals[self.width_name]), shapes_in[0].dtype)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, n_features=shapes_in[0][1])


def batch_last(tape: Tape, x: Tensor) -> Tensor:
    """A copy as `(fits, features, entries, batch)`: kernels are vectorised along the last axis, and entries are few."""
    by_fit = tape.by_fit(x)
    return tape.copy_of(by_fit.flatten(2).mT).view(tape.n_fits, *x.shape[1:], by_fit.shape[1])


def batch_first(tape: Tape, x: Tensor) -> Tensor:
    """Undoes `batch_last`."""
    return tape.copy_of(x.flatten(1, 2).mT).view(len(x) * x.shape[3], *x.shape[1:3])


def record_linear_map(tape: Tape, weight: Tensor, bias: Tensor, entries: Tensor) -> tuple[Tensor, Callable[..., Any]]:
    """Each feature's `weight @ entries + bias`. One weight may serve all features."""
    by_feature = tape.copy_of(weight.expand(*entries.shape[:2], *weight.shape[2:]))
    mapped = tape.matmul(by_feature, entries)
    tape.call(mapped.add_, bias.unsqueeze(-1))

    def backward(dy: Tensor, wants_entries: bool) -> Tensor | None:
        if (grad := weight.grad) is not None:
            tape.call(grad.copy_, _summed_to(tape, tape.matmul(dy, entries.mT), grad))
        if (grad := bias.grad) is not None:
            tape.call(grad.copy_, _summed_to(tape, tape.result(dy.shape[:3], torch.sum, dy, -1), grad))
        return tape.matmul(by_feature.mT, dy) if wants_entries else None

    return mapped, backward


def _summed_to(tape: Tape, by_feature: Tensor, grad: Tensor) -> Tensor:
    return by_feature if by_feature.shape == grad.shape else tape.result(grad.shape, torch.sum, by_feature, 1, True)
