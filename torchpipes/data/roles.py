"""Which columns of a frame are the target, the weights, the groups and the features, and their checks."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.column import Array
from torchpipes.data.frames import UNNAMED, as_frame, require_columns
from torchpipes.data.reading import read_numbers
from torchpipes.errors import DataError, listing

_FIRST_ROWS = 16  # these tell most columns apart
_SAVED_INDEX = f"{UNNAMED}0"  # what pandas.read_csv calls the index that to_csv wrote


def as_name(name: Hashable) -> str:
    """The name of the weights' or the groups' column."""
    if not pd.api.types.is_scalar(name):
        raise DataError(f"weights= and group= take a column's name, got a {type(name).__name__}. Add it to the frame.")
    return str(name)


def as_names(names: Iterable[Hashable] | str) -> list[str]:
    """One or several column names as a list of texts."""
    return [names] if isinstance(names, str) else [str(name) for name in names]


def with_target(frame: pd.DataFrame, target: Any, has_index: bool) -> tuple[pd.DataFrame, list[str]]:
    """The frame and the names of its target columns, which are added if `target` holds values."""
    if pd.api.types.is_scalar(target):
        return frame, [str(target)]
    if isinstance(target, list | tuple | pd.Index) and 0 < len(target) <= frame.shape[1]:
        names = as_names(target)
        if len(target) != len(frame) or len(set(names) & set(frame.columns)) == len(names):
            return frame, names
    is_pandas = isinstance(target, pd.Series | pd.DataFrame)
    if hasattr(target, "columns"):
        values = target if is_pandas else as_frame(target)
    else:
        values = pd.DataFrame(target if is_pandas else np.atleast_1d(np.asarray(target)))
    if len(values) != len(frame):
        raise DataError(f"The target must name columns, or have {len(frame)} values; it has {len(values)}.")
    if is_pandas and not values.index.equals(frame.index):
        if set(values.index) == set(frame.index):
            raise DataError("The target's index has the rows in another order than the data's. Align them first.")
        if has_index and not values.index.equals(pd.RangeIndex(len(values))):
            raise DataError(
                "The target's index has other rows than the data's. Align them, or pass target.to_numpy() "
                "to pair them by position."
            )
    own_name = getattr(target, "name", None) or "target"
    names = [name if isinstance(name, str) else f"{own_name}{name or ''}" for name in values.columns]
    columns = {name: values.iloc[:, position].array.copy() for position, name in enumerate(names)}
    if clash := [name for name in names if name in frame and not frame[name].array.equals(columns[name])]:
        raise DataError(f"The data already have a column {listing(clash)}, with other values than the target's.")
    return frame.assign(**columns), names


def feature_names(frame: pd.DataFrame, features: Iterable[Hashable] | None, others: list[str]) -> list[str]:
    """The given features, or else all columns but `others`, which have a role already."""
    if features is None:
        names = [name for name in frame.columns if name not in others and not _is_padding(name, frame)]
    else:
        names = as_names(features)
    require_columns([*others, *names], dict.fromkeys(frame.columns), "column")
    if twice := [name for name in dict.fromkeys(others) if name in names or others.count(name) > 1]:
        raise DataError(f"A column is one of target, weights, group and feature, but {listing(twice)} is two.")
    if features is None and _SAVED_INDEX in names and _numbers_the_rows(frame[_SAVED_INDEX]):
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
            if _holds(frame[name].iloc[:_FIRST_ROWS], wanted[:_FIRST_ROWS]) and _holds(frame[name], wanted):
                raise DataError(
                    f"The feature {name!r} equals the target, so a model would only copy it. "
                    f"Pass target={name!r}, or drop that column."
                )


def _holds(series: "pd.Series[Any]", wanted: Array) -> bool:
    values = series.to_numpy()
    if values.dtype.kind == wanted.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(wanted.dtype)
    return not series.hasnans and values.tolist() == wanted.tolist()


def aligned_mask(mask: "pd.Series[Any]", index: "pd.Index[Any]") -> Array:
    """A boolean Series' value for each row, matched by label as pandas does."""
    if not mask.index.equals(index):
        if not (mask.index.is_unique and index.isin(mask.index).all()):
            raise DataError("The mask's index does not match the task's. Pass mask.to_numpy() to go by position.")
        mask = mask.reindex(index)
    return mask.to_numpy(dtype=bool, na_value=False)


def _is_padding(name: str, frame: pd.DataFrame) -> bool:
    """Whether a column has neither header nor values, as after a separator at the end of each line."""
    return name.startswith(UNNAMED) and bool(frame[name].isna().all())


def _numbers_the_rows(series: "pd.Series[Any]") -> bool:
    return series.dtype.kind in "iu" and series.is_unique


def complete(frame: pd.DataFrame, role: str) -> pd.DataFrame:
    """The frame, which must lack no value."""
    for name, series in frame.items():
        if (missing := series.isna().to_numpy()).any():
            raise DataError(
                f"The {role} {name!r} is missing in {missing.sum()} of {len(series)} rows, such as the one at "
                f"index {series.index[missing].tolist()[0]!r}. Drop them: frame.dropna(subset=[{name!r}])."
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
    return pd.factorize(complete(frame[[name]], "group")[name])[0]
