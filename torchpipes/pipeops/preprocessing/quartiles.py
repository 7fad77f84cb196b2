"""Scaling by quartiles, which outliers do not move."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from torchpipes.data.column import NUMBERS, Column
from torchpipes.pipeops.preprocessing.base import PipeOpColumnwise, builtin
from torchpipes.pipeops.preprocessing.scaling import standardised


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
