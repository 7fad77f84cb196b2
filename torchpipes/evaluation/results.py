"""The results of `resample` and `benchmark`. A failed fit has the score NaN, and so has every mean over it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import pandas as pd

from torchpipes.data.measures import Measure, as_measures
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import Split
from torchpipes.errors import ParamError, listing
from torchpipes.learners.fits import Fit, error_text
from torchpipes.learners.learner import Learner

if TYPE_CHECKING:
    from torchpipes.figures import Figure

_OWN_COLUMNS = ("task", "learner", "iteration", "status", "n_splits", "n_failed", "seconds", "step", "error")


@dataclass(frozen=True, eq=False, repr=False)
class ResampleResult:
    """One learner's fits on the splits of one task.

    Attributes:
        splits: The training and test rows of each fit.
        seed: Passing it to `resample` repeats the run.

    Example:
        >>> result: tp.ResampleResult = tp.resample(tp.tsk("iris"), tp.lrn("classif.mlp", epochs=1), "holdout")
        >>> list(result.aggregate(["classif.acc", "classif.logloss"]))
        ['classif.acc', 'classif.logloss']
    """

    task_id: str
    learner_id: str
    splits: list[Split]
    _fits: list[Fit]
    seed: int
    _default_measure: Any

    @property
    def predictions(self) -> list[Prediction | None]:
        """The prediction for each split's test rows, or None where the fit failed."""
        return [fit.prediction for fit in self._fits]

    @property
    def learners(self) -> list[Learner | None]:
        """The trained learner of each split, or None where the fit failed."""
        if any(fit.learner is None and fit.error is None for fit in self._fits):
            raise ParamError("The trained learners were not kept. Pass store_models=True.")
        return [fit.learner for fit in self._fits]

    @property
    def errors(self) -> dict[int, Exception]:
        """The exception of each failed fit, by iteration."""
        return {number: fit.error for number, fit in enumerate(self._fits) if fit.error is not None}

    def score(self, measures: Any = None) -> pd.DataFrame:
        """One row a split: `iteration`, each measure, `seconds`, `step` (stacked, or why not) and `error`."""
        chosen = self._measures(measures)
        return pd.DataFrame(
            {
                "iteration": number,
                **{one.id: math.nan if fit.prediction is None else one.score(fit.prediction) for one in chosen},
                "seconds": fit.seconds,
                "step": fit.step,
                "error": error_text(fit.error),
            }
            for number, fit in enumerate(self._fits)
        )

    @overload
    def aggregate(self, measures: str | Measure | Callable[..., Any] | None = None) -> float: ...
    @overload
    def aggregate(self, measures: list[Any] | tuple[Any, ...]) -> dict[str, float]: ...
    def aggregate(self, measures: Any = None) -> float | dict[str, float]:
        """The mean score over the splits, which is NaN if one failed. A list of measures gives a dict by id."""
        chosen = self._measures(measures)
        scores = self.score(chosen)
        means = {one.id: float(scores[one.id].mean(skipna=False)) for one in chosen}
        return means if isinstance(measures, list | tuple) else means[chosen[0].id]

    def plot(self, measure: Any = None) -> Figure:
        """The score of each split, and their mean."""
        return BenchmarkResult([self]).plot(measure)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        lines = [f"<ResampleResult: {self.learner_id} on {self.task_id}, {len(self)} splits, seed {self.seed}>"]
        lines += [f"  {step}" for step in dict.fromkeys(fit.step for fit in self._fits) if step]
        lines += [f"  iteration {number} failed: {error_text(error)}" for number, error in self.errors.items()]
        return "\n".join(lines)

    def _measures(self, measures: Any) -> list[Measure]:
        return measures_as_columns(measures, self._default_measure)


@dataclass(frozen=True, eq=False, repr=False)
class BenchmarkResult:
    """A `ResampleResult` for each task and learner, in `results` or as `benchmark[task id, learner id]`.

    Example:
        >>> result: tp.BenchmarkResult = tp.benchmark(tp.tsk("iris"), tp.lrn("classif.mlp", epochs=1), "holdout")
        >>> len(result["iris", "classif.mlp"].predictions)
        1
    """

    results: list[ResampleResult]

    def score(self, measures: Any = None) -> pd.DataFrame:
        """One row a fit: `task` and `learner`, and the columns of `ResampleResult.score`."""
        tables = {(result.task_id, result.learner_id): result.score(measures) for result in self.results}
        return pd.concat(tables, names=["task", "learner", None]).reset_index([0, 1]).reset_index(drop=True)

    def aggregate(self, measures: Any = None) -> pd.DataFrame:
        """One row for each task and learner: the mean of each measure, and `n_failed`."""
        return pd.DataFrame(
            {
                "task": result.task_id,
                "learner": result.learner_id,
                **result.aggregate(result._measures(measures)),
                "n_failed": len(result.errors),
            }
            for result in self.results
        )

    def plot(self, measure: Any = None) -> Figure:
        """A panel for each task, with each learner's scores and their mean."""
        from torchpipes.evaluation.plots import plot_scores

        panels: dict[tuple[str, str], dict[str, pd.Series[float]]] = {}
        for result in self.results:
            chosen = result._measures(measure)[0]
            panels.setdefault((result.task_id, chosen.id), {})[result.learner_id] = result.score(chosen)[chosen.id]
        return plot_scores(panels)

    def __getitem__(self, ids: tuple[str, str]) -> ResampleResult:
        by_ids = {(result.task_id, result.learner_id): result for result in self.results}
        if ids not in by_ids:
            raise ParamError(f"There is no result for {ids!r}. Available: {listing(by_ids)}.")
        return by_ids[ids]

    def __repr__(self) -> str:
        return "\n".join(["<BenchmarkResult>", *map(repr, self.results)])


def measures_or_default(measures: Any, default: Any) -> list[Measure]:
    """The given measures, or else the task's."""
    if not (measures or default):
        raise ParamError("This kind of task has no default measure. Pass one, or a function.")
    return as_measures(measures or default)


def measures_as_columns(measures: Any, default: Any) -> list[Measure]:
    """`measures_or_default` for a table of results, whose own columns must not replace a score."""
    chosen = measures_or_default(measures, default)
    if taken := [one.id for one in chosen if one.id in _OWN_COLUMNS]:
        raise ParamError(f"The results have a column {taken[0]!r} already. Pass as_measure(metric, id=...).")
    return chosen


def report_failures(fits: Sequence[Fit]) -> None:
    """Warn of failed fits. If there are no others, nothing is lost by raising."""
    errors = [fit.error for fit in fits if fit.error is not None]
    if len(errors) == len(fits):
        raise errors[0]
    if errors:
        message = (
            f"{len(errors)} of {len(fits)} fits failed, so their means are NaN. The first: {error_text(errors[0])}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
