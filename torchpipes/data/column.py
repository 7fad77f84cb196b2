"""One feature of a task: an array, a choice of rows, and steps that are applied when it is read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torchpipes.data.lazy.loader import Loader

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["numeric", "integer", "logical", "factor", "ordered", "date", "lazy_tensor"]

NUMBERS: tuple[Kind, ...] = ("numeric", "integer")
CATEGORIES: tuple[Kind, ...] = ("logical", "factor", "ordered")
TABULAR: tuple[Kind, ...] = (*NUMBERS, *CATEGORIES, "date")
MISSING = -1  # the code of a missing level or tensor
ALL = slice(None)


@dataclass(frozen=True, eq=False, slots=True)
class Column:
    """A view that copies nothing until it is read, and then only the part that is asked for.

    Numbers are NaN where missing, dates are seconds since 1970 on the clock of `timezone`, and
    categories are positions in `levels`, or -1 where missing. The levels of a `category` column
    are `declared`: their spaces count, and a blank one is a level. Durations are seconds. A schema
    has `label_types` in place of levels. Lazy tensors are the numbers of their items in `loader`.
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

    def is_missing(self) -> Array:
        """Whether each row lacks a value."""
        has_codes = self.is_categorical or self.kind == "lazy_tensor"
        missing: Array = self.read() == MISSING if has_codes else np.isnan(self.read())
        return missing

    def present(self) -> Array:
        """The finite numbers, in double precision."""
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
        return replace(self, data=np.empty(0), levels=(), rows=None, steps=(), label_types=types, loader=None)

    def own_data(self) -> Array:
        """The data of the chosen rows. One gap from the others follows, since gaps decide `missind`'s width."""
        if self.rows is None:
            return self.data
        gaps = ~np.isfinite(self.data) if self.data.dtype.kind == "f" else self.data == MISSING
        return np.concatenate([self.data[self.rows], self.data[gaps][:1]])

    def to_series(self) -> pd.Series[Any]:
        """The values as users know them."""
        values = self.read()
        if self.loader is not None:
            from torchpipes.data.lazy.array import LazyTensor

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
        """Each level that occurs keeps its code. All else gets the next code, which is the neutral one."""
        neutral = len(column.levels)
        return cls({column.levels[code]: code for code in np.flatnonzero(column.counts()).tolist()}, neutral, neutral)

    def translation(self, levels: Sequence[Hashable]) -> Array:
        """Our code for each of `levels`, and last, where the index -1 finds it, that for a missing one."""
        codes = [self.codes.get(level, -2) for level in levels]
        if -2 in codes:
            codes = [
                self._by_spelling.get(spelling(level), self.unknown) if code == -2 else code
                for level, code in zip(levels, codes, strict=True)
            ]
        return np.array([*codes, self.missing], dtype=np.int32)

    @cached_property
    def _by_spelling(self) -> dict[Hashable, int]:
        found: dict[Hashable, int] = {}
        for level, code in self.codes.items():
            found[spelling(level)] = self.unknown if spelling(level) in found else code
        return found


def types_of(label: Hashable) -> tuple[str, ...]:
    """The types of value that can match a label."""
    if isinstance(label, str):
        return ("text",) if isinstance(spelling(label), str) else ("text", "numbers")
    return ("numbers",) if pd.api.types.is_number(label) or pd.api.types.is_bool(label) else ("objects",)


def spelling(label: Hashable) -> Hashable:
    """What labels share that differ only in case, in spacing, or in being read as text or a number."""
    if not isinstance(label, str):
        return label
    text = " ".join(label.split()).casefold()
    if text in ("true", "false"):
        return text == "true"
    if text.removeprefix("-").replace(".", "", 1).isdecimal():
        with contextlib.suppress(ValueError):  # more digits than Python converts
            return float(text) if "." in text else int(text)
    return text
