"""Any table as a pandas frame with distinct text names, and finding columns in it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.lazy.array import LazyItem, LazyTensor
from torchpipes.errors import DataError, listing, suggestion

UNNAMED = "Unnamed: "  # how pandas.read_csv begins the name of a column without a header


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas, polars or Arrow table, an array, a dict of columns or a list of rows, as a frame."""
    if isinstance(data, pd.DataFrame):
        frame = data.copy(deep=False)  # copy-on-write keeps the user's later edits out
    elif isinstance(data, pd.Series):
        raise DataError("Expected a table, got a Series. For one row of a frame, write frame.iloc[[i]].")
    elif isinstance(data, LazyTensor):
        raise DataError('Expected a table, got one lazy column. Give it a name: {"x": column}.')
    elif isinstance(data, np.ndarray | Mapping | list):
        frame = _from_plain(data)
    else:
        frame = _from_other_library(data)
    names = frame.columns.tolist()
    if not all(type(name) is str for name in names):
        frame.columns = pd.Index(names := [str(name) for name in names])
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise DataError(f"The column names {listing(repeated)} occur more than once. Rename or drop them.")
    return frame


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


def _from_other_library(data: Any) -> pd.DataFrame:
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

    # One column at a time through numpy, since polars needs pyarrow to convert a whole frame.
    def convert(series: Any) -> Any:
        dtype = series.dtype
        if dtype == nw.Enum:
            return pd.Categorical(series.to_numpy(), dtype.categories)
        if dtype == nw.Categorical:
            return pd.Categorical(series.cast(nw.String).to_numpy())
        if dtype == nw.Boolean and series.null_count():
            return pd.array(series.to_numpy(), dtype="boolean")
        if dtype == nw.Datetime and dtype.time_zone:
            utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
            return pd.DatetimeIndex(utc, tz="UTC").tz_convert(dtype.time_zone)
        return pd.Series(series.to_list(), dtype=object) if dtype.is_nested() else series.to_numpy()

    return pd.DataFrame({series.name: convert(series) for series in table.iter_columns()}, copy=False)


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
