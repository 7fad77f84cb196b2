"""Splitting a task's rows. Splits are stratified for classification and keep groups together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import pydantic

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task import Task, require_task
from torchpipes.errors import DataError, ParamError
from torchpipes.registry.lookups import mlr_resamplings


@dataclass(frozen=True, eq=False)
class Split:
    """Row ids, each part sorted. `validation` is empty unless two ratios were given, and only then unpacks."""

    train: Array
    test: Array
    validation: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def __iter__(self) -> Iterator[Array]:
        return iter((self.train, self.test, self.validation) if len(self.validation) else (self.train, self.test))


def partition(task: Task, ratio: float | Sequence[float] = 0.67, seed: int | None = None) -> Split:
    """Split a task's rows at random. Classes keep their shares, and groups stay together.

    Args:
        task: The task.
        ratio: The share of the rows for training, or the shares for training and testing. With two shares, the
            remaining rows are for validation.
        seed: Makes the split reproducible.

    Returns:
        The sorted row ids, as `train`, `test` and `validation`. They unpack in that order, with one ratio
        without `validation`.

    Example:
        >>> train, test = tp.partition(tp.tsk("penguins"), 0.75, seed=1)
        >>> len(train), len(test)
        (258, 86)
    """
    require_task(task)
    ratios = np.atleast_1d(np.asarray(ratio, dtype=float))
    if len(ratios) not in (1, 2) or not (ratios > 0).all() or not ratios.sum() < 1:
        raise ParamError(f"ratio must be one or two shares above 0 that sum to less than 1, got {ratio!r}.")
    parts = split_positions(task, ratios.tolist(), np.random.default_rng(seed))
    return Split(*(np.sort(task.row_ids[part]) for part in parts))


class _Units(NamedTuple):
    """The sets of rows that a split keeps together: groups, or else each row with its copies, as after a bootstrap.

    scikit-learn's splitters know nothing of copies, and refuse or warn of a class with few rows.
    """

    of_row: Array
    sizes: Array
    strata: Array  # that of each unit's first row
    row_strata: Array
    are_groups: bool

    @classmethod
    def of(cls, task: Task, n_parts: int) -> "_Units":
        labels = task.row_ids if task.groups is None else task.groups
        _, first_row, of_row, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
        if len(sizes) < n_parts:
            kind = "rows" if task.groups is None else "groups"
            raise DataError(f"The task {task.id!r} has too few {kind} ({len(sizes)}) for {n_parts} parts.")
        strata = task.strata()
        strata = np.zeros(task.nrow, int) if strata is None else np.unique(strata, return_inverse=True)[1]
        return cls(of_row, sizes, strata[first_row], strata, task.groups is not None)


def split_positions(task: Task, ratios: list[float], rng: np.random.Generator) -> list[Array]:
    """Positions of the rows in one part for each ratio, and in a last part for the rest."""
    n_parts = len(ratios) + 1
    units = _Units.of(task, n_parts)
    n_units, order = len(units.sizes), _interleave(units.strata, rng)
    rows_so_far = units.sizes[order].cumsum()
    cuts = [0]
    for number, share in enumerate(np.cumsum(ratios), start=1):
        nearest = int(np.abs(rows_so_far - round(share * task.nrow)).argmin()) + 1
        cuts.append(min(max(nearest, cuts[-1] + 1), n_units - n_parts + number))
    part_of_unit = np.empty(n_units, int)
    part_of_unit[order] = np.searchsorted(cuts[1:], np.arange(n_units), side="right")
    return [np.flatnonzero(part_of_unit[units.of_row] == part) for part in range(n_parts)]


def at_most(count: int, n_rows: int) -> Array:
    """The positions of all rows, or of a fixed random sample. Evenly spaced rows would alias with periodic data."""
    if n_rows <= count:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, count, replace=False))


def _sorted_at_random(keys: Array, rng: np.random.Generator) -> Array:
    """The order that sorts `keys`, with equal ones shuffled."""
    shuffled = rng.permutation(len(keys))
    return shuffled[np.argsort(keys[shuffled], kind="stable")]


def _fold_of_row(units: _Units, n_folds: int, rng: np.random.Generator) -> Array:
    """Assign the rows to folds of similar size and with similar shares of the strata."""
    fold_of_unit = np.empty(len(units.sizes), int)
    if not units.are_groups or units.sizes.max() == 1:  # each unit has one stratum, so assign them round-robin
        order = _sorted_at_random(units.strata * len(units.of_row) - units.sizes, rng)
        fold_of_unit[order] = np.arange(len(units.sizes)) % n_folds
        return fold_of_unit[units.of_row]
    # Greedily, largest first: each unit goes to the fold that has the fewest rows of its strata so far.
    totals = np.bincount(units.row_strata)
    contents = np.zeros((len(units.sizes), len(totals)))
    np.add.at(contents, (units.of_row, units.row_strata), 1)
    filled = np.zeros((n_folds, len(totals)))
    for unit in _sorted_at_random(-units.sizes, rng):
        fold = np.lexsort((filled.sum(axis=1), filled @ (contents[unit] / totals)))[0]
        filled[fold] += contents[unit]
        fold_of_unit[unit] = fold
    return fold_of_unit[units.of_row]


def _interleave(strata: Array, rng: np.random.Generator) -> Array:
    """A random order in which any contiguous range is stratified, and each stratum appears early."""
    by_stratum = _sorted_at_random(strata, rng)
    sizes = np.bincount(strata)
    stratum = strata[by_stratum]
    rank = np.arange(len(strata)) - (sizes.cumsum() - sizes)[stratum]
    progress = np.where(rank == 0, 0, (rank + rng.random(len(sizes))[stratum]) / sizes[stratum])
    order: Array = by_stratum[np.argsort(progress, kind="stable")]
    return order


class Resampling(params.Configurable):
    """Base of the ways to split a task into training and test rows, once or several times.

    `rsmp` makes the built-in ones. A subclass defines `_positions`, which yields the positions of the training
    and the test rows of each split, and may declare `Params`.

    Example:
        >>> class EveryOther(tp.Resampling):
        ...     def _positions(self, task, rng):
        ...         yield range(0, task.nrow, 2), range(1, task.nrow, 2)
        >>> [split] = EveryOther().split(tp.tsk("penguins"))
        >>> split.test[:3]
        array([1, 3, 5])
    """

    def split(self, task: Task, seed: int | None = None) -> list[Split]:
        """The row ids of each split."""
        require_task(task)
        pairs = self._positions(task, np.random.default_rng(seed))
        return [Split(np.sort(task.row_ids[train]), np.sort(task.row_ids[test])) for train, test in pairs]

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        raise NotImplementedError(f"{type(self).__name__} must define _positions.")


@mlr_resamplings.builtin
class Holdout(Resampling):
    """One split, in which the share `ratio` trains."""

    default_id = "holdout"

    class Params(params.Params):
        ratio: params.Fraction = 2 / 3

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        yield split_positions(task, [self.param_vals.ratio], rng)


@mlr_resamplings.builtin
class CrossValidation(Resampling):
    """Each row is tested once, in one of `folds` splits."""

    default_id = "cv"

    class Params(params.Params):
        folds: Annotated[int, pydantic.Field(ge=2)] = 10

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        n_folds = self.param_vals.folds
        folds = _fold_of_row(_Units.of(task, n_folds), n_folds, rng)
        for fold in range(n_folds):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


@mlr_resamplings.builtin
class RepeatedCrossValidation(CrossValidation):
    """`repeats` cross-validations, each with other folds."""

    default_id = "repeated_cv"

    class Params(CrossValidation.Params):
        repeats: pydantic.PositiveInt = 10

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        for _ in range(self.param_vals.repeats):
            yield from super()._positions(task, rng)


@mlr_resamplings.builtin
class Subsampling(Holdout):
    """`repeats` holdout splits."""

    default_id = "subsampling"

    class Params(Holdout.Params):
        repeats: pydantic.PositiveInt = 30

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        for _ in range(self.param_vals.repeats):
            yield from super()._positions(task, rng)


@mlr_resamplings.builtin
class Bootstrap(Resampling):
    """Trains on rows, or whole groups, drawn with replacement, and tests on those that were not drawn."""

    default_id = "bootstrap"

    class Params(params.Params):
        ratio: pydantic.PositiveFloat = pydantic.Field(1.0, description="The number of draws, as a share of the rows.")
        repeats: pydantic.PositiveInt = 30

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        units = _Units.of(task, 2)
        pools = [np.flatnonzero(units.strata == stratum) for stratum in np.unique(units.strata)]
        for _ in range(self.param_vals.repeats):
            drawn = [rng.choice(pool, max(round(self.param_vals.ratio * len(pool)), 1)) for pool in pools]
            copies = np.bincount(np.concatenate(drawn), minlength=len(units.sizes))[units.of_row]
            yield np.arange(task.nrow).repeat(copies), np.flatnonzero(copies == 0)


@mlr_resamplings.builtin
class TimeSeries(Resampling):
    """Trains on earlier rows and tests on those that follow. The task's rows, or its groups, are in order of time."""

    default_id = "time_series"

    class Params(params.Params):
        folds: Annotated[int, pydantic.Field(ge=2)] = 5
        test_size: pydantic.PositiveInt | None = pydantic.Field(
            None, description="By default, one of `folds + 1` parts."
        )
        max_train_size: pydantic.PositiveInt | None = pydantic.Field(None, description="Makes the window slide.")
        gap: pydantic.NonNegativeInt = pydantic.Field(0, description="Rows or groups left out before each test part.")

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        from sklearn.model_selection import TimeSeriesSplit

        values = dict(self.param_vals)
        units = _Units.of(task, values["folds"] + 1)
        in_time = np.argsort(np.unique(units.of_row, return_index=True)[1])
        try:
            pairs = list(TimeSeriesSplit(values.pop("folds"), **values).split(in_time))
        except ValueError as error:
            raise DataError(f"The task {task.id!r} is too short for {self!r}: {error}") from None
        for pair in pairs:
            yield [np.flatnonzero(np.isin(units.of_row, in_time[part])) for part in pair]


def _row_sets(sets: Any) -> list[Any]:
    """Validate the row ids of each split, and make lists of them. A pandas Index stays one, since it holds labels."""
    sets = sets if isinstance(sets, Iterable) else []
    parts = [rows if isinstance(rows, pd.Index) else np.asarray(rows) for rows in sets]
    arrays = [rows for rows in parts if isinstance(rows, np.ndarray)]
    if any(rows.ndim != 1 or rows.dtype.kind not in "iu" for rows in arrays) or not min(map(len, parts), default=0):
        raise ValueError("input should have a non-empty list of row ids for each split")
    return [rows.tolist() if isinstance(rows, np.ndarray) else rows for rows in parts]


@mlr_resamplings.builtin
class Custom(Resampling):
    """Your own splits: `rsmp("custom", train_sets=[ids, ...], test_sets=[ids, ...])`."""

    default_id = "custom"

    class Params(params.Params):
        train_sets: Annotated[list[Any], pydantic.BeforeValidator(_row_sets)]
        test_sets: Annotated[list[Any], pydantic.BeforeValidator(_row_sets)]

        @pydantic.model_validator(mode="after")
        def _in_pairs(self) -> Any:
            if len(self.train_sets) != len(self.test_sets):
                raise ValueError(f"there are {len(self.train_sets)} train_sets for {len(self.test_sets)} test_sets")
            return self

    def _positions(self, task: Task, rng: np.random.Generator) -> Iterator[Sequence[Array]]:
        for pair in zip(self.param_vals.train_sets, self.param_vals.test_sets, strict=True):
            yield [task._positions(rows) for rows in pair]
