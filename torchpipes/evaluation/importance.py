"""How much a trained learner relies on each column."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.measures import Measure
from torchpipes.data.names import as_names
from torchpipes.data.task import RowIds, Task, require_task
from torchpipes.data.unknown_labels import unknown_labels
from torchpipes.errors import DataError, ParamError
from torchpipes.evaluation.resampling import checked_seed
from torchpipes.evaluation.results import measures_or_default
from torchpipes.learners.learner import Learner
from torchpipes.learners.workers import worker_count
from torchpipes.params.schema import check_values
from torchpipes.runtime.defaults import torch_defaults

if TYPE_CHECKING:
    from torchpipes.figures import Figure

_MAX_LABEL = 40


@dataclass(frozen=True, eq=False, repr=False)
class ImportanceResult:
    """How much worse the score gets when a feature is shuffled. The most important comes first.

    Attributes:
        repeats: One row a feature, and one column for each shuffle.
        baseline: The score on the rows as they are.

    Example:
        >>> learner = tp.lrn("classif.mlp", epochs=1).train(tp.tsk("iris"))
        >>> found: tp.ImportanceResult = tp.permutation_importance(learner, tp.tsk("iris"), n_repeats=2)
        >>> list(found.table), found.repeats.shape
        (['importance', 'std'], (4, 2))
    """

    repeats: pd.DataFrame
    baseline: float
    measure: Measure

    @property
    def table(self) -> pd.DataFrame:
        """One row a feature: `importance`, the mean over the shuffles, and their standard deviation `std`."""
        values = self.repeats.to_numpy()
        return pd.DataFrame({"importance": values.mean(axis=1), "std": values.std(axis=1)}, self.repeats.index)

    def plot(self, top: int = 20) -> Figure:
        """A bar for each of the `top` features, with a point for each shuffle."""
        from torchpipes.figures import BLUE, GREY, Figure, literal

        if top < 1:
            raise ParamError(f"top is the number of features to show, got {top}.")
        shown = self.repeats.head(top)
        figure = Figure((6.5, 1.3 + 0.3 * len(shown)), layout="constrained")
        change = "rise" if self.measure.minimize else "fall"
        axes = figure.add_subplot(xlabel=f"{change} in {literal(self.measure.id)} from {self.baseline:.3g}")
        axes.barh(range(len(shown)), shown.mean(axis=1), color=BLUE, alpha=0.45)
        axes.plot(shown.to_numpy(), range(len(shown)), ".", color=BLUE)
        axes.axvline(0, color=GREY, linewidth=1)
        labels = [name if len(name) <= _MAX_LABEL else f"{name[:22]}...{name[-15:]}" for name in shown.index]
        axes.set_yticks(range(len(shown)), list(map(literal, labels)))
        axes.set_ylim(len(shown) - 0.5, -0.5)
        return figure

    def __repr__(self) -> str:
        return f"<ImportanceResult: {self.measure.id}={self.baseline:.4g}>\n{self.table.to_string(max_rows=20)}"


class _Options(params.Params):
    n_repeats: PositiveInt


@torch_defaults()
def permutation_importance(
    learner: Learner,
    task: Task,
    measure: Any = None,
    *,
    row_ids: RowIds | None = None,
    features: Iterable[str] | Mapping[str, Iterable[str]] | None = None,
    n_repeats: int = 5,
    seed: int | None = None,
    n_jobs: int = 1,
) -> ImportanceResult:
    """Shuffle each of a task's columns in turn, before all preprocessing, and score a trained learner.

    Args:
        learner: A trained learner.
        task: The data, with their target.
        measure: A measure, its key or a metric function. By default, the task's.
        row_ids: The rows to score on, best held-out ones. By default, all.
        features: Names, or named groups of columns that are shuffled together. By default, each feature.
        n_repeats: How often each is shuffled.
        seed, n_jobs: As for `resample`.

    Returns:
        How much worse the score gets for each feature, as a table and a plot.

    Example:
        >>> learner = tp.lrn("classif.mlp", epochs=1).train(tp.tsk("iris"))
        >>> len(tp.permutation_importance(learner, tp.tsk("iris"), n_repeats=1).table)
        4
    """
    from sklearn import dummy, inspection

    if not isinstance(learner, Learner):
        raise ParamError(f"Expected a trained learner, got {type(learner).__name__}. An estimator has it as learner_.")
    require_task(task)
    if isinstance(options := check_values(_Options, {"n_repeats": n_repeats}, "permutation_importance"), ParamError):
        raise options
    task, [chosen, *others] = task.filter(row_ids), measures_or_default(measure, type(task).default_measure)
    if others or chosen.minimize is None:
        raise ParamError("Importance needs one measure, with a direction: as_measure(metric, minimize=True) or False.")
    if not np.isfinite(baseline := learner.predict(task).score(chosen)):
        raise DataError(f"{chosen.id} is {baseline} on these rows, so no change in it can be measured.")
    groups = _groups(task, features)
    # scikit-learn shuffles row numbers in the features' place, so no column is converted or copied.
    rows = np.arange(task.nrow, dtype=np.min_scalar_type(task.nrow))
    found = inspection.permutation_importance(
        dummy.DummyRegressor(),
        np.broadcast_to(rows[:, None], (task.nrow, len(groups))),
        None,
        scoring=partial(_score, learner, task, list(groups.values()), chosen),
        n_repeats=options.n_repeats,
        n_jobs=worker_count(n_jobs),
        random_state=checked_seed(seed) % 2**32,
    )
    repeats = pd.DataFrame(found.importances, pd.Index(list(groups), name="feature")).rename_axis(columns="repeat")
    return ImportanceResult(repeats.take(np.argsort(-found.importances_mean, kind="stable")), baseline, chosen)


def _groups(task: Task, features: Iterable[str] | Mapping[str, Iterable[str]] | None) -> dict[str, Task]:
    if not isinstance(features, Mapping):
        features = {
            name: [name] for name in as_names(task.feature_names if features is None else features, task.columns)
        }
    if not features:
        raise DataError("There is no feature to shuffle.")
    return {str(label): task.select(names) for label, names in features.items()}


def _score(learner: Learner, task: Task, groups: list[Task], measure: Measure, _: Any, rows: Array, __: None) -> float:
    """A score that is higher where better, with each group's rows in the order of its column of `rows`."""
    columns = dict(task.columns)
    for moved in np.flatnonzero((rows != np.arange(task.nrow, dtype=rows.dtype)[:, None]).any(axis=0)):
        columns.update(groups[moved].take(rows[:, moved].astype(np.intp)).columns)
    with unknown_labels(warn=False):  # the baseline has warned
        score = learner.predict(task.with_columns(columns)).score(measure)
    return -score if measure.minimize else score
