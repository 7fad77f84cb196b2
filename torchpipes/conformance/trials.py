"""What the checks share: a table to try things on, other ways to give its rows, and copies."""

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskRegr
from torchpipes.errors import GraphError

_N_ROWS = 60


def example_task(is_regression: bool, has_gaps: bool = True) -> Task:
    """A small task with a feature of each kind that a table can have."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": random.lognormal(size=_N_ROWS),
            "count": random.integers(9, size=_N_ROWS),
            "colour": random.choice(["red", "green", "blue"], _N_ROWS),
            "is_new": random.random(_N_ROWS) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(999, size=_N_ROWS), "D"),
        }
    )
    target = np.log(frame["size"]) + (frame["colour"] == "red") + random.normal(size=_N_ROWS)
    if has_gaps:
        frame.loc[::7, ["size", "colour"]] = None
    if is_regression:
        return TaskRegr(frame.assign(y=target.abs()), "y")
    return TaskClassif(frame.assign(y=pd.qcut(target, 3, labels=["low", "middle", "high"])), "y")


def as_new_data(task: Task) -> Iterator[tuple[str, pd.DataFrame, Array]]:
    """Ways to give some of a task's rows that must not change their results: a description, a table, the positions."""
    features, every = task.data(cols=task.feature_names), np.arange(task.nrow)
    yield "without the target", features, every
    yield "with the columns in another order", features.iloc[:, ::-1], every
    for how, positions in (("among other rows", every[::-2]), ("alone", every[-1:])):
        some = features.take(positions)
        names = [name for name, column in task.columns.items() if column.kind == "factor"]
        yield how, some.assign(**{name: some[name].cat.remove_unused_categories() for name in names}), positions


def copies(name: str, original: Any) -> list[Any]:
    """An op, a graph or a learner, copied in each of the ways that the package and its workers use."""
    try:
        return [original.clone(), copy.deepcopy(original), pickle.loads(cloudpickle.dumps(original))]
    except Exception as error:
        raise GraphError(f"{name}: it cannot be copied or pickled: {error}") from error
