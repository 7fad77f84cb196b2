"""The search loop: candidates are asked in batches, so that they and their folds train as stacks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchpipes.data.measures import Measure
from torchpipes.data.splits import Split
from torchpipes.data.task import Task
from torchpipes.errors import GraphError, ParamError, ShapeError, TrainingError
from torchpipes.evaluation.space import SearchSpace
from torchpipes.evaluation.study import Record, Study
from torchpipes.learners.fits import Fit, error_text, requests_for
from torchpipes.learners.runner import Runner

_FEWEST_TO_PRUNE = 4


@dataclass(eq=False)
class Search:
    """One process's part in a search. The first measure is the one to optimise."""

    study: Study
    space: SearchSpace
    task: Task
    splits: list[Split]
    measures: list[Measure]
    seed: int
    runner: Runner
    prunes: bool
    first_error: Exception | None = None
    _fits: dict[int, dict[int, Fit]] = field(default_factory=dict)  # by candidate and split

    def run(self, n_evals: int | None, timeout: float | None, batch_size: int) -> None:
        """Evaluate candidates until the study has `n_evals` of them, the grid is done, or the time is up."""
        budget = min(n_evals or math.inf, len(self.study.grid) or math.inf)
        deadline = time.monotonic() + (timeout or math.inf)
        count = batch_size if timeout is None else 1  # a batch is not cut short, so its time is found out first
        total = None if budget == math.inf else int(budget)
        with self.runner.bar("tuning", total, "candidate", len(self.study.finished())) as self._bar:
            while batch := self.study.ask(count, n_evals or math.inf):
                start = time.monotonic()
                self._evaluate(batch)
                now = time.monotonic()
                if now >= deadline:
                    break
                if timeout is not None:
                    fitting = len(batch) * (deadline - now) / max(now - start, 1e-3)
                    count = max(int(min(batch_size, 4 * count, fitting)), 1)

    def _evaluate(self, batch: list[Record]) -> None:
        n_splits = len(self.splits)
        n_first = math.ceil(n_splits / 3) if self.prunes else n_splits
        self._fits = {record.number: {} for record in batch}
        self._run_splits(batch, range(n_first))
        if self.prunes:
            self._prune(_running(batch), n_first)
            self._run_splits(_running(batch), range(n_first, n_splits))

    def _run_splits(self, batch: list[Record], numbers: range) -> None:
        places, requests = [], []
        for record in batch:
            try:
                learner = self.space.learner_with(self.space.values(record.codes))
            except ParamError as error:
                self._fail(record, Fit.failed(error, was_started=False))
                continue
            places += [(record, number) for number in numbers]
            requests += requests_for(learner, self.task, self.splits, self.seed)[numbers.start : numbers.stop]
        for position, fit in self.runner.as_finished(requests):
            record, number = places[position]
            self._fits[record.number][number] = fit
            if len(self._fits[record.number]) == numbers.stop:
                self._score(record, numbers)

    def _score(self, record: Record, numbers: range) -> None:
        fits = [self._fits[record.number][number] for number in range(numbers.stop)]
        record.seconds = sum(fit.seconds for fit in fits)
        record.step = " | ".join(dict.fromkeys(fit.step for fit in fits if fit.step))
        for fit in fits[numbers.start :]:
            if (scores := self._scores_of(fit)) is None:
                self._fail(record, fit)
                return
            for id, score in scores.items():
                record.scores.setdefault(id, []).append(score)
            fit.prediction = None
        if len(fits) == len(self.splits):
            best_epochs = [fit.best_epoch for fit in fits if fit.best_epoch is not None]
            record.best_epoch = round(float(np.mean(best_epochs))) if best_epochs else None
            self._finish(record, "complete")

    def _scores_of(self, fit: Fit) -> dict[str, float] | None:
        """A fit's scores, or None after giving it the error."""
        if fit.prediction is None:
            return None
        try:
            scores = {measure.id: measure.score(fit.prediction) for measure in self.measures}
            if math.isnan(scores[self.measures[0].id]):
                raise TrainingError(f"{self.measures[0].id} is NaN on a split.")
        except Exception as error:
            fit.error = error
            return None
        return scores

    def _prune(self, batch: list[Record], n_splits: int) -> None:
        """Stop the candidates that are worse on the first splits than the median of all so far."""
        measure = self.measures[0]

        def loss(record: Record) -> float:
            return float(np.mean(record.scores[measure.id][:n_splits])) * (1 if measure.minimize else -1)

        earlier = [record for record in self.study.finished() if record.status in ("complete", "pruned")]
        losses = [loss(record) for record in (*earlier, *batch)]
        for record in batch if len(losses) >= _FEWEST_TO_PRUNE else ():
            if loss(record) > np.median(losses):
                self._finish(record, "pruned")

    def _fail(self, record: Record, fit: Fit) -> None:
        self.first_error = self.first_error or fit.error
        record.error = error_text(fit.error)
        is_impossible = not fit.was_started and isinstance(fit.error, ShapeError | ParamError | GraphError)
        self._finish(record, "rejected" if is_impossible else "failed")

    def _finish(self, record: Record, status: str) -> None:
        record.status = status
        self.study.tell(record, mean_score(record, self.measures[0].id))
        self._bar.update()


def mean_score(record: Record, measure_id: str) -> float:
    """A candidate's mean over all splits, or NaN if it did not finish them."""
    return float(np.mean(record.scores[measure_id])) if record.status == "complete" else math.nan


def _running(batch: Sequence[Record]) -> list[Record]:
    return [record for record in batch if record.status == "running"]
