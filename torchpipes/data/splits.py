"""Splitting a task's rows. Splits are stratified for classification and keep groups together."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import pydantic

from torchpipes import params
from torchpipes.data.column import Array
from torchpipes.data.task import Task, require_task
from torchpipes.errors import DataError, ParamError
from torchpipes.registry.lookups import mlr_resamplings


class Split(NamedTuple):
    """Row ids, each part sorted. `validation` is empty unless two ratios were given."""

    train: Array
    test: Array
    validation: Array = np.empty(0, np.int64)


def partition(task: Task, ratio: float | Sequence[float] = 0.67, seed: int | None = None) -> Split:
    """Split the rows at random. `ratio` is the share that trains, or the shares that train and test."""
    require_task(task)
    ratios = np.atleast_1d(np.asarray(ratio, dtype=float))
    if len(ratios) not in (1, 2) or not (ratios > 0).all() or not ratios.sum() < 1:
        raise ParamError(f"ratio must be one or two shares above 0 that sum to less than 1, got {ratio!r}.")
    parts = split_positions(task, ratios.tolist(), np.random.default_rng(seed))
    return Split(*(np.sort(task.row_ids[part]) for part in parts))


def split_positions(task: Task, ratios: list[float], rng: np.random.Generator) -> list[Array]:
    """Positions of the rows in one part for each ratio, and in a last part for the rest.

    scikit-learn's splitters refuse a class of one row, and none both stratifies and keeps groups.
    Copies of one row, as after a bootstrap, stay together like a group.
    """
    _, first_row, unit_of_row, unit_sizes = np.unique(
        task.row_ids if task.groups is None else task.groups,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    n_units, n_parts = len(unit_sizes), len(ratios) + 1
    if n_units < n_parts:
        kind = "rows" if task.groups is None else "groups"
        raise DataError(f"The task {task.id!r} has too few {kind} ({n_units}) for {n_parts} parts.")
    strata = task.strata()
    order = _interleave(np.zeros(n_units, int) if strata is None else strata[first_row] + 1, rng)
    rows_so_far = unit_sizes[order].cumsum()
    cuts = [0]
    for number, share in enumerate(np.cumsum(ratios), start=1):
        nearest = int(np.abs(rows_so_far - round(share * task.nrow)).argmin()) + 1
        cuts.append(min(max(nearest, cuts[-1] + 1), n_units - n_parts + number))
    part_of_unit = np.empty(n_units, int)
    part_of_unit[order] = np.searchsorted(cuts[1:], np.arange(n_units), side="right")
    return [np.flatnonzero(part_of_unit[unit_of_row] == part) for part in range(n_parts)]


def _interleave(strata: Array, rng: np.random.Generator) -> Array:
    """A random order in which every stretch has the strata's shares, and each stratum appears early."""
    shuffled = rng.permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    sizes = np.bincount(strata)
    stratum = strata[by_stratum]
    rank = np.arange(len(strata)) - (sizes.cumsum() - sizes)[stratum]
    progress = np.where(rank == 0, 0, (rank + rng.random(len(sizes))[stratum]) / sizes[stratum])
    order: Array = by_stratum[np.argsort(progress, kind="stable")]
    return order


class Resampling(params.Configurable):
    """A way to split a task into training and test rows, once or several times."""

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
        from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

        strata = task.strata()
        splitters = (KFold, GroupKFold) if strata is None else (StratifiedKFold, StratifiedGroupKFold)
        splitter = splitters[task.groups is not None](
            self.param_vals.folds, shuffle=True, random_state=int(rng.integers(2**32))
        )
        try:
            yield from splitter.split(task.row_ids, strata, task.groups)
        except ValueError as error:
            raise DataError(f"{self.id}: {error}") from error
