"""Turning a pandas series into a column: by its own type in training, by the trained type afterwards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.column import NUMBERS, Codebook, Column
from torchpipes.data.dates import read_dates, read_dates_in_zone
from torchpipes.data.frames import with_declared_levels
from torchpipes.data.labels import types_of, unified
from torchpipes.data.lazy.array import LazyItem, LazyTensor
from torchpipes.data.text import numbers_as_text, refuse_disguised_values, refuse_variant_spellings
from torchpipes.errors import DataError

_BOOLEANS = Codebook({False: 0, True: 1}, unknown=-2)
_FEW_ROWS = 256
_MAX_SPELL_CHECKED = 100  # among more levels, such as names, near-equal ones are expected
_NUMBER_TYPES = frozenset({"floating", "integer", "mixed-integer-float", "decimal"})
_DATE_TYPES = frozenset({"datetime", "datetime64", "date"})


def read_column(name: str, series: pd.Series[Any]) -> Column:
    """A column of the kind that the series' values call for."""
    if (lazy := _lazy(series)) is not None:
        return Column("lazy_tensor", lazy.ids, loader=lazy.loader)
    if isinstance(values := with_declared_levels(series).array, pd.Categorical):
        declared = Column("ordered" if values.ordered else "factor", values.codes, values.categories.tolist())
        return replace(_with_labels(declared, unified(declared.levels)), declared=True)
    content = _content(series)
    if content == "empty":  # not a float column, so its later values may well be text
        return _labels(name, series)
    if content in _NUMBER_TYPES:
        return Column("integer" if content == "integer" else "numeric", _numbers(series))
    if content == "boolean":
        return _logical(name, series)
    if content in _DATE_TYPES:
        return read_dates(name, series)
    if content.startswith("timedelta"):
        return Column("numeric", _seconds(series), is_duration=True)
    if content not in ("string", "mixed", "mixed-integer", "categorical"):
        raise _unsupported(name, content)
    column = _labels(name, series)
    labels: list[Any] = list(column.levels)
    refuse_disguised_values(name, labels)
    if labels and all(label.casefold() in ("true", "false") for label in labels):
        return _logical(name, series)
    if len(labels) <= _MAX_SPELL_CHECKED:
        refuse_variant_spellings(name, labels)
    return column


def read_columns_like(frame: pd.DataFrame, trained: Mapping[str, Column]) -> dict[str, Column]:
    """The features of new data, each of the kind that it had in training."""
    columns: dict[str, Column] = {}
    if len(frame) <= _FEW_ROWS:  # making a series of each column would take most of the time
        plain = {
            position: name
            for position, (name, dtype) in enumerate(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
            if (like := trained.get(name)) is not None and like.kind in NUMBERS and not like.was_empty
            if isinstance(dtype, np.dtype) and dtype.kind in "iuf"
        }
        numbers = (frame if len(plain) == frame.shape[1] else frame.take(list(plain), axis=1)).to_numpy(np.float64)
        columns = {name: Column(trained[name].kind, one) for name, one in zip(plain.values(), numbers.T, strict=True)}
    return {
        name: columns[name] if name in columns else read_column_like(name, frame[name], like)
        for name, like in trained.items()
    }


def read_column_like(name: str, series: pd.Series[Any], trained: Column) -> Column:
    """A column of the kind that it had in training. Levels are matched later, by the ops that use them."""
    if trained.was_empty:
        return all_missing(trained, len(series))
    if (_lazy(series) is not None) != (trained.kind == "lazy_tensor"):
        raise DataError(
            f"The column {name!r} has the type {series.dtype}, but in training it was {trained.kind}. "
            "A column of tensors comes from as_lazy_tensor."
        )
    if trained.kind == "lazy_tensor":
        return read_column(name, series)
    if trained.is_duration and _content(series).startswith("timedelta"):
        return Column(trained.kind, _seconds(series))
    if trained.kind in NUMBERS:
        return Column(trained.kind, read_numbers(name, series))
    if trained.kind == "logical":
        return _logical(name, series)
    if trained.kind == "date":
        return read_dates_in_zone(name, series, trained.timezone)
    column = Column(trained.kind, *_factorize(name, series), declared=trained.declared)
    return matchable(name, column if trained.declared else _relabelled(column), trained)


def all_missing(trained: Column, n_rows: int) -> Column:
    """An all-missing stand-in for a column that was empty in training, since the model cannot use its values."""
    if trained.is_categorical:
        return Column(trained.kind, np.full(n_rows, MISSING), (False, True) if trained.kind == "logical" else ())
    return Column(trained.kind, np.full(n_rows, np.nan), timezone=trained.timezone)


def matchable(name: str, column: Column, trained: Column) -> Column:
    """The column with known labels spelt as in training. Raises if no label can match, as numbers cannot words."""
    known = trained.known_labels
    if known is not None and all(level in known.codes for level in column.levels):
        return column
    types = trained.label_types
    if types and column.levels and all(types.isdisjoint(types_of(level)) for level in column.levels):
        raise DataError(
            f"The column {name!r} has values such as {column.levels[0]!r}, which cannot match its labels in "
            f"training: those were {' and '.join(sorted(types))}. Map the values to those labels."
        )
    # Our ops match any spelling by themselves, but scikit-learn's encoders do not.
    return column if known is None else _with_labels(column, list(map(known.match, column.levels)))


def read_numbers(name: str, series: pd.Series[Any]) -> Array:
    """The values of a series that has to hold numbers."""
    if series.dtype.kind in "iufb":
        return _numbers(series)
    cells = series.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce")
    failed = cells[numbers.isna() & cells.notna()]
    if culprits := [cell for cell in failed.head(1000) if str(cell).strip()]:
        raise DataError(numbers_as_text(name, culprits))
    return _numbers(numbers)


def _content(series: pd.Series[Any]) -> str:
    by_dtype = {"i": "integer", "u": "integer", "f": "floating", "b": "boolean", "M": "datetime", "m": "timedelta"}
    if series.dtype.kind in by_dtype:
        return by_dtype[series.dtype.kind]
    if isinstance(series.dtype, pd.StringDtype):
        return "string" if series.notna().any() else "empty"
    cells = series.dropna().to_numpy(dtype=object)
    content = pd.api.types.infer_dtype(cells)
    if content.startswith("mixed") and all(type(one) is not bool and isinstance(one, Real | Decimal) for one in cells):
        return "floating"
    return content


def _numbers(series: pd.Series[Any]) -> Array:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
        return np.asarray(series.values)
    fits_float32 = series.dtype.kind in "iuf" and getattr(series.dtype, "itemsize", 8) <= 2
    return series.to_numpy(dtype=np.float32 if fits_float32 else np.float64, na_value=np.nan)


def _seconds(series: pd.Series[Any]) -> Array:
    return _numbers(pd.to_timedelta(series).dt.total_seconds())


def _logical(name: str, series: pd.Series[Any]) -> Column:
    if series.dtype == np.bool_:
        return Column("logical", np.asarray(series.values).view(np.int8), (False, True))
    column = _relabelled(Column("factor", *_factorize(name, series)))
    codes = _BOOLEANS.translation(column.levels)
    if (codes == _BOOLEANS.unknown).any():
        culprit = column.levels[int(codes.argmin())]
        raise DataError(f"The column {name!r} should hold True and False, but has {culprit!r}.")
    return Column("logical", codes.astype(np.int8)[column.data], (False, True))


def _labels(name: str, series: pd.Series[Any]) -> Column:
    column = _relabelled(Column("factor", *_factorize(name, series)), str, sort=True)
    return _with_labels(column, unified(column.levels))


def _factorize(name: str, series: pd.Series[Any]) -> tuple[Array, list[Any]]:
    try:
        codes, found = pd.factorize(series.array)
    except (TypeError, NotImplementedError) as error:
        raise _unsupported(name, "nested") from error
    if series.dtype == np.float16:  # too coarse to be matched by rounding, so by its shortest decimal
        return codes, [float(str(np.float16(value))) for value in found]
    return codes, found.tolist()


def _relabelled(column: Column, convert: Callable[[Any], Any] = lambda label: label, sort: bool = False) -> Column:
    """The column with labels stripped of spaces, blank labels missing, and codes in the smallest integer type."""
    labels = [label.strip() if isinstance(label, str) else convert(label) for label in column.levels]
    distinct = dict.fromkeys(labels)
    distinct.pop("", None)
    return _recoded(column, labels, sorted(distinct) if sort else list(distinct))


def _with_labels(column: Column, labels: Sequence[Hashable]) -> Column:
    """The column with a label for each of its levels. Those that get the same one merge."""
    if labels is column.levels:
        return column
    levels = list(dict.fromkeys(labels))
    return replace(column, levels=labels) if len(levels) == len(labels) else _recoded(column, labels, levels)


def _recoded(column: Column, labels: Sequence[Hashable], levels: list[Any]) -> Column:
    """The column with codes into `levels`, given a label for each old level. Other labels become missing."""
    code_of = {level: code for code, level in enumerate(levels)}
    codes = [*(code_of.get(label, MISSING) for label in labels), MISSING]
    return Column(column.kind, np.array(codes, np.min_scalar_type(-len(levels) - 1))[column.read()], levels)


def _lazy(series: pd.Series[Any]) -> LazyTensor | None:
    """A lazy column, also after pandas has turned its cells into objects, as a frame made from rows has them."""
    if isinstance(series.array, LazyTensor):
        return series.array
    has_cells = series.dtype == object and len(series) and all(isinstance(cell, LazyItem) for cell in series.array)
    return LazyTensor._from_sequence(series) if has_cells else None


def _unsupported(name: str, content: str) -> DataError:
    return DataError(
        f"The column {name!r} has {content} values. A feature holds numbers, booleans, labels or dates: "
        "convert the column, with as_lazy_tensor if it holds tensors or sequences, or leave it out."
    )
