"""Numbers from dates."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field

from torchpipes.data.column import Array, Column
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin

Part = Literal["time", "year", "month", "day_of_year", "day_of_month", "day_of_week", "hour", "minute", "second"]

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
_CLOCK_UNITS = {"hour": 3600, "minute": 60, "second": 1}
_CALENDAR_UNITS = {"month": ("M", "Y"), "day_of_year": ("D", "Y"), "day_of_month": ("D", "M")}


def _part(seconds: Array, part: str) -> Array:
    if part == "time":
        return seconds
    if part in _CLOCK_UNITS:
        return np.asarray(np.floor(seconds / _CLOCK_UNITS[part]) % _PERIODS[part])
    if part == "day_of_week":
        return np.asarray((np.floor(seconds / _DAY) + 3) % 7)  # 1970 began on a Thursday
    days = np.floor(seconds / _DAY).astype("datetime64[D]")
    if part == "year":
        return np.asarray((days.astype("datetime64[Y]") - np.datetime64("1970")) / np.timedelta64(1, "Y") + 1970)
    unit, within = _CALENDAR_UNITS[part]
    elapsed = days.astype(f"datetime64[{unit}]") - days.astype(f"datetime64[{within}]")
    return np.asarray(elapsed / np.timedelta64(1, unit) + 1)  # type: ignore[call-overload]


def _wave(values: Array, period: int, wave: np.ufunc) -> Array:
    # Unrounded, sin(pi) differs from sin(0), and a scaler would blow that difference up.
    return np.asarray(wave(values * (2 * np.pi / period)).round(12))


@builtin
class DateFeatures(PipeOpColumnwise):
    """Replaces dates by numbers named `<feature>.<part>`, on the clock of the training data's time zone."""

    default_id, kinds = "datefeatures", ("date",)

    class Params(ColumnParams):
        parts: tuple[Part, ...] = Field(
            ("time", "day_of_year", "day_of_month", "day_of_week", "hour"),
            description='"time" is seconds since 1970. Monday is 0; months and other days count from 1.',
        )
        cyclic: bool = Field(True, description="A part that repeats becomes `<part>_sin` and `<part>_cos`.")

    def _fit_column(self, name: str, column: Column) -> tuple[Sequence[str], bool]:
        return self.param_vals.parts, self.param_vals.cyclic

    def _transform_column(self, name: str, column: Column, learned: Any) -> Mapping[str, Column]:
        (parts, cyclic), columns = learned, {}
        for part in parts:
            numbers = column.map(partial(_part, part=part))
            if cyclic and part in _PERIODS:
                for wave in (np.sin, np.cos):
                    step = partial(_wave, period=_PERIODS[part], wave=wave)
                    columns[f"{name}.{part}_{wave.__name__}"] = numbers.map(step)
            else:
                columns[f"{name}.{part}"] = numbers
        return columns
