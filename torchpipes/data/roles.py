"""Which columns of a frame are the target, the weights, the groups and the features, and their checks."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.data.frames import UNNAMED, as_frame, from_arrow_dictionary, is_arrow_dictionary, require_columns
from torchpipes.data.labels import unified
from torchpipes.data.names import as_name, as_names, free_name, is_one_name
from torchpipes.data.reading import read_numbers
from torchpipes.errors import DataError, listing

_FIRST_ROWS = 16  # these tell most columns apart
_SAVED_INDEX = f"{UNNAMED}0"  # what pandas.read_csv calls the index that to_csv wrote


def role_name(name: Hashable | None, available: Collection[str]) -> str | None:
    """The name of the weights' or the groups' column."""
    if not (pd.api.types.is_scalar(name) or is_one_name(name, available)):
        raise DataError(f"weights= and group= take a column's name, got a {type(name).__name__}. Add it to the frame.")
    return None if name is None else as_name(name, available)


def names_in_target(target: Any, available: Collection[str]) -> list[str]:
    """The column names that `target` refers to: itself, or the names of the Series or frame that holds its values."""
    if is_one_name(target, available) or _may_list_names(target, available):
        return as_names(target, available)
    return as_names(getattr(target, "columns" if isinstance(target, pd.DataFrame) else "name", ()), available)


def _may_list_names(target: Any, available: Collection[str]) -> bool:
    return isinstance(target, list | tuple | pd.Index) and 0 < len(target) <= len(available)


def with_target(
    frame: pd.DataFrame, target: Any, available: Collection[str], has_index: bool
) -> tuple[pd.DataFrame, list[str]]:
    """The frame and the names of its target columns, which are added if `target` holds values."""
    if pd.api.types.is_scalar(target) or (isinstance(target, tuple) and is_one_name(target, available)):
        return frame, [as_name(target, available)]
    if _may_list_names(target, available):
        names = as_names(target, available)
        if len(target) != len(frame) or len(set(names) & set(available)) == len(names):
            return frame, names
    is_pandas = isinstance(target, pd.Series | pd.DataFrame)
    if is_pandas:
        values = pd.DataFrame(target)
    elif hasattr(target, "columns"):
        values = as_frame(target)
    else:
        read = from_arrow_dictionary if is_arrow_dictionary(target) else np.atleast_1d
        values = pd.DataFrame(read(target))
    if len(values) != len(frame):
        raise DataError(f"The target must name columns, or have {len(frame)} values; it has {len(values)}.")
    if is_pandas and not values.index.equals(frame.index):
        if set(values.index) == set(frame.index):
            raise DataError("The target's index has the rows in another order than the data's. Align them first.")
        if has_index and not values.index.equals(pd.RangeIndex(len(values))):
            raise DataError(
                "The target's index has other rows than the data's. Align them. Only if both have the same rows in "
                "the same order, pass target.to_numpy()."
            )
    names = [_name_for_values(name, getattr(target, "name", None), available) for name in values.columns]
    columns = {name: values.iloc[:, position].array.copy() for position, name in enumerate(names)}
    if clash := [name for name in names if name in frame and not frame[name].array.equals(columns[name])]:
        raise DataError(f"The data already have a column {listing(clash)}, with other values than the target's.")
    return frame.assign(**columns), names


def _name_for_values(name: Hashable, series_name: Hashable, available: Collection[str]) -> str:
    if isinstance(name, str | tuple):
        return as_name(name, available)
    return free_name(f"{series_name or 'target'}{name or ''}", available)


def feature_names(
    frame: pd.DataFrame, features: list[str] | None, others: list[str], available: Collection[str]
) -> list[str]:
    """The given features, or else all columns but `others`, which have a role already."""
    if features is None:
        names = [name for name in frame.columns if name not in others and not _is_blank(name, frame)]
    else:
        names = features
    require_columns([*others, *names], dict.fromkeys([*available, *frame.columns]), "column")
    if twice := [name for name in dict.fromkeys(others) if name in names or others.count(name) > 1]:
        raise DataError(f"A column is one of target, weights, group and feature, but {listing(twice)} is two.")
    if features is None and _SAVED_INDEX in names and _is_row_counter(frame[_SAVED_INDEX]):
        raise DataError(
            f"The column {_SAVED_INDEX!r} is a saved index, from which a model would learn the order of the rows. "
            "Read the file with index_col=0, drop the column, or name it in features=."
        )
    return names


def refuse_copies_of_target(frame: pd.DataFrame, features: list[str], targets: list[str]) -> None:
    """Raise if a target that was given as values is still among the features."""
    for target in targets:
        wanted = frame[target].to_numpy()
        for name in features:
            if _has_values(frame[name].iloc[:_FIRST_ROWS], wanted[:_FIRST_ROWS]) and _has_values(frame[name], wanted):
                raise DataError(
                    f"The feature {name!r} equals the target, so a model would only copy it. "
                    f"Pass target={name!r}, or drop that column."
                )


def _has_values(series: "pd.Series[Any]", wanted: Array) -> bool:
    values = series.to_numpy()
    if values.dtype.kind == wanted.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(wanted.dtype)
    return not series.hasnans and values.tolist() == wanted.tolist()


def _is_blank(name: str, frame: pd.DataFrame) -> bool:
    """Whether a column has neither header nor values, as after a separator at the end of each line."""
    return name.startswith(UNNAMED) and bool(frame[name].isna().all())


def _is_row_counter(series: "pd.Series[Any]") -> bool:
    return series.dtype.kind in "iu" and series.is_unique


def complete(frame: pd.DataFrame, role: str) -> pd.DataFrame:
    """Return the frame, or raise if it has a missing value."""
    for name, series in frame.items():
        if (missing := series.isna().to_numpy()).any():
            raise DataError(
                f"The {role} {name!r} is missing in {missing.sum()} of {len(series)} rows, such as the one at "
                f"index {series.index[missing].tolist()[0]!r}. Drop those rows, as with dropna(subset=...)."
            )
    return frame


def read_weights(name: str, frame: pd.DataFrame) -> Array:
    """Each row's weight."""
    weights = read_numbers(name, frame[name]).astype(np.float64)
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise DataError(f"The weights {name!r} must be finite and at least 0, got {weights[bad][0]}.")
    return weights


def read_groups(name: str, frame: pd.DataFrame) -> Array:
    """A code for each row's group."""
    codes, labels = pd.factorize(complete(frame[[name]], "group")[name])
    return codes if labels.dtype.kind != "O" else pd.Series(unified(labels.tolist())).factorize()[0][codes]
