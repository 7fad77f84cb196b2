"""Piecewise-linear encodings and embeddings of each number, with bins from the training rows."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.errors import GraphError
from torchpipes.graph.layer import Layer, Source
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.weightless import rehearsal
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, builtin
from torchpipes.pipeops.layers.numeric import (
    NumberEmbedding,
    batch_first,
    batch_last,
    record_linear_map,
    uniform_weights,
)
from torchpipes.shapes import Shapes
from torchpipes.tape import Grads, Recorded, Tape, rule

_MAX_ROWS_FOR_EDGES = 2**15


class PiecewiseLinearEncoding(torch.nn.Module):
    """For each bin, the share of it that lies below the value. A bin without width gives 0."""

    edges: Tensor
    slopes: Tensor

    def __init__(self, edges: Array) -> None:
        super().__init__()
        widths = np.diff(edges)
        slopes = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 1e-30)
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float32))
        self.register_buffer("slopes", torch.tensor(slopes, dtype=torch.float32))

    def forward(self, input: Tensor) -> Tensor:
        return ((input.unsqueeze(-1) - self.edges[:, :-1]) * self.slopes).clamp(0, 1)

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        edges, slopes = self.edges[:, None, :, :-1], self.slopes.unsqueeze(1)
        y, shares_backward = _shares(tape, tape.by_fit(x).unsqueeze(-1), edges, slopes)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            return [tape.result(x.shape, torch.sum, shares_backward(tape.by_fit(dy)).flatten(0, 1), -1)]

        return y.flatten(0, 1), backward


class PiecewiseLinearEmbedding(PiecewiseLinearEncoding):
    """A linear embedding, plus a linear map of the piecewise-linear encoding that starts at zero."""

    def __init__(self, edges: Array, d_embedding: int) -> None:
        super().__init__(edges)
        n_features, n_bins = self.slopes.shape
        self.work_per_value = n_bins
        self.direction = uniform_weights(n_features, d_embedding, fan_in=d_embedding)
        self.weight = torch.nn.Parameter(torch.zeros(n_features, d_embedding, n_bins))
        self.bias = uniform_weights(n_features, d_embedding, fan_in=d_embedding)

    def forward(self, input: Tensor) -> Tensor:
        shares = ((input.t().unsqueeze(-1) - self.edges[:, None, :-1]) * self.slopes.unsqueeze(1)).clamp(0, 1)
        mapped = (shares @ self.weight.transpose(1, 2)).transpose(0, 1).contiguous()
        return mapped + input.unsqueeze(-1) * self.direction + self.bias

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        numbers, direction = batch_last(tape, x.unsqueeze(-1)), self.direction.unsqueeze(-1)
        edges, slopes = self.edges[..., :-1, None], self.slopes.unsqueeze(-1)
        shares, shares_backward = _shares(tape, numbers, edges, slopes)
        mapped, map_backward = record_linear_map(tape, self.weight, self.bias, shares)
        tape.call(mapped.addcmul_, direction, numbers)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = batch_last(tape, dy)
            by_share = map_backward(dy, wanted[0])
            tape.sum_into(self.direction.grad, -1, dy, times=numbers)
            if not wanted[0]:
                return [None]
            through_bins = tape.result(numbers.shape, torch.sum, shares_backward(by_share), 2, True)
            return [batch_first(tape, tape.total([through_bins, tape.matmul(direction.mT, dy)])).view(x.shape)]

        return batch_first(tape, mapped), backward


class _BinParams(params.Params):
    n_bins: Annotated[int, Field(ge=1, le=4096)] = 48


class FittedOnRows(FloatLayer):
    """A layer whose buffers are computed from the training rows. Built from shapes alone, `_learned` is None."""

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


class _Binned(NumberEmbedding, FittedOnRows):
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


def _shares(tape: Tape, numbers: Tensor, edges: Tensor, slopes: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    shares = tape.elementwise(torch.sub, numbers, edges)
    tape.call(shares.mul_, slopes)
    tape.call(shares.clamp_, 0, 1)

    def by_number(dy: Tensor, out: Tensor) -> None:
        unclamped = (numbers - edges) * slopes
        torch.mul(dy * slopes, (unclamped >= 0) & (unclamped <= 1), out=out)

    return shares, lambda dy: tape.result(shares.shape, by_number, dy)
