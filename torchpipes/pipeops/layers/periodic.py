"""Embeddings of each number by cosines and sines at learned frequencies."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.pipeops.layers.base import builtin
from torchpipes.pipeops.layers.numeric import (
    NumberEmbedding,
    batch_first,
    batch_last,
    record_linear_map,
    uniform_weights,
)
from torchpipes.tape import Grads, Recorded, Tape, rule

_TURN = 2 * math.pi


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

    def forward(self, input: Tensor) -> Tensor:
        angles = input.t().unsqueeze(-1) * (_TURN * self.frequencies).unsqueeze(1)
        waves = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return (waves @ self.weight.transpose(1, 2)).transpose(0, 1).contiguous() + self.bias

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        numbers, frequencies = batch_last(tape, x.unsqueeze(-1)), self.frequencies.unsqueeze(-1)
        angles = tape.elementwise(torch.mul, numbers, tape.elementwise(torch.mul, frequencies, _TURN))
        cosines, sines = tape.elementwise(torch.cos, angles), tape.elementwise(torch.sin, angles)
        waves = tape.result((*angles.shape[:2], 2 * angles.shape[2], angles.shape[3]), torch.cat, [cosines, sines], 2)
        mapped, map_backward = record_linear_map(tape, self.weight, self.bias, waves)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            by_cosine, by_sine = map_backward(batch_last(tape, dy), True).chunk(2, 2)
            by_angle = tape.elementwise(torch.mul, by_sine, cosines)
            tape.call(by_angle.addcmul_, by_cosine, sines, value=-1)
            dx = _angles_backward(tape, self.frequencies, by_angle, numbers, wanted[0])
            return [None if dx is None else batch_first(tape, dx).view(x.shape)]

        return batch_first(tape, mapped), backward


@builtin
class EmbedPeriodically(NumberEmbedding):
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

    def forward(self, input: Tensor) -> Tensor:
        angles = input.t().unsqueeze(-1) * (_TURN * self.frequencies).unsqueeze(1) + self.phases.unsqueeze(1)
        mapped = (angles.cos() @ self.weight.transpose(1, 2)).transpose(0, 1) + self.bias
        return torch.cat([mapped, input.unsqueeze(-1)], dim=-1)

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        numbers = batch_last(tape, x.unsqueeze(-1))
        rates = tape.elementwise(torch.mul, self.frequencies.unsqueeze(-1), _TURN)
        angles = tape.elementwise(torch.mul, numbers, rates)
        tape.call(angles.add_, self.phases.unsqueeze(-1))
        mapped, map_backward = record_linear_map(tape, self.weight, self.bias, tape.elementwise(torch.cos, angles))
        joined = tape.result((*mapped.shape[:2], mapped.shape[2] + 1, mapped.shape[3]), torch.cat, [mapped, numbers], 2)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = batch_last(tape, dy)
            by_angle = map_backward(tape.copy_of(dy[:, :, :-1]), True)
            tape.call(by_angle.mul_, tape.elementwise(torch.sin, angles))
            tape.call(by_angle.neg_)
            tape.sum_into(self.phases.grad, -1, by_angle)
            dx = _angles_backward(tape, self.frequencies, by_angle, numbers, wanted[0])
            return [None if dx is None else batch_first(tape, tape.total([dx, dy[:, :, -1:]])).view(x.shape)]

        return batch_first(tape, joined), backward


@builtin
class EmbedPbld(NumberEmbedding):
    """RealMLP's embedding: `(batch, features) -> (batch, features, d_embedding)`.

    It is a linear map of `cos(2 pi w x + b)`, with learned `w` and `b`. The last entry is `x` itself.
    """

    default_id, module_generator = "nn_pbld_embedding", PbldEmbedding

    class Params(params.Params):
        d_embedding: Annotated[int, Field(ge=2)] = 4
        n_frequencies: PositiveInt = 16
        frequency_init_scale: PositiveFloat = Field(0.1, description="The spread of `w` at the start.")


def _angles_backward(tape: Tape, frequencies: Tensor, by_angle: Tensor, numbers: Tensor, wanted: bool) -> Tensor | None:
    if (grad := frequencies.grad) is not None:
        totals = tape.result(grad.shape, torch.sum, tape.elementwise(torch.mul, by_angle, numbers), -1)
        tape.call(torch.mul, totals, _TURN, out=grad)
    if not wanted:
        return None
    return tape.matmul(tape.elementwise(torch.mul, frequencies.unsqueeze(2), _TURN), by_angle)
