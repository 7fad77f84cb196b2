"""Putting numbers on a common scale. It happens in double precision, before the cast to float32."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from torchpipes.data.arrays import Array
from torchpipes.data.column import NUMBERS, Column
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin

_MAD_TO_SD = 1.4826
_FLOAT32_NOISE, _FLOAT32_MAX, _MAX_NOISE_VALUES = 1e-6, 3e38, 32
_MOSTLY_TIED = 0.95
_HUGE = 2.0**900


def standardised(values: Array, center: float, scale: float) -> Array:
    """`(values - center) / scale`, in double precision."""
    result: Array = np.subtract(values, center, dtype=np.float64)
    result /= scale
    return result


def is_constant(values: Array) -> bool:
    """Also true of values that differ by rounding alone: 0.1 + 0.2 and 0.3, or 0.1 and its nearest float32."""
    if not len(values) or math.isclose(low := values.min(), high := values.max(), rel_tol=1e-15):
        return True
    if not math.isclose(low, high, rel_tol=_FLOAT32_NOISE) or abs(low) > _FLOAT32_MAX:
        return False
    # Timestamps differ as little. But they are whole numbers, or have digits that float32 lacks.
    distinct = np.unique(values)
    if len(distinct) > _MAX_NOISE_VALUES or (distinct == distinct.round()).all():
        return False
    return sum(one not in (float(np.float32(one)), float(str(np.float32(one)))) for one in distinct.tolist()) <= 1


def center_and_scale(values: Array, robust: bool = False) -> tuple[float, float]:
    """The mean and standard deviation, or the median and MAD. A scale of zero becomes 1."""
    if is_constant(values):
        return float(values[:1].sum()), 1.0
    if np.abs(values).max() > _HUGE:  # their sum would overflow
        center, scale = center_and_scale(values / _HUGE, robust)
        return center * _HUGE, scale * _HUGE
    if robust:
        center = float(np.median(values))
        return center, _MAD_TO_SD * float(np.median(np.abs(values - center))) or 1.0
    center = float(values.mean())
    deviations = values - center
    largest = max(deviations.max(), -deviations.min())  # squares of huge or tiny values would be lost
    deviations /= largest
    return center, float(largest * np.sqrt(np.einsum("i,i", deviations, deviations) / (len(values) - 1)))


@builtin
class Scale(PipeOpColumnwise):
    """Gives numbers mean 0 and standard deviation 1. Missing values stay missing."""

    default_id, kinds = "scale", NUMBERS

    class Params(ColumnParams):
        center: bool = True
        scale: bool = True
        robust: bool = Field(False, description="Use the median and the median absolute deviation.")
        zero_constants: bool = Field(
            True, description="A feature that is constant in training stays 0, as a network learns nothing about it."
        )

    def _fit_column(self, name: str, column: Column) -> tuple[float, float]:
        values = column.present()
        if self.param_vals.zero_constants and is_constant(values):
            return 0.0, np.inf
        center, scale = center_and_scale(values, self.param_vals.robust)
        return center if self.param_vals.center else 0.0, scale if self.param_vals.scale else 1.0

    def _transform_column(self, name: str, column: Column, learned: tuple[float, float]) -> Mapping[str, Column]:
        return {name: column.map(partial(standardised, center=learned[0], scale=learned[1]))}


@builtin
class ScaleByQuartiles(PipeOpColumnwise):
    """Gives numbers the median 0, and the distance 1 between their quartiles.

    Where those coincide, the range becomes 2. A feature that is constant in training stays 0.
    """

    default_id, kinds = "scaleiqr", NUMBERS

    def _fit_column(self, name: str, column: Column) -> tuple[float, float]:
        values = column.present()
        low, first, median, third, high = np.quantile(values if len(values) else [0], np.linspace(0, 1, 5)).tolist()
        if not is_constant(values[(first <= values) & (values <= third)]):
            return median, third - first
        return median, np.inf if is_constant(values) else (high - low) / 2

    def _transform_column(self, name: str, column: Column, learned: tuple[float, float]) -> Mapping[str, Column]:
        return {name: column.map(partial(standardised, center=learned[0], scale=learned[1]))}


def interpolated(values: Array, knots: Array, scores: Array) -> Array:
    """The piecewise-linear function through these points. Missing and infinite values stay."""
    return np.where(np.isfinite(values), np.interp(values, knots, scores), values)


@builtin
class ScaleQuantile(PipeOpColumnwise):
    """Maps numbers by their rank to a normal or a uniform distribution, which tames outliers and skew."""

    default_id, kinds = "scalequantile", NUMBERS

    class Params(ColumnParams):
        n_quantiles: Annotated[int, Field(ge=2, le=100_000)] = 256
        distribution: Literal["normal", "uniform"] = "normal"

    def _fit_column(self, name: str, column: Column) -> tuple[Array, Array]:
        values = np.sort(column.present())
        count = min(self.param_vals.n_quantiles, len(values)) or 1
        shares = (np.arange(count) + 0.5) / count
        quantiles = np.zeros(count) if is_constant(values) else values[(shares * len(values)).astype(int)]
        knots, tie = np.unique(quantiles, return_inverse=True)
        shares = np.bincount(tie, shares) / np.bincount(tie)  # equal values share their middle rank
        if np.bincount(tie).max() > _MOSTLY_TIED * count and not is_constant(values):  # the rare values have no knots
            distinct = np.unique(values)
            knots = np.union1d(knots, distinct[np.linspace(0, len(distinct) - 1, count).astype(int)])
            shares = (values.searchsorted(knots) + values.searchsorted(knots, "right")) / (2 * len(values))
        is_normal = self.param_vals.distribution == "normal"
        return knots, torch.special.ndtri(torch.from_numpy(shares)).numpy() if is_normal else shares

    def _transform_column(self, name: str, column: Column, learned: tuple[Array, Array]) -> Mapping[str, Column]:
        return {name: column.map(partial(interpolated, knots=learned[0], scores=learned[1]))}
