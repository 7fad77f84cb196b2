"""What the checks share: a table to try things on, other ways to give its rows, and copies."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskRegr
from torchpipes.errors import Error, GraphError

_N_ROWS = 60


def example_task(is_regression: bool, has_gaps: bool = True) -> Task:
    """A small task with a feature of each kind that a table can have."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": random.lognormal(size=_N_ROWS),
            "count": random.integers(9, size=_N_ROWS),
            "colour": random.choice(["red", "green", "blue"], _N_ROWS),
            "grade": pd.Categorical(random.choice(["B", "A", "C"], _N_ROWS), ["C", "B", "A"], ordered=True),
            "is_new": random.random(_N_ROWS) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(999, size=_N_ROWS), "D"),
        }
    )
    target = np.log(frame["size"]) + (frame["colour"] == "red") + random.normal(0, 0.2, _N_ROWS)
    if has_gaps:
        frame.loc[::7, ["size", "colour"]] = None
    if is_regression:
        return TaskRegr(frame.assign(y=target.abs()), "y")
    return TaskClassif(frame.assign(y=pd.qcut(target, 3, labels=["low", "middle", "high"])), "y")


def as_new_data(task: Task) -> Iterator[tuple[str, pd.DataFrame, Array]]:
    """Ways to give a task's rows that must not change their results.

    Each is a description, a table, and the positions in the task of its first rows.
    """
    table, every = task.data(), np.arange(task.nrow)
    names = [name for name, column in task.columns.items() if column.kind == "factor"]
    yield "in a new table. Levels have other codes there, so match them by value", table.iloc[:, ::-1], every
    yield "without the target", table[task.feature_names], every
    for how, positions in (("among other rows. Learn only in training", every[::-2]), ("alone", every[-1:])):
        some = table.take(positions)
        yield how, some.assign(**{name: some[name].cat.remove_unused_categories() for name in names}), positions
    if names := [name for name in names if all(isinstance(level, str) for level in task.columns[name].levels)]:
        yield "beside a row with a new level", pd.concat([table, table[:1].assign(**dict.fromkeys(names, "?"))]), every


@contextmanager
def naming_failure(name: str, when: str) -> Iterator[None]:
    """Turn any exception of a user's code into one that says which check it failed."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise GraphError(f"{name}: it fails {when}. {type(error).__name__}: {error}") from error


def copies(name: str, original: Any) -> list[Any]:
    """An op, a graph or a learner, copied in each of the ways that the package and its workers use."""
    try:
        return [original.clone(), copy.deepcopy(original), pickle.loads(cloudpickle.dumps(original))]
    except Exception as error:
        raise GraphError(f"{name}: it cannot be copied or pickled: {error}") from error
