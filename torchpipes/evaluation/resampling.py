"""`resample` and `benchmark`."""

from collections.abc import Iterable
from itertools import islice, product
from typing import Any

from torchpipes.data.splits import Resampling, Split
from torchpipes.data.task import Task, require_task
from torchpipes.errors import ParamError, listing
from torchpipes.evaluation.results import BenchmarkResult, ResampleResult, report_failures
from torchpipes.learners.conversion import to_learner
from torchpipes.learners.fits import requests_for
from torchpipes.learners.runner import Runner
from torchpipes.params.tuning import refuse_tokens
from torchpipes.registry.lookups import rsmp
from torchpipes.runtime.randomness import settle_seed


def resample(
    task: Task,
    learner: Any,
    resampling: Resampling | str,
    *,
    seed: int | None = None,
    n_jobs: int = 1,
    stack: bool = True,
    store_models: bool = False,
    progress: bool | None = None,
) -> ResampleResult:
    """Train a copy of the learner on each split, and predict its test rows.

    Args:
        task: The rows to split.
        learner: A learner or its key, a graph that ends in a model op, or a scikit-learn estimator.
        resampling: The way to split, such as `rsmp("cv", folds=5)`, or its key.
        seed: Fixes the splits, and gives each fit a seed unless the learner has one.
        n_jobs: The number of joblib workers; -1 takes all.
        stack: Train fits of the same structure as one model, where that pays.
        store_models: Keep the trained learners, as `result.learners`.
        progress: By default a bar on long runs in a terminal or notebook.

    Returns:
        The predictions and scores of all splits. A fit that fails has its error there, and the score NaN.

    Example:
        >>> result = tp.resample(tp.tsk("iris"), tp.lrn("classif.mlp", epochs=1), tp.rsmp("cv", folds=3))
        >>> result.score("classif.acc")["iteration"].tolist()
        [0, 1, 2]
    """
    require_task(task)
    [result] = _resample_all([task], [learner], resampling, seed, Runner(n_jobs, stack, progress, store_models))
    return result


def benchmark(
    tasks: Task | Iterable[Task],
    learners: Any,
    resampling: Resampling | str,
    *,
    seed: int | None = None,
    n_jobs: int = 1,
    stack: bool = True,
    store_models: bool = False,
    progress: bool | None = None,
) -> BenchmarkResult:
    """Resample each learner on each task, all learners on the same splits.

    Args:
        tasks, learners: One or a list of each, with distinct ids.
        resampling, seed, n_jobs, stack, store_models, progress: As for `resample`.

    Returns:
        A `ResampleResult` for each task and learner, with tables of all their scores.

    Example:
        >>> learners = tp.lrns(["classif.mlp", "classif.torch_featureless"], epochs=1)
        >>> tp.benchmark(tp.tsk("iris"), learners, "holdout").aggregate()["learner"].tolist()
        ['classif.mlp', 'classif.torch_featureless']
    """
    runner = Runner(n_jobs, stack, progress, store_models)
    return BenchmarkResult(_resample_all(_listed(tasks), _listed(learners), resampling, seed, runner))


def checked_seed(seed: Any) -> int:
    """The given seed, or a new one for None."""
    if seed is not None and not (hasattr(seed, "__index__") and seed >= 0):
        raise ParamError(f"seed must be an integer from 0, or None, got {seed!r}.")
    return settle_seed(None if seed is None else int(seed))


def splits_of(task: Task, resampling: Resampling | str, seed: int) -> list[Split]:
    """The splits of a resampling or its key."""
    require_task(task)
    return rsmp(resampling).split(task, seed)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) or hasattr(given, "__next__") else [given]


def _resample_all(
    tasks: list[Task], given: list[Any], resampling: Resampling | str, seed: int | None, runner: Runner
) -> list[ResampleResult]:
    seed, learners = checked_seed(seed), [to_learner(one) for one in given]
    splits = [splits_of(task, resampling, seed) for task in tasks]
    for kind, ids in (("tasks", [task.id for task in tasks]), ("learners", [one.id for one in learners])):
        if not ids or len(set(ids)) < len(ids):
            raise ParamError(
                f"The {kind} need distinct ids, and there must be one at least, got {listing(ids)}. Pass id=."
            )
    for learner in learners:
        refuse_tokens(learner.param_set.values, learner.id)
    cells = list(product(zip(tasks, splits, strict=True), learners))
    requests = [one for (task, own), learner in cells for one in requests_for(learner, task, own, seed)]
    fits = runner.run(requests, "resampling")
    report_failures(fits)
    remaining = iter(fits)
    return [
        ResampleResult(task.id, learner.id, own, list(islice(remaining, len(own))), seed, type(task).default_measure)
        for (task, own), learner in cells
    ]
