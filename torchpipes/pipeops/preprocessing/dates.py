"""Numbers from dates."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field

from torchpipes.data.arrays import Array
from torchpipes.data.column import Column
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin

Part = Literal["time", "year", "month", "day_of_year", "day_of_month", "day_of_week", "hour", "minute", "second"]
Feature = tuple[str, str | None, tuple[float, float] | None]  # a part, "sin" or "cos" or None, and its limits

_DAY = 86400
_PERIODS = {
    "month": 12,
    "day_of_year": 366,
    "day_of_month": 31,
    "day_of_week": 7,
    "hour": 24,
    "minute": 60,
    "second": 60,
}
_CYCLE_SECONDS = {
    "month": 365 * _DAY,
    "day_of_year": 365 * _DAY,
    "day_of_month": 30 * _DAY,
    "day_of_week": 7 * _DAY,
    "hour": _DAY,
    "minute": 3600,
    "second": 60,
}
_NEARLY_A_CYCLE = 0.85  # from Monday to Sunday is 6/7 of a week
WAVE_NAMES = rf"\.({'|'.join(_PERIODS)})_(sin|cos)$"
_WAVES = {"sin": np.sin, "cos": np.cos}
_CLOCK_UNITS = {"hour": 3600, "minute": 60, "second": 1}


# The steps are plain arithmetic, without datetime64 and np.asarray, so that export_onnx can follow them.
def _part(seconds: Array, part: str) -> Any:
    if part == "time":
        return seconds
    if part in _CLOCK_UNITS:
        return np.floor(seconds / _CLOCK_UNITS[part]) % _PERIODS[part]
    days = np.floor(seconds / _DAY)
    if part == "day_of_week":
        return (days + 3) % 7  # 1970 began on a Thursday
    year = np.floor((days + 3) / 365.2425) + 1970  # right, or one too high around New Year
    year = year - (days < _first_day(year))
    elapsed, leap_day = days - _first_day(year), _first_day(year + 1) - _first_day(year) - 365
    even = elapsed + (elapsed >= 59 + leap_day) * (2 - leap_day)  # as if February had 30 days
    month = np.floor((12 * even + 373) / 367)
    day_of_month = even - np.floor((367 * month - 362) / 12) + 1
    return {"year": year, "month": month, "day_of_year": elapsed + 1, "day_of_month": day_of_month}[part]


def _first_day(year: Array) -> Any:
    leap_days = np.floor((year - 1969) / 4) - np.floor((year - 1901) / 100) + np.floor((year - 1601) / 400)
    return 365 * (year - 1970) + leap_days


def _wave(values: Array, period: int, wave: np.ufunc) -> Any:
    # Unrounded, sin(pi) differs from sin(0), and a scaler would blow that difference up.
    return wave(values * (2 * np.pi / period)).round(12)


def _clipped(values: Array, lowest: float, highest: float) -> Any:
    return np.minimum(np.maximum(values, lowest), highest)


@builtin
class DateFeatures(PipeOpColumnwise):
    """Replaces dates by numbers named `<feature>.<part>`, in the local time of the training data's time zone."""

    default_id, kinds = "datefeatures", ("date",)

    class Params(ColumnParams):
        parts: tuple[Part, ...] = Field(
            ("time", "day_of_year", "day_of_month", "day_of_week", "hour"),
            description='"time" is seconds since 1970. Monday is 0; months and other days count from 1.',
        )
        cyclic: bool = Field(True, description="A part that repeats becomes `<part>_sin` and `<part>_cos`.")
        extrapolate: bool = Field(
            False,
            description="By default, features stay within their training range, and the waves of a cycle that is "
            "longer than the training dates' span are 0.",
        )

    def _fit_column(self, name: str, column: Column) -> dict[str, Feature]:
        dates = column.present()
        span = np.ptp(dates) if len(dates) else 0
        features: dict[str, Feature] = {}
        for part in self.param_vals.parts:
            if self.param_vals.cyclic and part in _PERIODS:
                seen = np.unique(_part(dates, part)) if span >= _NEARLY_A_CYCLE * _CYCLE_SECONDS[part] else dates[:0]
                for wave, function in _WAVES.items():
                    features[f"{name}.{part}_{wave}"] = (part, wave, self._range(_wave(seen, _PERIODS[part], function)))
            else:
                features[f"{name}.{part}"] = (part, None, self._range(_part(dates, part)))
        return features

    def _range(self, seen: Array) -> tuple[float, float] | None:
        if self.param_vals.extrapolate:
            return None
        return (float(seen.min()), float(seen.max())) if len(seen) else (0.0, 0.0)

    def _transform_column(self, name: str, column: Column, learned: dict[str, Feature]) -> Mapping[str, Column]:
        return {new_name: _feature(column, *feature) for new_name, feature in learned.items()}


def _feature(dates: Column, part: str, wave: str | None, limits: tuple[float, float] | None) -> Column:
    column = dates.map(partial(_part, part=part))
    if wave is not None:
        column = column.map(partial(_wave, period=_PERIODS[part], wave=_WAVES[wave]))
    return column if limits is None else column.map(partial(_clipped, lowest=limits[0], highest=limits[1]))
