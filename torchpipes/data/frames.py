"""Any table as a pandas frame with distinct text names, and finding columns in it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.lazy.array import LazyItem, LazyTensor
from torchpipes.data.names import as_name
from torchpipes.errors import DataError, listing, suggestion

UNNAMED = "Unnamed: "  # how pandas.read_csv begins the name of a column without a header


class Table:
    """A pandas, polars or Arrow table, an array, a dict of columns or a list of rows, with its `names` as text."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, pd.Series):
            raise DataError("Expected a table, got a Series. For one row of a frame, write frame.iloc[[i]].")
        if isinstance(data, LazyTensor):
            raise DataError('Expected a table, got one lazy column. Give it a name: {"x": column}.')
        if isinstance(data, np.ndarray | list):
            data = _from_plain(data)
        if isinstance(data, pd.DataFrame):
            self._labels = data.columns.tolist()
        elif isinstance(data, Mapping):
            self._labels = list(data)
        else:
            data = _of_other_library(data)
            self._labels = data.columns
        self._data = data
        self.names: list[str] = [name if type(name) is str else as_name(name) for name in self._labels]

    def frame(self, used: Collection[str | None] | None = None) -> pd.DataFrame:
        """A frame with those of the `used` columns that are there, by default all. No other can cause an error."""
        data, names = self._data, self.names
        positions = [at for at, name in enumerate(names) if used is None or name in used]
        if isinstance(data, pd.DataFrame):
            if len(set(names)) == len(names):
                return self._named(data.copy(deep=False), names)  # copy-on-write keeps the user's later edits out
            frame = data.iloc[:, positions]
        elif isinstance(data, Mapping):
            positions = positions or list(range(len(names)))  # only columns tell the number of rows
            frame = _from_plain({self._labels[at]: data[self._labels[at]] for at in positions})
        else:
            # One column at a time through numpy, since polars needs pyarrow to convert a whole frame.
            columns = {names[at]: _converted(data.get_column(self._labels[at])) for at in positions}
            frame = pd.DataFrame(columns, pd.RangeIndex(len(data)), copy=False)
        return self._named(frame, [names[at] for at in positions])

    def _named(self, frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
        if len(set(names)) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise DataError(f"The column names {listing(repeated)} occur more than once. Rename or drop them.")
        if self.names != self._labels:
            frame.columns = pd.Index(names)
        return frame


def as_frame(data: Any) -> pd.DataFrame:
    """All columns of any table."""
    return Table(data).frame()


def is_arrow_dictionary(values: Any) -> bool:
    """Whether an Arrow array, or a Series that has one, holds categories."""
    if isinstance(values, pd.Series):
        return isinstance(values.dtype, pd.ArrowDtype) and hasattr(values.dtype.pyarrow_dtype, "index_type")
    return hasattr(getattr(values, "type", None), "index_type")


def with_declared_levels(series: "pd.Series[Any]") -> "pd.Series[Any]":
    """The series, as a `category` if it holds an Arrow dictionary."""
    if not is_arrow_dictionary(series):
        return series
    return pd.Series(from_arrow_dictionary(series.array), series.index, name=series.name)


def from_arrow_dictionary(values: Any) -> "pd.Categorical[Any]":
    """Categories with the dictionary's order and type. Unlike pandas' categories, it may have nulls and repeats."""
    import pyarrow

    array = values if isinstance(values, pyarrow.ChunkedArray) else pyarrow.array(values)
    if isinstance(array, pyarrow.ChunkedArray):
        array = array.combine_chunks()
    codes, levels = pd.Index(array.dictionary.drop_null().to_pandas()).factorize()
    code_of = np.full(len(array.dictionary) + 1, -1)
    code_of[np.flatnonzero(array.dictionary.is_valid())] = codes
    return pd.Categorical.from_codes(code_of[array.indices.cast("int64").fill_null(-1)], levels, array.type.ordered)


def _from_plain(data: Any) -> pd.DataFrame:
    if isinstance(data, np.ndarray) and data.ndim != 2 and data.dtype.names is None:
        hint = ' For one tensor a row, pass {"x": as_lazy_tensor(array)}.' if data.ndim > 2 else ""
        raise DataError(f"An array must have two axes, rows and columns, got the shape {data.shape}.{hint}")
    if isinstance(data, Mapping):
        data = {name: one.as_column() if isinstance(one, LazyItem) else one for name, one in data.items()}
    is_one_row = isinstance(data, Mapping) and all(map(pd.api.types.is_scalar, data.values()))
    try:
        return pd.DataFrame([data] if is_one_row else data)
    except ValueError as error:
        raise DataError(f"The data do not form a table: {error}") from error


def _of_other_library(data: Any) -> Any:
    import narwhals as nw

    try:
        table = nw.from_native(data, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"Column names occur more than once. Rename or drop them. {error}") from error
    if not isinstance(table, nw.DataFrame):
        raise DataError(
            f"Expected a pandas, polars or Arrow table or a numpy array, got {type(data).__name__}. "
            "Read a file with pandas or polars first, and collect() a lazy frame."
        )
    return table


def _converted(series: Any) -> Any:
    import narwhals as nw

    dtype = series.dtype
    if is_arrow_dictionary(series.to_native()):
        return from_arrow_dictionary(series.to_native())
    if dtype == nw.Enum:
        return pd.Categorical(series.to_numpy(), dtype.categories)
    if dtype == nw.Categorical:
        return pd.Categorical(series.cast(nw.String).to_numpy())
    if dtype == nw.Boolean and series.null_count():
        return pd.array(series.to_numpy(), dtype="boolean")
    if dtype == nw.Datetime and dtype.time_zone:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.DatetimeIndex(utc, tz="UTC").tz_convert(dtype.time_zone)
    numpy_lacks_it = dtype.is_nested() or dtype in (nw.Int128, nw.UInt128)
    return pd.Series(series.to_list(), dtype=object) if numpy_lacks_it else series.to_numpy()


def require_columns(wanted: Iterable[str], available: Collection[str], role: str) -> None:
    """Raise unless all `wanted` columns are there, with the likely cause."""
    absent = [name for name in wanted if name not in available]
    if not absent:
        return
    if any(name.startswith("sep=") for name in available):
        hint = "The file's first line only names the separator: pass skiprows=1 and that sep=."
    elif len(available) <= 2 and (found := re.search(r"[;\t|,]", "".join(available))):
        hint = f"The file was probably read with the wrong separator: pass sep={found[0]!r}."
    elif sum(name.startswith(UNNAMED) for name in available) * 2 >= len(available) > 1:
        hint = "A title row was probably read as the header: pass skiprows= or header=."
    else:
        hint = suggestion(absent[0], available)
        if hint.startswith("Available"):
            hint = "If those are not the names, check the separator, and for a title row above the header."
    raise DataError(
        f"The {role} {listing(absent)} is not in the data, whose columns are {listing(available, 20)}. {hint}"
    )
