"""`tune`, and its result."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pandas as pd
import pydantic
from pydantic import PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.data.measures import Measure
from torchpipes.data.splits import Resampling
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, TrainingError
from torchpipes.evaluation.identity import SearchIdentity
from torchpipes.evaluation.resampling import checked_seed, splits_of
from torchpipes.evaluation.results import measures_as_columns
from torchpipes.evaluation.space import SearchSpace
from torchpipes.learners.conversion import to_learner
from torchpipes.learners.learner import Learner
from torchpipes.learners.runner import Runner
from torchpipes.params.schema import check_values, format_values
from torchpipes.params.tuning import TuneToken
from torchpipes.pipeops.model import SetCallbacks
from torchpipes.runtime.defaults import torch_defaults

if TYPE_CHECKING:
    from torchpipes.evaluation.study import Record
    from torchpipes.figures import Figure

_VALIDATION_SHARE = 0.2
_BATCH_SIZES = {"random": 32, "grid": 32, "tpe": 8}  # TPE learns only between batches


class SearchOptions(params.Params):
    n_evals: PositiveInt | None = None
    timeout: PositiveFloat | None = None
    method: Literal["random", "grid", "tpe"] = "random"
    resolution: Annotated[int, pydantic.Field(ge=2)] = 5
    batch_size: PositiveInt | None = None
    prune: bool = False
    n_jobs: int = 1
    stack: bool = True
    progress: bool | None = None

    @pydantic.model_validator(mode="after")
    def _has_an_end(self) -> Any:
        if self.method != "grid" and self.n_evals is None and self.timeout is None:
            raise ValueError("the search needs a budget: pass n_evals, or timeout in seconds")
        return self


@dataclass(frozen=True, eq=False, repr=False)
class TuneResult:
    """The outcome of a search.

    Attributes:
        best_params, best_score: The best candidate's values, and its mean score.
        learner: An untrained learner with those values.
        archive: One row a candidate: its values, each measure's mean, `status`, `n_splits`, `seconds`, `step`, `error`.
        tokens: The searched parameters, with their ranges.

    Example:
        >>> learner = tp.lrn("classif.mlp", epochs=1, opt__lr=tp.to_tune(1e-4, 0.1, logscale=True))
        >>> result: tp.TuneResult = tp.tune(tp.tsk("iris"), learner, "holdout", n_evals=2)
        >>> result.archive["status"].tolist()
        ['complete', 'complete']
    """

    best_params: dict[str, Any]
    best_score: float
    learner: Learner
    archive: pd.DataFrame
    measure: Measure
    seed: int
    tokens: dict[str, TuneToken]

    def plot(self) -> Figure:
        """The scores in the order of the search, and against each parameter."""
        from torchpipes.evaluation.plots import plot_search

        return plot_search(self.archive, self.tokens, self.measure.id, bool(self.measure.minimize))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.archive["status"].value_counts().items())
        return f"<TuneResult: {counts}>\n  {self.measure.id}={self.best_score:.4g} at {format_values(self.best_params)}"


@torch_defaults()
def tune(
    task: Task,
    learner: Any,
    resampling: Resampling | str,
    measures: Any = None,
    *,
    n_evals: int | None = None,
    timeout: float | None = None,
    method: Literal["random", "grid", "tpe"] = "random",
    resolution: int = 5,
    batch_size: int | None = None,
    prune: bool = False,
    storage: str | Path | None = None,
    seed: int | None = None,
    n_jobs: int = 1,
    stack: bool = True,
    progress: bool | None = None,
) -> TuneResult:
    """Search the learner's `to_tune` parameters for the best resampled score. All candidates get the same splits.

    Args:
        task, learner, resampling: As for `resample`. A preset without `to_tune` values brings its own search space.
        measures: The measure to optimise, or a list in which it comes first. By default, the task's.
        n_evals, timeout: The number of candidates, and the seconds after which no more are started.
        method: Random search, a grid, or Optuna's tree-structured Parzen estimator.
        resolution: The number of values that a grid takes from each range.
        batch_size: Candidates that are drawn and trained together. By default 32, or 8 for TPE.
        prune: After a third of the splits, drop the candidates that are worse than the median.
        storage: The path of an SQLite file, or a database URL. The same call continues or joins that search.
        seed, n_jobs, stack, progress: As for `resample`. With a storage, the seed is 0 by default.

    Returns:
        The best values, a learner that has them, and a table of all candidates.

    Example:
        >>> learner = tp.lrn("classif.mlp", epochs=1, opt__lr=tp.to_tune(1e-4, 0.1, logscale=True))
        >>> list(tp.tune(tp.tsk("iris"), learner, "holdout", n_evals=2).best_params)
        ['opt.lr']
    """
    given = {name: value for name, value in locals().items() if name in SearchOptions.model_fields}
    from torchpipes.evaluation.search import Search
    from torchpipes.evaluation.storage import opened
    from torchpipes.evaluation.study import Study

    options = check_values(SearchOptions, given, "tune")
    if isinstance(options, ParamError):
        raise options
    seed = checked_seed(0 if seed is None and storage is not None else seed)
    space, splits = SearchSpace(to_learner(learner)), splits_of(task, resampling, seed)
    chosen = _checked_measures(measures, task)
    if prune and len(splits) < 2:
        raise ParamError('Pruning happens between splits, so it needs several, as from rsmp("cv", folds=3).')
    identity = SearchIdentity(
        data={"task": task, "splits": list(map(tuple, splits)), "method": (method, resolution), "seed": seed},
        code={"learner": space.learner, "measures": chosen},
    )
    with opened(storage, bool(chosen[0].minimize), identity) as store:
        study = Study(store, space, method, resolution, seed)
        search = Search(study, space, task, splits, chosen, seed, Runner(n_jobs, stack, progress), prune)
        search.run(options.n_evals, options.timeout, options.batch_size or _BATCH_SIZES[method])
        records = study.finished()
    _report_failures(records, search.first_error)
    return _result(records, space, chosen, seed)


def _checked_measures(measures: Any, task: Task) -> list[Measure]:
    chosen = measures_as_columns(measures, type(task).default_measure)
    for measure in chosen:
        measure.check_task(task)
    if chosen[0].minimize is None:
        raise ParamError(
            f"Tuning needs a direction for {chosen[0].id}: pass as_measure(metric, minimize=True) or False."
        )
    return chosen


def _report_failures(records: list[Record], first_error: Exception | None) -> None:
    if not any(record.status == "complete" for record in records):
        first = next((record.error for record in records if record.error), None)
        raise TrainingError(
            f"None of the {len(records)} candidates finished. The first error: {first}"
        ) from first_error
    if errors := [record.error for record in records if record.status == "failed"]:
        message = f"{len(errors)} of {len(records)} candidates failed; see the archive. The first: {errors[0]}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _follows_validation(learner: Learner) -> bool:
    ops = [op for op in learner.graph.pipeops.values() if isinstance(op, SetCallbacks)]
    calibrates = learner.param_set.get_values().get("calibrate", False)
    return calibrates or any(callback.needs_validation for op in ops for callback in op.callbacks)


def _result(records: list[Record], space: SearchSpace, measures: list[Measure], seed: int) -> TuneResult:
    from torchpipes.evaluation.search import mean_score

    values = [space.values(record.codes) for record in records]
    for record, own in zip(records, values, strict=True):
        if space.stops_early and record.best_epoch is not None:
            own[space.epochs_name] = record.best_epoch
    names = dict.fromkeys([*space.tokens, *(name for own in values for name in own)])
    rows = [
        {
            **{name: own.get(name) for name in names},
            **{measure.id: mean_score(record, measure.id) for measure in measures},
            "status": record.status,
            "n_splits": len(record.scores.get(measures[0].id, [])),
            "seconds": record.seconds,
            "step": record.step,
            "error": record.error,
        }
        for record, own in zip(records, values, strict=True)
    ]
    archive = pd.DataFrame(rows, pd.Index([record.number for record in records], name="candidate"))
    scores = archive[measures[0].id]
    best = int(scores.argmin() if measures[0].minimize else scores.argmax())
    learner = space.learner_with(values[best])
    if space.stops_early:  # the epochs are known now, so all rows can train, unless a schedule or the like needs some
        if not _follows_validation(learner):
            learner.configure(validate=None, patience=0, measures_valid=())
        elif learner.validate == "test":
            learner.configure(validate=_VALIDATION_SHARE)
    return TuneResult(values[best], float(scores.iloc[best]), learner, archive, measures[0], seed, space.tokens)
