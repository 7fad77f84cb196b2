"""Labels, dates and the small objects of numpy, pandas and torch."""

import datetime
import decimal
import zoneinfo
from collections.abc import KeysView, ValuesView
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchpipes.errors import LoadError, SaveError
from torchpipes.saving.forms import Fields, Form, attributes
from torchpipes.shapes import Shape

_DTYPES = {str(one).removeprefix("torch."): one for one in vars(torch).values() if isinstance(one, torch.dtype)}
_ANY_DTYPE = (np.dtype, pd.api.extensions.ExtensionDtype)


def _text(value: Any) -> Fields:
    return {"text": str(value)}


def _describe_zone(zone: datetime.tzinfo) -> Fields:
    if isinstance(name := getattr(zone, "key", None) or getattr(zone, "zone", None), str):  # zoneinfo's or pytz's
        return {"name": name}
    if (offset := zone.utcoffset(None)) is None:
        raise SaveError(f'The time zone {zone} has no name. Convert the dates, as with .dt.tz_convert("Asia/Tokyo").')
    return {"seconds": offset.total_seconds()}


def _restore_zone(name: str | None = None, seconds: float = 0) -> datetime.tzinfo:
    return datetime.timezone(datetime.timedelta(seconds=seconds)) if name is None else zoneinfo.ZoneInfo(name)


def checked_zone(zone: Any) -> datetime.tzinfo | None:
    """pandas would take text for a zone too, and open the file that "dateutil/<path>" names."""
    if not isinstance(zone, datetime.tzinfo | None):
        raise LoadError(f"it has a {type(zone).__name__} in the place of a time zone")
    return zone


def _describe_moment(moment: datetime.datetime) -> Fields:
    stamp = pd.Timestamp(moment)
    return {"text": stamp.isoformat(), "zone": stamp.tz}


def _restore_moment(text: str, zone: datetime.tzinfo | None) -> pd.Timestamp:
    return pd.Timestamp(text) if zone is None else pd.Timestamp(text).tz_convert(checked_zone(zone))


def _describe_dtype(dtype: Any) -> Fields:
    if isinstance(dtype, pd.CategoricalDtype):
        return {"name": "category", "categories": dtype.categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.ArrowDtype) and dtype.name == "string[pyarrow]":  # which pandas reads as its own
        return {"name": "utf8[pyarrow]"}
    return {"name": str(dtype)}


def _restore_dtype(name: str, **categories: Any) -> Any:
    if not isinstance(name, str) or "dateutil/" in name:
        raise LoadError("it has a dtype whose name is no text, or takes a time zone from a path")
    return _checked_dtype(pd.CategoricalDtype(**categories) if name == "category" else pd.api.types.pandas_dtype(name))


def _checked_dtype(dtype: Any) -> Any:
    """pandas would take text for a dtype too. numpy's dtypes for text and records can ask for any size."""
    if not isinstance(dtype, _ANY_DTYPE) or (isinstance(dtype, np.dtype) and dtype.kind in "SUV"):
        raise LoadError(f"it has values of the dtype {str(dtype)[:40]}, which is not stored")
    return dtype


def _describe_index(index: "pd.Index[Any]") -> Fields:
    return {"values": index.tolist(), "dtype": index.dtype, "name": index.name}


def _restore_index(values: list[Any], dtype: Any, name: Any) -> Any:
    return pd.Index(list(values), dtype=_checked_dtype(dtype), name=name, tupleize_cols=False)


def _describe_series(series: "pd.Series[Any]") -> Fields:
    return {"values": series.tolist(), "dtype": series.dtype, "name": series.name, "index": series.index}


def _restore_series(values: list[Any], dtype: Any, name: Any = None, index: Any = None) -> Any:
    return pd.Series(list(values), index, _checked_dtype(dtype), name)


def _describe_frame(frame: pd.DataFrame) -> Fields:
    if not frame.columns.is_unique:
        raise SaveError("A frame with repeated column names cannot be saved. Rename them.")
    columns = {name: series.tolist() for name, series in frame.items()}
    return {"columns": columns, "dtypes": frame.dtypes.tolist(), "index": frame.index}


def _restore_frame(columns: dict[Any, list[Any]], dtypes: list[Any], index: "pd.Index[Any]") -> pd.DataFrame:
    pairs = zip(columns.items(), dtypes, strict=True)
    return pd.DataFrame({name: _restore_series(values, dtype) for (name, values), dtype in pairs}).set_axis(index)


def _describe_labels(array: Any) -> Fields:
    if array.dtype.kind not in "OU" or array.ndim != 1:
        raise SaveError(f"An array of {array.dtype} with {array.ndim} axes cannot be saved. Keep a list, or numbers.")
    return {"values": array.tolist()}


def _restore_shape(sizes: list[Any], dtype: torch.dtype | None) -> Shape:
    return Shape(sizes, dtype)


FORMS = [
    Form("shape", Shape, lambda shape: {"sizes": list(shape.written), "dtype": shape.dtype}, _restore_shape),
    Form("torch_dtype", torch.dtype, lambda one: {"name": str(one).removeprefix("torch.")}, lambda name: _DTYPES[name]),
    Form("device", torch.device, _text, lambda text: torch.device(text)),
    Form("path", PurePath, _text, lambda text: Path(text)),
    Form("frozenset", frozenset, lambda items: {"items": sorted(items, key=repr)}, lambda items: frozenset(items)),
    Form("view", (range, KeysView, ValuesView), lambda view: {"items": list(view)}, lambda items: items),
    Form("slice", slice, attributes("start", "stop", "step"), lambda start, stop, step: slice(start, stop, step)),
    Form("ellipsis", type(...), attributes(), lambda: ...),
    Form("bytes", bytes, lambda data: {"hex": data.hex()}, lambda hex: bytes.fromhex(hex)),
    Form("decimal", decimal.Decimal, _text, lambda text: decimal.Decimal(text)),
    Form("na", type(pd.NA), attributes(), lambda: pd.NA),
    Form("zone", datetime.tzinfo, _describe_zone, _restore_zone),
    Form("timestamp", datetime.datetime, _describe_moment, _restore_moment),
    Form("date", datetime.date, _text, lambda text: datetime.date.fromisoformat(text)),
    Form("time", datetime.time, _text, lambda text: datetime.time.fromisoformat(text)),
    Form("duration", datetime.timedelta, _text, lambda text: pd.Timedelta(text)),
    Form(
        "period",
        pd.Period,
        attributes("ordinal", "freqstr"),
        lambda ordinal, freqstr: pd.Period(ordinal=ordinal, freq=freqstr),
    ),
    Form("interval", pd.Interval, attributes("left", "right", "closed"), pd.Interval),
    Form("dtype", _ANY_DTYPE, _describe_dtype, _restore_dtype),
    # A numpy number promotes an array's dtype where a Python number does not.
    Form(
        "number",
        (np.integer, np.floating),
        lambda one: {"value": one.item(), "dtype": one.dtype},
        lambda value, dtype: _checked_dtype(dtype).type(value),
    ),
    Form("labels", np.ndarray, _describe_labels, lambda values: np.fromiter(values, object)),
    Form("index", pd.Index, _describe_index, _restore_index),
    Form("series", pd.Series, _describe_series, _restore_series),
    Form("frame", pd.DataFrame, _describe_frame, _restore_frame),
]
