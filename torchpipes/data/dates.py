"""Dates as seconds in local time: that of their own time zone in training, and of the training zone afterwards."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.data.column import Column
from torchpipes.errors import DataError


def read_dates(name: str, series: pd.Series[Any]) -> Column:
    """The dates in the local time of their own time zone."""
    try:
        dates = pd.DatetimeIndex(series)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"The dates in {name!r} do not form one column: {error}. Give each a time zone, and choose the one whose "
            'clock counts, as with pandas.to_datetime(column, utc=True).dt.tz_convert("Europe/Paris").'
        ) from error
    return Column("date", _seconds(dates), timezone=dates.tz)


def read_dates_in_zone(name: str, series: pd.Series[Any], timezone: Any) -> Column:
    """Dates or ISO 8601 text in the local time of `timezone`. Those without a zone are taken to be in it already."""
    if series.dtype.kind == "M":
        return Column("date", _local_seconds(name, pd.DatetimeIndex(series), timezone), timezone=timezone)
    is_there = series.notna().to_numpy()
    moments = np.full(len(series), None)
    moments[is_there] = [_moment(name, cell) for cell in series.to_numpy(object)[is_there]]
    has_zone = np.array([getattr(moment, "tzinfo", None) is not None for moment in moments], bool)
    seconds = np.empty(len(series))
    for rows, utc in ((has_zone, True), (~has_zone, False)):
        if rows.any():
            seconds[rows] = _local_seconds(name, pd.to_datetime(moments[rows], utc=utc), timezone)
    return Column("date", seconds, timezone=timezone)


def _moment(name: str, cell: Any) -> Any:
    if isinstance(cell, datetime.date | np.datetime64):
        return cell
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return None if cell.strip() in ("", "NaT") else datetime.datetime.fromisoformat(cell.strip())
    raise DataError(
        f"The column {name!r} held dates in training, but has {cell!r}, which is neither a date nor ISO 8601 text. "
        "Convert it with pandas.to_datetime and the right format or unit."
    )


def _local_seconds(name: str, dates: pd.DatetimeIndex, timezone: Any) -> Array:
    if dates.tz is None:
        return _seconds(dates)
    if timezone is None and dates.notna().any():
        raise DataError(
            f"The dates in {name!r} have a time zone, but those in training had none, so their clock is unknown. "
            "With the zone of the training dates, convert them by "
            "pandas.to_datetime(column, utc=True).dt.tz_convert(zone).dt.tz_localize(None)."
        )
    return _seconds(dates.tz_convert(timezone))


def _seconds(dates: pd.DatetimeIndex) -> Array:
    seconds: Array = (dates.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return seconds
