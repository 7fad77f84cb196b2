"""Telling duplicated rows, as a join or oversampling creates them, from rows that are equal by chance."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.data.column import Column
from torchpipes.data.task import Task

_MIN_DISTINCT_ROWS = 32  # fewer suggest a designed experiment, whose repeats are real replicates
_EXPECTED_COUNT_LIMITS = (0.5, 0.05, 0.005)
_MAX_MIXED, _MAX_LONE = 1 / 3, 0.02  # shares of the repeated rows; see _are_chance_repeats
NEARLY_ALL = 0.95  # of the rows
_MANY, _MANY_OF_A_CLASS, _MIN_COPIES = 1 / 5, 1 / 3, 5  # see _are_many


def first_equal_rows(columns: Iterable[Column], n_rows: int) -> Array:
    """For each row, the position of the first one with the same values."""
    rows, codes = np.arange(n_rows), np.zeros(n_rows, np.int64)
    for column in columns:
        codes = _paired(codes, column.read()[rows])
        has_twin = np.bincount(codes)[codes] > 1
        rows, codes = rows[has_twin], codes[has_twin]
        if not len(rows):  # most tables are done after a few columns
            break
    first = np.arange(n_rows)
    first[rows] = rows[_first_of(codes)]
    return first


def originals(columns: Iterable[Column], task: Task) -> Array:
    """For each row, the position of the row that it is a copy of, or else its own.

    A copy has the features and the target of another row, and those features are unlikely to occur twice by chance.
    If there are only a few such rows, they count only if some feature is otherwise nearly unique.
    """
    columns, own = list(columns), np.arange(task.nrow)
    twins = first_equal_rows(columns, task.nrow)
    [distinct] = np.nonzero(twins == own)
    if not _MIN_DISTINCT_ROWS <= len(distinct) < len(own):
        return own
    found = _first_of(_paired(twins, target_codes(task)))
    expected = _expected_counts(columns, distinct)[np.searchsorted(distinct, twins)]
    for limit in _EXPECTED_COUNT_LIMITS:  # common rows may repeat by chance, so narrow down to ever rarer ones
        is_rare = expected < limit
        if not _are_chance_repeats(twins[is_rare], found[is_rare]):
            found = np.where(is_rare, found, own)
            has_unrounded = any(len(pd.unique(one.read()[distinct])) >= NEARLY_ALL * len(distinct) for one in columns)
            return found if has_unrounded or _are_many(found != own, task) else own
    return own


def target_codes(task: Task) -> Array:
    """A code for each distinct target."""
    return np.asarray(pd.factorize(pd.util.hash_pandas_object(task.truth(), index=False))[0])


def _expected_counts(columns: list[Column], distinct: Array) -> Array:
    """For each distinct row, how often its features would occur if the columns were independent."""
    expected = np.full(len(distinct), float(len(distinct)))
    for column in columns:
        codes = pd.factorize(column.read()[distinct], use_na_sentinel=False)[0]
        expected *= 0 if column.kind == "lazy_tensor" else np.bincount(codes)[codes] / len(distinct)
    return expected


def _are_chance_repeats(same_features: Array, same_target_too: Array) -> bool:
    """Whether rows with equal features often differ in their target, which copies would not.

    That holds if many sets of equal rows have mixed targets, or if a few have a target that only one row has.
    """
    cases, first, sizes = np.unique(same_features, return_inverse=True, return_counts=True)
    _, of_outcome, outcome_sizes = np.unique(same_target_too, return_index=True, return_counts=True)
    case = first[of_outcome]
    is_mixed = np.bincount(case, minlength=len(cases)) > 1
    has_lone = np.bincount(case, outcome_sizes == 1, len(cases)) > 0
    n_repeated = np.count_nonzero(sizes > 1)
    return bool(is_mixed.sum() > _MAX_MIXED * n_repeated or (is_mixed & has_lone).sum() > _MAX_LONE * n_repeated)


def _are_many(is_copy: Array, task: Task) -> bool:
    """Whether the copies fill enough of the table, or of one class, to come from a join or from oversampling.

    Occasional repeats of rounded values also occur in new data, so a model gains from remembering them.
    """
    strata = task.strata()
    in_classes = [] if strata is None else zip(np.bincount(strata, is_copy), np.bincount(strata), strict=True)
    is_oversampled = any(copies >= max(_MANY_OF_A_CLASS * size, _MIN_COPIES) for copies, size in in_classes)
    return is_oversampled or bool(is_copy.mean() >= _MANY)


def _paired(codes: Array, values: Array) -> Array:
    """A code for each distinct pair."""
    others, distinct = pd.factorize(values, use_na_sentinel=False)
    return np.asarray(pd.factorize(codes * len(distinct) + others)[0])


def _first_of(codes: Array) -> Array:
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])
