"""Filling in missing values. An infinite number counts as missing.

Nothing is rounded for integers: the same column is a float or an integer one, depending on who read it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic
from pydantic import Field, NonNegativeFloat

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.column import CATEGORIES, NUMBERS, Codebook, Column, Kind
from torchpipes.data.names import free_name
from torchpipes.data.task import Task
from torchpipes.errors import DataError
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin
from torchpipes.runtime.randomness import generators

MISSING_LEVEL = ".MISSING"


def _filled(values: Array, number: float) -> Array:
    if values.dtype.kind != "f":
        return values
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, np.float64(number))


def _lacking(column: Column) -> Array:
    return column.is_missing() if column.is_categorical else ~np.isfinite(column.read())


def _median(column: Column) -> float:
    values = column.present()
    return float(np.median(values)) if len(values) else 0.0


def _mode(column: Column) -> Any:
    if column.is_categorical:
        counts = column.counts()
        return column.levels[int(counts.argmax())] if counts.any() else None
    values, counts = np.unique(column.present(), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else 0.0


class _Imputer(PipeOpColumnwise):
    """Learns one value for each feature, complete or not. A feature without any number gets 0."""

    def _transform_column(self, name: str, column: Column, learned: Any) -> Mapping[str, Column]:
        if not column.is_categorical:
            return {name: column.map(partial(_filled, number=learned), column.kind)}
        if learned is None:
            return {name: column}
        levels = list(column.levels) if learned in column.levels else [*column.levels, learned]
        codes = np.array([*range(len(column.levels)), levels.index(learned)])
        return {name: column.map(codes.take, column.kind, levels)}


@builtin
class ImputeMean(_Imputer):
    """Fills in numbers with the mean."""

    default_id, kinds = "imputemean", NUMBERS

    def _fit_column(self, name: str, column: Column) -> float:
        values = column.present()
        return float(values.mean()) if len(values) else 0.0


@builtin
class ImputeMedian(_Imputer):
    """Fills in numbers with the median."""

    default_id, kinds = "imputemedian", NUMBERS

    def _fit_column(self, name: str, column: Column) -> float:
        return _median(column)


@builtin
class ImputeMode(_Imputer):
    """Fills in numbers and categories with the most frequent value, or the first of several."""

    default_id, kinds = "imputemode", (*NUMBERS, *CATEGORIES)

    def _fit_column(self, name: str, column: Column) -> Any:
        return _mode(column)


@builtin
class ImputeConstant(_Imputer):
    """Fills in `constant`: a number for numeric features, a boolean for logical ones, a text for the others."""

    default_id, kinds = "imputeconstant", (*NUMBERS, *CATEGORIES)

    class Params(ColumnParams):
        constant: pydantic.StrictBool | pydantic.FiniteFloat | str
        check_levels: bool = Field(True, description="A text must be among a feature's levels, or `.MISSING`.")

    def _affects(self, column: Column) -> bool:
        by_type: dict[type, Sequence[Kind]] = {bool: ("logical",), float: NUMBERS, str: ("factor", "ordered")}
        return column.kind in by_type[type(self.param_vals.constant)]

    def _fit_column(self, name: str, column: Column) -> Any:
        constant = Codebook(dict.fromkeys(column.levels, 0)).match(self.param_vals.constant)
        if column.is_categorical and self.param_vals.check_levels and constant not in (*column.levels, MISSING_LEVEL):
            raise DataError(f"{constant!r} is not a level of {name!r}. Pass check_levels=False to add it.")
        return constant


@builtin
class ImputeOutOfRange(_Imputer):
    """Fills in categories with the level `.MISSING`, and numbers with one outside their range."""

    default_id, kinds = "imputeoor", (*NUMBERS, "factor", "ordered")

    class Params(ColumnParams):
        min: bool = Field(True, description="Go below the minimum, and not above the maximum.")
        offset: NonNegativeFloat = 1.0
        multiplier: NonNegativeFloat = Field(1.0, description="The distance is `offset + multiplier * range`.")

    def _fit_column(self, name: str, column: Column) -> Any:
        if column.is_categorical:
            return free_name(MISSING_LEVEL, column.levels)
        values = column.present()
        if not len(values):
            return 0.0
        distance = self.param_vals.offset + self.param_vals.multiplier * np.ptp(values)
        return float(values.min() - distance if self.param_vals.min else values.max() + distance)


@builtin
class ImputeSample(_Imputer):
    """Fills in training rows with draws from the observed values.

    At prediction it uses the median or the mode, so that predictions repeat and the model keeps no rows.
    """

    default_id = "imputesample"
    kinds: ClassVar[tuple[Kind, ...]] = (*NUMBERS, *CATEGORIES)

    def _fit_column(self, name: str, column: Column) -> Any:
        return _mode(column) if column.is_categorical else _median(column)

    def _replacements(self, task: Task, is_training: bool) -> Mapping[str, Mapping[str, Column]]:
        if is_training:
            task = task.with_columns({name: self._drawn(column) for name, column in task.columns.items()})
        return super()._replacements(task, is_training)

    def _drawn(self, column: Column) -> Column:
        lacking = _lacking(column)
        if lacking.all() or not lacking.any():
            return column
        values = column.read().copy()
        values[lacking] = self._draw(values[~lacking], int(lacking.sum()))
        return Column(column.kind, values, column.levels)

    def _draw(self, observed: Array, count: int) -> Array:
        return np.asarray(generators().numpy.choice(observed, count))


@builtin
class ImputeHistogram(ImputeSample):
    """Fills in the training rows' numbers with draws from their histogram, and later ones with the median."""

    default_id, kinds = "imputehist", NUMBERS

    def _draw(self, observed: Array, count: int) -> Array:
        heights, edges = np.histogram(observed, "sturges")
        bins = generators().numpy.choice(len(heights), count, p=heights / heights.sum())
        return np.asarray(generators().numpy.uniform(edges[bins], edges[bins + 1]).clip(observed.min(), observed.max()))


def _is_missing_code(codes: Array) -> Array:
    return np.equal(codes, MISSING).view(np.int8)


def _is_missing_number(values: Array) -> Array:
    return (~np.isfinite(values)).view(np.int8)


@builtin
class MissingIndicator(PipeOpColumnwise):
    """Replaces features by `missing_<feature>`. Join it to an imputer's output with `featureunion`.

    An indicator that is never on in the training rows stays off.
    """

    default_id = "missind"
    keeps_values = False

    class Params(ColumnParams):
        which: Literal["missing_train", "all"] = Field(
            "missing_train", description="By default, only features that lack a value somewhere in the task's frame."
        )
        type: Literal["factor", "numeric", "integer", "logical"] = "factor"

    def _fit_column(self, name: str, column: Column) -> tuple[Kind, bool] | None:
        # The whole frame decides on the width, so that all folds of a task have the same.
        if self.param_vals.which == "all" or _lacking(replace(column, rows=None)).any():
            return self.param_vals.type, bool(_lacking(column).any())
        return None

    def _transform_column(self, name: str, column: Column, learned: Any) -> Mapping[str, Column]:
        if learned is None:
            return {}
        kind, was_seen = learned
        levels = {"factor": ("present", "missing"), "logical": (False, True)}.get(kind, ())
        flags = column.map(_is_missing_code if column.is_categorical else _is_missing_number)
        return {f"missing_{name}": flags.map(np.array([0, was_seen], np.int8).take, kind, levels)}
