"""From the ways in which users name rows to their positions in a task."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.errors import DataError, listing


def positions_of(rows: Any, row_ids: Array, index: pd.Index[Any], task_id: str) -> Array:
    """The positions, among rows with these ids and labels, of some ids, of an Index of labels, or of a mask."""
    if hasattr(rows, "train") and hasattr(rows, "test"):
        raise DataError("Expected row ids, got a whole split. Pass split.train or split.test.")
    if isinstance(rows, pd.Index) and rows.dtype.kind != "b":
        distinct = np.sort(np.unique(row_ids, return_index=True)[1])  # a view may repeat rows
        return distinct[_labelled(rows, index[distinct], task_id)]
    if isinstance(rows, pd.Series) and rows.dtype.kind == "b":
        rows = _aligned_mask(rows, index)
    ids = np.asarray(rows)
    if ids.dtype == bool and ids.shape == row_ids.shape:
        return np.flatnonzero(ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            f"Rows are given as a list of ids (positions in the original frame), a pandas Index of labels or a mask "
            f"of length {len(row_ids)}, got {ids.dtype} values of the shape {ids.shape}."
        )
    size = int(row_ids.max(initial=-1)) + 1
    position_of = np.full(size + 1, -1)
    position_of[row_ids] = np.arange(len(row_ids))
    positions: Array = position_of[ids.astype(np.int64).clip(-1, size)]
    if (positions < 0).any():
        raise DataError(f"The task {task_id!r} has no rows with the ids {listing(ids[positions < 0].tolist())}.")
    return positions


def _labelled(labels: pd.Index[Any], index: pd.Index[Any], task_id: str) -> Array:
    """The positions of these index labels. A repeated label must be given once for each row, or it is ambiguous."""
    codes, distinct = index.to_flat_index().factorize(use_na_sentinel=False)
    wanted = pd.Index(distinct).get_indexer(labels.to_flat_index())
    if (wanted < 0).any():
        raise DataError(
            f"The task {task_id!r} has no rows with the index labels {listing(labels[wanted < 0].tolist())}. "
            "A pandas Index means labels; positions go in a list or an array."
        )
    counts = np.bincount(codes)
    is_shared = counts[wanted] > 1
    if (is_unclear := is_shared & (np.bincount(wanted)[wanted] != counts[wanted])).any():
        raise DataError(
            f"Several rows of the task {task_id!r} have the index label {labels[is_unclear].tolist()[0]!r}, so it is "
            "unclear which are meant. Pass a boolean mask, or reset the frame's index before making the task."
        )
    occurrence = pd.Series(wanted).groupby(wanted).cumcount().to_numpy() * is_shared
    positions: Array = np.argsort(codes, kind="stable")[(counts.cumsum() - counts)[wanted] + occurrence]
    return positions


def _aligned_mask(mask: pd.Series[Any], index: pd.Index[Any]) -> Array:
    """A boolean Series' value for each row, matched by label as pandas does."""
    if not mask.index.equals(index):
        if not (mask.index.is_unique and index.isin(mask.index).all()):
            raise DataError(
                "The mask's index does not match the task's. Compute it from the task's frame. Only if it has "
                "the same rows in the same order, pass mask.to_numpy()."
            )
        mask = mask.reindex(index)
    return mask.to_numpy(dtype=bool, na_value=False)
