"""Putting numbers on a common scale. It happens in double precision, before the cast to float32."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from torchpipes.data.column import NUMBERS, Array, Column
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin

_MAD_TO_SD = 1.4826


def standardised(values: Array, center: float, scale: float) -> Array:
    """`(values - center) / scale`, in double precision."""
    result: Array = np.subtract(values, center, dtype=np.float64)
    result /= scale
    return result


def _is_constant(values: Array) -> bool:
    """Also true of values that differ by rounding alone, as 0.1 + 0.2 and 0.3 do."""
    return not len(values) or math.isclose(values.min(), values.max(), rel_tol=1e-15)


def center_and_scale(values: Array, robust: bool = False) -> tuple[float, float]:
    """The mean and standard deviation, or the median and MAD. A scale of zero becomes 1."""
    if _is_constant(values):
        return float(values[:1].sum()), 1.0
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
        if self.param_vals.zero_constants and _is_constant(values):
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
        rounding = 1e-15 * abs(median)
        return median, next((spread for spread in (third - first, (high - low) / 2) if spread > rounding), np.inf)

    def _transform_column(self, name: str, column: Column, learned: tuple[float, float]) -> Mapping[str, Column]:
        return {name: column.map(partial(standardised, center=learned[0], scale=learned[1]))}


def _interpolated(values: Array, knots: Array, scores: Array) -> Array:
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
        quantiles = values[(shares * len(values)).astype(int)] if len(values) else np.zeros(1)
        knots, tie = np.unique(quantiles, return_inverse=True)
        shares = np.bincount(tie, shares) / np.bincount(tie)  # equal values share their middle rank
        is_normal = self.param_vals.distribution == "normal"
        return knots, torch.special.ndtri(torch.from_numpy(shares)).numpy() if is_normal else shares

    def _transform_column(self, name: str, column: Column, learned: tuple[Array, Array]) -> Mapping[str, Column]:
        return {name: column.map(partial(_interpolated, knots=learned[0], scores=learned[1]))}
