"""The splits that a learner makes of its own training rows. Copies of a row stay on one side of them."""

import numpy as np

from torchpipes.data.arrays import Array
from torchpipes.data.copies import first_equal_rows, originals
from torchpipes.data.identifiers import identifiers
from torchpipes.data.splits import Custom, Resampling, Split, split_positions
from torchpipes.data.task import Task


def original_ids(task: Task) -> Array:
    """Each row's id, or for a copy that of its original. Copies may differ in an identifier."""
    ignored = identifiers(task)
    ids: Array = task.row_ids[originals([one for name, one in task.columns.items() if name not in ignored], task)]
    return ids


class InnerSplits:
    """Splits that keep copies of a row together, or groups if the task has them. The copies are found only once."""

    def __init__(self, task: Task, joins_copies: bool = True) -> None:
        self._task = task
        # Every split keeps rows of one id together.
        self._joined = task._with(_row_ids=original_ids(task)) if joins_copies and task.groups is None else task

    @property
    def n_units(self) -> int:
        """The number of groups, or else of rows with copies counted once."""
        return len(np.unique(self._joined.row_ids if self._task.groups is None else self._task.groups))

    def holdout(self, share: float, seed: int) -> tuple[Task, Task]:
        """The training rows and the held-out rows, which are `share` of all."""
        train, held_out = split_positions(self._joined, [1 - share], np.random.default_rng(seed))
        return self._task.take(train), self._task.take(held_out)

    def of(self, resampling: Resampling, seed: int) -> list[Split]:
        """The splits of a resampling. The user's own lists of rows stay as they are."""
        if isinstance(resampling, Custom):
            return resampling.split(self._task, seed)
        pairs = resampling._positions(self._joined, np.random.default_rng(seed))
        return [Split(*(np.sort(self._task.row_ids[part]) for part in pair)) for pair in pairs]


def in_parts(task: Task, count: int) -> tuple[Task, tuple[int, ...]]:
    """The task sorted into at most `count` consecutive parts, and their sizes. Groups and equal rows share a part."""
    units = first_equal_rows(task.columns.values(), task.nrow) if task.groups is None else task.groups
    part = np.unique(units, return_inverse=True)[1] % count
    return task.take(np.argsort(part, kind="stable")), tuple(np.bincount(part).tolist())
