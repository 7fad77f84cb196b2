"""Repairing features with extreme gaps or skew, whose differences any linear scaling would hide from a network."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from torchpipes.data.arrays import Array
from torchpipes.data.column import NUMBERS, Column
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin
from torchpipes.pipeops.preprocessing.scaling import interpolated, is_constant

_N_KNOTS = 128
_MAX_WIDE_GAPS = 8
_RANK_WIDTH = 0.25  # n% of the rows span at least this times n% of the new range
_SMALLEST, _LARGEST = 1e-300, 1e306  # between these, widths and slopes are finite
_TOO_LARGE_TO_SUM = 1e100
_NEAR, _ROUNDING = 1e-6, 1e-10  # relative gaps: one that float32 may cause, and one that only rounding does
_MAX_NOISY_VALUES = 1000  # a column with more is continuous


def _clipped(values: Array, lowest: float, highest: float) -> Array:
    return np.where(np.isfinite(values), values.clip(np.float64(lowest), np.float64(highest)), values)


@builtin
class Respace(PipeOpColumnwise):
    """Spreads out numbers whose differences scaling would erase. It keeps their order, and leaves ordinary ones alone.

    A wide gap, as next to a sentinel such as 9999, is narrowed. Where many rows crowd into a tiny part of the range,
    they are spread by rank. All else stays linear, and the result lies about between 0 and 1.
    """

    default_id, kinds = "respace", NUMBERS

    class Params(ColumnParams):
        tolerance: Annotated[float, Field(ge=8)] = Field(
            32.0,
            description="Rows may lie this many times as densely as if they were even, "
            "and a gap may be an eighth of this times as wide as all narrower ones together.",
        )
        reach: Annotated[float, Field(ge=0, le=1e30)] = Field(
            3.0, description="New values are clipped at this many times the training range beyond its ends."
        )

    def _fit_column(self, name: str, column: Column) -> tuple[Array, Array | None]:
        """Knots and their new values, or only the limits of a column that stays as it is."""
        values, reach = column.present().clip(-_LARGEST, _LARGEST), self.param_vals.reach
        distinct, counts = np.unique(np.where(np.abs(values) < _SMALLEST, 0, values), return_counts=True)
        if is_constant(distinct):
            return np.full(2, distinct[:1].sum()), None
        distinct, counts = _without_rounding_noise(distinct, counts)
        gaps = np.diff(distinct)
        narrowed = _narrowed(gaps, self.param_vals.tolerance / 8)
        is_narrowed = narrowed < gaps
        is_huge = np.abs(distinct[[0, -1]]).max() > _TOO_LARGE_TO_SUM
        if not (is_huge or is_narrowed.any() or _is_crowded(distinct, counts, self.param_vals.tolerance)):
            return _widened(distinct[[0, -1]], reach * np.ptp(distinct)), None
        # Average the rank among rows and that among distinct values, so that ties do not crowd out the rest.
        ranks = ((counts.cumsum() - counts / 2) / counts.sum() + (np.arange(len(counts)) + 0.5) / len(counts)) / 2
        by_rank = np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], _N_KNOTS + 1))
        [before_gaps] = np.nonzero(is_narrowed)
        knots = np.unique([*by_rank, *(by_rank[1:] - 1), *before_gaps, *(before_gaps + 1)])
        widths = np.add.reduceat(narrowed, knots[:-1]) / narrowed.sum()
        moved = np.append(0, np.maximum(widths, _RANK_WIDTH * np.diff(ranks[knots])).cumsum())
        lowest, highest = _widened(distinct[[0, -1]], reach * float(narrowed.sum()))
        return np.array([lowest, *distinct[knots], highest]), np.array([-reach, *moved, moved[-1] + reach])

    def _transform_column(self, name: str, column: Column, learned: tuple[Array, Array | None]) -> Mapping[str, Column]:
        knots, moved = learned
        if moved is None:
            return {name: column.map(partial(_clipped, lowest=knots[0], highest=knots[1]), column.kind)}
        return {name: column.map(partial(interpolated, knots=knots, scores=moved))}


def _without_rounding_noise(distinct: Array, counts: Array) -> tuple[Array, Array]:
    """Merge values that differ only by rounding, as 0.3 and 0.1 + 0.2 do, in a column with few distinct values."""
    [ends] = np.nonzero(np.diff(distinct) > _NEAR * np.abs(distinct[1:]))
    if not 0 < len(ends) < min(_MAX_NOISY_VALUES, len(distinct) - 1):
        return distinct, counts
    runs = np.split(distinct, ends + 1)
    kept = [run[:1] if np.ptp(run) <= _ROUNDING * abs(run[0]) or is_constant(run) else run for run in runs]
    starts = np.searchsorted(distinct, np.concatenate(kept))
    return distinct[starts], np.add.reduceat(counts, starts)


def _narrowed(gaps: Array, limit: float) -> Array:
    """The gaps, where one of the few widest that exceeds `limit` times the sum of narrower ones is cut to that sum."""
    ascending = np.sort(gaps)
    first = max(len(gaps) - _MAX_WIDE_GAPS, (len(gaps) + 1) // 2)
    sums = ascending.cumsum()[first - 1 : -1]
    is_wide = ascending[first:] / limit > sums
    return np.minimum(gaps, sums[is_wide][0]) if is_wide.any() else gaps


def _is_crowded(distinct: Array, counts: Array, tolerance: float) -> bool:
    """Whether the middle half of the rows, or a stretch of rows or of values, spans too little of the range."""
    rows = distinct.repeat(counts)
    spans = [np.diff(rows[[len(rows) // 4, (3 * len(rows) - 1) // 4]])]
    for ordered in (rows, distinct):
        n_parts = int(np.clip(len(ordered) // 8, 1, 32))
        spans.append(n_parts * np.diff(ordered[np.linspace(0, len(ordered) - 1, n_parts + 1).astype(int)]))
    found = np.concatenate(spans)
    return bool((found[found > 0] < np.ptp(distinct) / tolerance).any())


def _widened(limits: Array, margin: float) -> Array:
    """Limits that lie `margin` further out, and at least a little: a margin may vanish in rounding."""
    margins = np.maximum(min(margin, 8 * _LARGEST), 1e-12 * np.abs(limits))
    return np.asarray(limits + margins * [-1, 1])
