"""One feature of a task: an array, a choice of rows, and steps that are applied when it is read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.labels import canonical, spelling, types_of
from torchpipes.data.lazy.array import LazyTensor
from torchpipes.data.lazy.loader import Loader

type Kind = Literal["numeric", "integer", "logical", "factor", "ordered", "date", "lazy_tensor"]

NUMBERS: tuple[Kind, ...] = ("numeric", "integer")
CATEGORIES: tuple[Kind, ...] = ("logical", "factor", "ordered")
TABULAR: tuple[Kind, ...] = (*NUMBERS, *CATEGORIES, "date")
ALL = slice(None)

_MAX_KNOWN_LABELS = 2**14
_RARE_BELOW, _MAX_SHARE_OF_UNIQUE = 4, 0.2


@dataclass(frozen=True, eq=False, slots=True)
class Column:
    """One feature of a task: a view that copies nothing until it is read, and then only the part that is asked for.

    Numbers are NaN where missing, dates are seconds since 1970 in the local time of `timezone`, and categories are
    positions in `levels`, or -1 where missing. Durations are seconds. Lazy tensors are the indices of their items
    in `loader`.

    A trained model keeps each column's `schema()`, which has no rows or levels. The last three attributes stand in
    for them.

    Attributes:
        kind: "numeric", "integer", "logical", "factor", "ordered", "date" or "lazy_tensor".
        data: The stored values, before `rows` and `steps` are applied.
        levels: The labels of a categorical column.
        timezone: The time zone of a date column, if it has one.
        rows: The positions in `data` that the view selects, or None for all.
        steps: Functions that are applied in order when the column is read. `map` adds one.
        declared: The levels come from a `category` dtype, so their spaces count, and a blank one is a level.
        is_duration: The numbers were read from time differences.
        loader: What reads the tensors of a lazy column.
        label_types: The types of the training labels: "text", "numbers" or "objects".
        known_labels: The training labels. None if new ones are to be expected, as with names and ids.
        was_empty: All training values were missing.

    Example:
        >>> import numpy as np
        >>> column = tp.Column("numeric", np.array([1.0, 4.0, np.nan]))
        >>> column.map(np.sqrt).read()
        array([ 1.,  2., nan])
    """

    kind: Kind
    data: Array
    levels: Sequence[Hashable] = ()
    timezone: Any = None
    rows: Array | None = None
    steps: tuple[Callable[[Array], Array], ...] = ()
    declared: bool = False
    is_duration: bool = False
    label_types: frozenset[str] = frozenset()
    loader: Loader | None = None
    known_labels: Codebook | None = None
    was_empty: bool = False

    def __len__(self) -> int:
        return len(self.data if self.rows is None else self.rows)

    @property
    def is_categorical(self) -> bool:
        return self.kind in CATEGORIES

    def read(self, part: slice = ALL) -> Array:
        """The values of all rows, or of a slice. They are read-only if they share the task's memory."""
        values = self.data[part if self.rows is None else self.rows[part]]
        for step in self.steps:
            values = step(values)
        return values

    def is_missing(self, part: slice = ALL) -> Array:
        """Whether each row lacks a value."""
        has_codes = self.is_categorical or self.kind == "lazy_tensor"
        missing: Array = self.read(part) == MISSING if has_codes else np.isnan(self.read(part))
        return missing

    def present(self) -> Array:
        """The finite numbers, without the missing and infinite ones, in double precision."""
        values = self.read().astype(np.float64, copy=False)
        finite = np.isfinite(values)
        return values if finite.all() else values[finite]

    def counts(self) -> Array:
        """How many rows have each level."""
        return np.bincount(self.read().astype(np.intp) + 1, minlength=len(self.levels) + 1)[1:]

    def map(self, step: Callable[[Array], Array], kind: Kind = "numeric", levels: Sequence[Hashable] = ()) -> Column:
        """The column after `step`, which must treat each value alone and leave its argument unchanged."""
        return Column(kind, self.data, levels, None, self.rows, (*self.steps, step))

    def recode(self, codebook: Codebook, levels: Sequence[Hashable]) -> Column:
        """The column with the codes of `codebook`, which stand for `levels`."""
        return self.map(codebook.translation(self.levels).take, self.kind, levels)

    def schema(self) -> Column:
        """The column without rows and levels."""
        types = self.label_types.union(*map(types_of, self.levels))
        schema = replace(self, data=np.empty(0), levels=(), rows=None, steps=(), label_types=types, loader=None)
        if not len(self) or self.kind not in TABULAR:
            return schema
        if self.is_missing(slice(1)).all() and self.is_missing().all():  # the first row rules out most columns
            return replace(schema, was_empty=True)
        return replace(schema, known_labels=self._recurring_labels()) if self.kind in ("factor", "ordered") else schema

    def _recurring_labels(self) -> Codebook | None:
        counts = self.counts()
        # The share of rows whose label occurs once estimates how often a later row has a new one.
        expects_new = np.count_nonzero(counts == 1) > _MAX_SHARE_OF_UNIQUE * counts.sum()
        are_mostly_rare = 2 * counts[counts < _RARE_BELOW].sum() > counts.sum()
        if expects_new or are_mostly_rare or np.count_nonzero(counts) > _MAX_KNOWN_LABELS:
            return None
        return Codebook({self.levels[code]: at for at, code in enumerate(np.flatnonzero(counts).tolist())})

    def own_data(self) -> Array:
        """The stored values of the selected rows, for pickling a view.

        If any row of the whole column is missing, one missing value is appended, since `missind` adds an indicator
        for each column that has one.
        """
        if self.rows is None:
            return self.data
        gaps = ~np.isfinite(self.data) if self.data.dtype.kind == "f" else self.data == MISSING
        return np.concatenate([self.data[self.rows], self.data[gaps][:1]])

    def to_series(self) -> pd.Series[Any]:
        """The values as a pandas Series, with labels, dates and lazy tensors in place of their codes."""
        values = self.read()
        if self.loader is not None:
            return pd.Series(LazyTensor(self.loader, values.copy()))
        if self.kind == "logical":
            return pd.Series(pd.arrays.BooleanArray(values == 1, values == MISSING))
        if self.is_categorical:
            ordered = self.kind == "ordered"
            return pd.Series(pd.Categorical.from_codes(values, pd.Index(list(self.levels)), ordered))
        if self.kind == "date":
            dates = pd.Series(np.round(values * 1e6).astype("datetime64[us]"))
            return pd.Series(dates.dt.tz_localize(self.timezone, ambiguous=np.ones(len(dates), bool)))
        return pd.Series(values)


@dataclass(frozen=True)
class Codebook:
    """The codes that an op gave to levels in training. Levels are matched by value."""

    codes: Mapping[Hashable, int]
    unknown: int = MISSING
    missing: int = MISSING

    @classmethod
    def of_seen(cls, column: Column) -> Codebook:
        """Each level that occurs keeps its code. Absent, new and missing levels share the code after the last level."""
        neutral = len(column.levels)
        return cls({column.levels[code]: code for code in np.flatnonzero(column.counts()).tolist()}, neutral, neutral)

    def translation(self, levels: Sequence[Hashable]) -> Array:
        """A lookup table with our code for each of `levels`. Its last entry, at index -1, is for missing values."""
        codes = [self.codes.get(level, -2) for level in levels]
        if -2 in codes:
            codes = [
                self.codes.get(self.match(level), self.unknown) if code == -2 else code
                for level, code in zip(levels, codes, strict=True)
            ]
        return np.array([*codes, self.missing], dtype=np.int32)

    def match(self, label: Hashable) -> Hashable:
        """The known level that `label` is another spelling of, if there is exactly one, or else `label` itself."""
        if label not in self.codes:
            for key, levels in self._levels_by_key.items():
                if len(found := levels.get(key(label), [])) == 1:
                    return found[0]
        return label

    @cached_property
    def _levels_by_key(self) -> dict[Callable[[Hashable], Hashable], dict[Hashable, list[Hashable]]]:
        """The strict key comes first: it tells apart levels that differ in case."""
        found: dict[Callable[[Hashable], Hashable], dict[Hashable, list[Hashable]]] = {canonical: {}, spelling: {}}
        for key, levels in found.items():
            for level in self.codes:
                levels.setdefault(key(level), []).append(level)
        return found
