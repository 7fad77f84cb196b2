"""Layers for a table's numbers: clipping, scaling, and embeddings of each feature by itself."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.errors import GraphError
from torchpipes.graph.layer import Layer, Source
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.graph.weightless import rehearsal
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, ShapeKeeping, builtin
from torchpipes.shapes import Shape, Shapes, assert_known_dims, assert_ndim
from torchpipes.tape.tape import member_rule, rule
from torchpipes.training.steps.layer_rules import numeric as numeric_rules

_MAX_ROWS_FOR_EDGES = 2**15


def uniform_weights(*sizes: int, fan_in: int) -> torch.nn.Parameter:
    """Weights that start as those of a linear layer with `fan_in` inputs do."""
    bound = max(fan_in, 1) ** -0.5
    return torch.nn.Parameter(torch.empty(sizes).uniform_(-bound, bound))


class SmoothClip(torch.nn.Module):
    """`x / sqrt(1 + (x / limit)^2)`."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        ratio = (input / self.limit).clamp(-1e4, 1e4)  # the result is at its limit there, and the square is finite
        return self.limit * ratio * (1 + ratio * ratio).rsqrt()

    def extra_repr(self) -> str:
        return f"limit={self.limit}"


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

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input * self.weight


@builtin
class ScaleFeatures(ShapeKeeping, FloatLayer):
    """A learned factor, at first 1, for each entry of the last axis: a soft choice of features."""

    default_id, module_generator = "nn_feature_scale", FeatureScale

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        assert_ndim(shape, min=2)
        assert_known_dims(shape, -1, "the features")

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return {"n_features": shapes_in[0][-1]}


class _NumberEmbedding(FloatLayer):
    width_name = "d_embedding"

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        assert_ndim(shapes_in[0], 2)
        assert_known_dims(shapes_in[0], 1, "the features")
        return [Shape((*shapes_in[0], param_vals[self.width_name]), shapes_in[0].dtype)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, n_features=shapes_in[0][1])


class PeriodicEmbedding(torch.nn.Module):
    """A linear map of each feature's cosines and sines at learned frequencies (Gorishniy et al., 2022)."""

    def __init__(
        self, n_features: int, d_embedding: int, n_frequencies: int, frequency_init_scale: float, lite: bool
    ) -> None:
        super().__init__()
        n_maps, n_waves, bound = 1 if lite else n_features, 2 * n_frequencies, 3 * frequency_init_scale
        self.work_per_value = n_waves
        self.frequencies = torch.nn.Parameter(torch.empty(n_features, n_frequencies))
        torch.nn.init.trunc_normal_(self.frequencies, 0, frequency_init_scale, -bound, bound)
        self.weight = uniform_weights(n_maps, d_embedding, n_waves, fan_in=n_waves)
        self.bias = uniform_weights(n_maps, d_embedding, fan_in=n_waves)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        angles = input.t().unsqueeze(-1) * (2 * math.pi * self.frequencies).unsqueeze(1)
        waves = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return (waves @ self.weight.transpose(1, 2)).transpose(0, 1).contiguous() + self.bias


@builtin
class EmbedPeriodically(_NumberEmbedding):
    """A linear map of `cos` and `sin` of `2 pi w x`, with learned `w`: `(batch, features) -> (batch, features, d)`."""

    default_id, module_generator = "nn_periodic_embedding", PeriodicEmbedding

    class Params(params.Params):
        d_embedding: PositiveInt = 24
        n_frequencies: PositiveInt = 48
        frequency_init_scale: PositiveFloat = Field(0.01, description="The spread of `w` at the start.")
        lite: bool = Field(False, description="All features share the linear map.")


class PbldEmbedding(torch.nn.Module):
    """A linear map of each feature's shifted cosines, and then the feature itself (Holzmueller et al., 2024)."""

    def __init__(self, n_features: int, d_embedding: int, n_frequencies: int, frequency_init_scale: float) -> None:
        super().__init__()
        self.work_per_value = n_frequencies
        self.frequencies = torch.nn.Parameter(frequency_init_scale * torch.randn(n_features, n_frequencies))
        self.phases = torch.nn.Parameter(torch.empty(n_features, n_frequencies).uniform_(-math.pi, math.pi))
        self.weight = uniform_weights(n_features, d_embedding - 1, n_frequencies, fan_in=n_frequencies)
        self.bias = uniform_weights(n_features, d_embedding - 1, fan_in=n_frequencies)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        angles = input.t().unsqueeze(-1) * (2 * math.pi * self.frequencies).unsqueeze(1) + self.phases.unsqueeze(1)
        mapped = (angles.cos() @ self.weight.transpose(1, 2)).transpose(0, 1) + self.bias
        return torch.cat([mapped, input.unsqueeze(-1)], dim=-1)


@builtin
class EmbedPbld(_NumberEmbedding):
    """RealMLP's embedding: `(batch, features) -> (batch, features, d_embedding)`.

    It is a linear map of `cos(2 pi w x + b)`, with learned `w` and `b`. The last entry is `x` itself.
    """

    default_id, module_generator = "nn_pbld_embedding", PbldEmbedding

    class Params(params.Params):
        d_embedding: Annotated[int, Field(ge=2)] = 4
        n_frequencies: PositiveInt = 16
        frequency_init_scale: PositiveFloat = Field(0.1, description="The spread of `w` at the start.")


class PiecewiseLinearEncoding(torch.nn.Module):
    """For each bin, the share of it that lies below the value. A bin without width gives 0."""

    edges: torch.Tensor
    slopes: torch.Tensor

    def __init__(self, edges: Array) -> None:
        super().__init__()
        widths = np.diff(edges)
        slopes = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 1e-30)
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float32))
        self.register_buffer("slopes", torch.tensor(slopes, dtype=torch.float32))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return ((input.unsqueeze(-1) - self.edges[:, :-1]) * self.slopes).clamp(0, 1)


class PiecewiseLinearEmbedding(PiecewiseLinearEncoding):
    """A linear embedding, plus a linear map of the piecewise-linear encoding that starts at zero."""

    def __init__(self, edges: Array, d_embedding: int) -> None:
        super().__init__(edges)
        n_features, n_bins = self.slopes.shape
        self.work_per_value = n_bins
        self.direction = uniform_weights(n_features, d_embedding, fan_in=d_embedding)
        self.weight = torch.nn.Parameter(torch.zeros(n_features, d_embedding, n_bins))
        self.bias = uniform_weights(n_features, d_embedding, fan_in=d_embedding)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        shares = ((input.t().unsqueeze(-1) - self.edges[:, None, :-1]) * self.slopes.unsqueeze(1)).clamp(0, 1)
        mapped = (shares @ self.weight.transpose(1, 2)).transpose(0, 1).contiguous()
        return mapped + input.unsqueeze(-1) * self.direction + self.bias


class _BinParams(params.Params):
    n_bins: Annotated[int, Field(ge=1, le=4096)] = 48


class FittedOnRows(FloatLayer):
    """A layer whose buffers come from the training rows. Without rows, `_learned` is None."""

    _learned: Array | None = None

    def _layer(self, sources: list[Source], task: Task | None) -> Layer:
        layer = super()._layer(sources, task)
        if task is not None and task.nrow and (values := _training_values(sources[0], task)) is not None:
            # Each layer has a copy of the op, since the op itself may go on to another task.
            layer.op = twin = self.clone()
            twin._learned = self._learn(values, layer.param_vals)
        return layer

    def _learn(self, values: Array, param_vals: ParamVals) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define _learn.")


class _Binned(_NumberEmbedding, FittedOnRows):
    """Its bins' edges are quantiles of the training rows. Without rows, they are those of a standard normal."""

    def _learn(self, values: Array, param_vals: ParamVals) -> Array:
        return np.quantile(values, np.linspace(0, 1, param_vals.n_bins + 1), axis=0).T.astype(np.float32)

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        arguments = dict(param_vals)
        n_edges = arguments.pop("n_bins") + 1
        normal = torch.special.ndtri((torch.arange(n_edges, device="cpu") + 0.5) / n_edges).numpy()
        edges = np.tile(normal, (int(shapes_in[0][1]), 1)) if self._learned is None else self._learned
        return dict(arguments, edges=edges)


def _training_values(source: Source, task: Task) -> Any:
    """What reaches a layer for a sample of the training rows, or None if the network's inputs are only shapes."""
    recipe = Recipe({source.name: source})
    if not all(id in task.inputs for id in recipe.input_ids):
        return None
    with rehearsal(recipe), torch.no_grad():
        earlier = recipe.build().eval()
        if weights := [name for name, _ in earlier.named_parameters()]:
            raise GraphError(
                f"The bins' edges are fixed before training, but the learned {weights[0]} would move the values. "
                "Put this op before all layers with weights."
            )
        sample = task.take(at_most(_MAX_ROWS_FOR_EDGES, task.nrow))
        return earlier(*(sample.inputs[id].read(0, sample.nrow) for id in recipe.input_ids)).double().numpy()


@builtin
class EncodePiecewise(_Binned):
    """For each bin, the share of it below the value: `(batch, features) -> (batch, features, n_bins)`.

    The edges are quantiles of the training rows. Where they coincide, the bin stays 0.
    """

    default_id, module_generator = "nn_piecewise_linear_encoding", PiecewiseLinearEncoding
    Params, width_name = _BinParams, "n_bins"


@builtin
class EmbedPiecewise(_Binned):
    """A learned vector that is linear in the value within each bin: `(batch, features) -> (batch, features, d)`.

    The edges are quantiles of the training rows. It starts as a linear embedding.
    """

    default_id, module_generator = "nn_piecewise_linear_embedding", PiecewiseLinearEmbedding

    class Params(_BinParams):
        d_embedding: PositiveInt = 16


rule(SmoothClip)(numeric_rules.record_smooth_clip)
member_rule(FeatureScale)(numeric_rules.record_feature_scale)
member_rule(PeriodicEmbedding)(numeric_rules.record_periodic)
member_rule(PbldEmbedding)(numeric_rules.record_pbld)
member_rule(PiecewiseLinearEncoding)(numeric_rules.record_encoding)
member_rule(PiecewiseLinearEmbedding)(numeric_rules.record_piecewise)
