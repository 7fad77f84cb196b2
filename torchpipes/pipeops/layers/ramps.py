"""A first layer for tables: a sum of learned piecewise-linear functions, one for each feature."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, OptionalTask, builtin
from torchpipes.pipeops.layers.numeric import uniform_weights
from torchpipes.pipeops.layers.piecewise import FittedOnRows
from torchpipes.shapes import Shape, Shapes, assert_known_dims, assert_ndim
from torchpipes.tape import Grads, Recorded, Tape, new_buffer, rule

_FAR = 1e30


class RampLinear(torch.nn.Module):
    """A linear map of the features and of ramps over them. Each feature has a learned factor for all its terms.

    Term `i` is `clamp(x[sources[i]] * slopes[i] + offsets[i], lows[i], highs[i])`.
    """

    sources: Tensor
    slopes: Tensor
    offsets: Tensor
    lows: Tensor
    highs: Tensor

    def __init__(self, n_features: int, out_features: int, terms: Array) -> None:
        super().__init__()
        self.register_buffer("sources", torch.tensor(terms[:, 0], dtype=torch.int64))
        for name, values in zip(("slopes", "offsets", "lows", "highs"), terms.T[1:], strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.weight = uniform_weights(len(terms), out_features, fan_in=4 * len(terms))
        self.scale = torch.nn.Parameter(torch.ones(n_features))
        self.bias = torch.nn.Parameter(torch.zeros(out_features))

    def forward(self, input: Tensor) -> Tensor:
        terms = input.t().index_select(0, self.sources) * self.slopes.unsqueeze(1) + self.offsets.unsqueeze(1)
        terms = terms.clamp(self.lows.unsqueeze(1), self.highs.unsqueeze(1))
        return torch.addmm(self.bias, terms.t(), self.weight * self.scale.index_select(0, self.sources).unsqueeze(1))

    def extra_repr(self) -> str:
        n_terms, out_features = self.weight.shape
        return f"in_features={len(self.scale)}, out_features={out_features}, n_ramps={n_terms - len(self.scale)}"

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        """Terms lie as `(fits, terms, batch)`. The features' factors go on the weights, which saves a gradient."""
        columns, weight, sources = tape.copy_of(tape.by_fit(x).mT), self.weight, self.sources
        n_fits, n_features, n_rows = columns.shape
        slopes, offsets, lows, highs = (one.unsqueeze(-1) for one in (self.slopes, self.offsets, self.lows, self.highs))
        places = (sources + n_features * torch.arange(n_fits).unsqueeze(1)).flatten()
        terms = new_buffer((*sources.shape, n_rows))
        tape.call(torch.index_select, columns.flatten(0, 1), 0, places, out=terms.flatten(0, 1))
        for kernel, operand in ((terms.mul_, slopes), (terms.add_, offsets), (terms.clamp_, lows)):
            tape.call(kernel, operand)
        tape.call(torch.minimum, terms, highs, out=terms)
        factors = tape.result(sources.shape, torch.gather, self.scale, 1, sources).unsqueeze(-1)
        scaled = tape.elementwise(torch.mul, weight, factors)
        y = tape.matmul(terms.mT, scaled)
        tape.call(y.add_, self.bias.unsqueeze(1))

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = tape.by_fit(dy)
            by_scaled = tape.matmul(terms, dy)
            if (grad := self.weight.grad) is not None:
                tape.call(torch.mul, by_scaled, factors, out=grad)
            if (grad := self.scale.grad) is not None:
                tape.call(by_scaled.mul_, weight)
                by_factor = tape.result(sources.shape, torch.sum, by_scaled, -1)
                tape.call(grad.zero_)
                tape.call(grad.scatter_add_, 1, sources, by_factor)
            tape.sum_into(self.bias.grad, 1, dy)
            if not wanted[0]:
                return [None]
            by_term, dx = tape.matmul(scaled, dy.mT), new_buffer(columns.shape)
            tape.call(lambda: by_term.mul_(slopes * ((terms > lows) & (terms < highs))))
            tape.call(dx.zero_)
            tape.call(dx.flatten(0, 1).index_add_, 0, places, by_term.flatten(0, 1))
            return [tape.copy_of(dx.mT).view(x.shape)]

        return y.flatten(0, 1), backward


@builtin
class LinearOnRamps(FittedOnRows):
    """A linear layer on the features and on ramps over them: `(batch, features) -> (batch, out_features)`.

    A ramp is a clipped linear function of one feature. It rises between two neighbouring quantiles of the training
    rows, and has mean 0 on those rows. Each feature gets the same number of ramps, unless it has too few distinct
    values. A learned `scale` for each feature multiplies all its terms.
    """

    default_id, module_generator = "nn_ramp_linear", RampLinear
    gives = "any_value"

    class Params(params.Params):
        out_features: PositiveInt
        n_ramps: Annotated[int, Field(ge=0, le=2**20)] = Field(256, description="For all features together.")
        height: PositiveFloat = Field(4.0, description="Of a feature's ramps, times the root of their number.")

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        assert_ndim(shape, 2)
        assert_known_dims(shape, 1, "the features")
        return [Shape((shape[0], param_vals.out_features), shape.dtype)]

    def _learn(self, values: Array, param_vals: ParamVals) -> Array:
        tallies = [np.unique(column, return_counts=True) for column in values.T]
        counts = ramps_for(np.array([len(distinct) for distinct, _ in tallies], int), param_vals.n_ramps)
        height = param_vals.height / counts.max(initial=4) ** 0.5
        ramps = [_ramps(source, *tallies[source], counts[source], height) for source in np.flatnonzero(counts).tolist()]
        features = [(source, 1, 0, -_FAR, _FAR) for source in range(len(tallies))]
        terms = np.concatenate([np.reshape(features, (-1, 5)), *ramps])
        return np.pad(terms, ((0, len(tallies) + param_vals.n_ramps - len(terms)), (0, 0)))

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        n_features, terms = int(shapes_in[0][1]), self._learned
        if terms is None:
            normal = torch.special.ndtri((torch.arange(33, device="cpu") + 0.5) / 33).double().numpy()
            terms = self._learn(np.tile(normal[:, None], n_features), param_vals)
        terms = terms if n_features else terms[:0]
        return {"n_features": n_features, "out_features": param_vals.out_features, "terms": terms}


def ramps_for(n_distinct: Array, total: int) -> Array:
    """Each feature's number of ramps: as equal as can be, and at most one for each gap between its values."""
    wanted = np.where(n_distinct > 2, n_distinct - 1, 0)  # over two values, a ramp would repeat the feature
    counts = np.zeros_like(wanted)
    for done, feature in enumerate(np.argsort(wanted, kind="stable")):
        counts[feature] = min(wanted[feature], total // (len(wanted) - done))
        total -= counts[feature]
    return counts


def _ramps(source: int, distinct: Array, frequencies: Array, count: int, height: float) -> Array:
    edges = distinct
    if count < len(distinct) - 1:
        # Ties count less, or a mostly zero feature would have all its edges at zero.
        ranks = np.sqrt(np.minimum(frequencies, frequencies.sum() / count)).cumsum()
        inner = np.searchsorted(ranks, np.arange(1, count) / count * ranks[-1])
        edges = np.unique(distinct[[0, *inner, -1]])
    starts, widths = edges[:-1], np.maximum(np.diff(edges), 1e-6 * (1 + np.abs(edges[1:])))
    rises = ((distinct - start) / width for start, width in zip(starts, widths, strict=True))
    means = np.array([rise.clip(0, 1) @ frequencies for rise in rises]) / frequencies.sum()
    line = height * np.stack([1 / widths, -starts / widths - means, -means, 1 - means], axis=1)
    return np.column_stack([np.full(len(line), source), line])
