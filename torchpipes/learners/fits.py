"""Training a learner on one split and predicting its test rows, for many splits: alone, or as stacks."""

import pickle
import time
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cloudpickle
import numpy as np

from torchpipes.data.inner_splits import in_parts
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import Split
from torchpipes.data.task import Task
from torchpipes.data.unknown_labels import unknown_labels
from torchpipes.errors import DataError, TrainingError
from torchpipes.learners.learner import Learner, Trained, model_op
from torchpipes.learners.wrapper import Wrapper, own_seed
from torchpipes.params import ParamVals
from torchpipes.training.job import Job
from torchpipes.training.loop import Interrupted, run_jobs
from torchpipes.training.stackable import stack_key

NO_PARTNER = "no other fit has the same structure"
_HELD_OUT_PARTS = 4


class Prepared(NamedTuple):
    """A request's own learner, with all done but the loop."""

    learner: Learner
    job: Job
    trained: Trained


@dataclass(frozen=True, eq=False)
class Request:
    """A fit to be made. `seed` is for a learner that has none of its own.

    With `is_held_out`, test rows that pick the best epoch get a `HeldOutPrediction`, and not that epoch's.
    """

    learner: Learner
    task: Task
    split: Split
    seed: int
    is_held_out: bool = False

    def own_learner(self, is_quiet: bool) -> Learner:
        """An untrained copy of the learner, set up for this split."""
        learner = self.learner.untrained()
        values = learner.param_set.values
        if own_seed(learner) is None:
            values["seed"] = self.seed
        if is_quiet and "progress" in learner.param_set and "progress" not in values:
            values["progress"] = False
        if validates_on_test(learner):
            values["validate"] = self.task.filter(self.split.test)
        elif isinstance(fixed := values.get("validate"), Task) and fixed.overlaps(self.task.filter(self.split.test)):
            raise DataError("The validation task has test rows of this split. Pass a share, or rows of its own.")
        return learner

    def prepare(self, is_quiet: bool) -> Prepared:
        learner, parts = self.own_learner(is_quiet), tuple[int, ...]()
        if self.is_held_out and validates_on_test(self.learner) and learner.param_set["restore_best_weights"]:
            learner.validate, parts = in_parts(learner.validate, _HELD_OUT_PARTS)
        job, trained = learner.prepare(self.task, self.split.train)
        if validates_on_test(self.learner):  # the job has the rows now, and a model must not keep them
            learner.validate = model_op(trained.graph).param_set["validate"] = "test"
        return Prepared(learner, replace(job, valid_parts=parts), trained)


@dataclass(eq=False)
class Fit:
    """What came of a request: a prediction for its test rows, or an error."""

    prediction: Prediction | None = None
    learner: Learner | None = None
    error: Exception | None = None
    was_started: bool = True  # else the error was found before training
    best_epoch: int | None = None
    step: str = ""
    seconds: float = 0.0

    @classmethod
    def failed(cls, error: Exception, was_started: bool = True) -> "Fit":
        traceback.clear_frames(error.__traceback__)  # they hold the fit's tensors
        return cls(error=error, was_started=was_started)


@dataclass(eq=False)
class Bundle:
    """Requests that one worker runs, as a stack if there are several."""

    requests: dict[int, Request]
    why_alone: str = ""
    prepared: dict[int, Prepared] = field(default_factory=dict)

    def run(self, keeps_models: bool, is_quiet: bool) -> dict[int, Fit]:
        """A fit for each request, under the same number."""
        start, fits = time.perf_counter(), {}
        for number, outcome in self._train(is_quiet):
            fit = outcome if isinstance(outcome, Fit) else self._tested(outcome, self.requests[number])
            fit.learner = fit.learner if keeps_models else None
            fits[number] = fit
        for fit in fits.values():
            fit.seconds = (time.perf_counter() - start) / len(fits)
        return fits

    def run_in_worker(self, keeps_models: bool) -> dict[int, Fit]:
        """`run`, with errors that survive the way back."""
        fits = self.run(keeps_models, is_quiet=True)
        for fit in fits.values():
            try:
                pickle.loads(cloudpickle.dumps(fit.error))
            except Exception:
                fit.error = TrainingError(error_text(fit.error))
        return fits

    def _train(self, is_quiet: bool) -> Iterator[tuple[int, Learner | Fit]]:
        # The bundle was planned from one fold of each learner; another fold may still differ in its widths.
        stacks: dict[Hashable, dict[int, Prepared]] = {}
        for number, request in self.requests.items():
            is_wrapper = isinstance(request.learner, Wrapper)
            try:
                if is_wrapper:
                    yield number, request.own_learner(is_quiet).train(request.task, request.split.train)
                    continue
                prepared = self.prepared.pop(number, None) or request.prepare(is_quiet)
                key = stack_key(prepared.job) if len(self.requests) > 1 else None
                stacks.setdefault(key, {})[number] = prepared
            except Exception as error:
                yield number, Fit.failed(error, was_started=is_wrapper)
        for stack in stacks.values():
            if len(stack) == 1 and len(stacks) > 1:
                self.why_alone = NO_PARTNER
            yield from zip(stack, _run_stack(list(stack.values())), strict=True)

    def _tested(self, learner: Learner, request: Request) -> Fit:
        step, prediction = "", None
        if not isinstance(learner, Wrapper):
            step, prediction, learner.model.held_out = learner.model.step, learner.model.held_out, None
        try:
            with unknown_labels(warn=False):
                prediction = prediction or learner.predict(request.task, request.split.test)
        except Exception as error:
            return Fit.failed(error)
        if self.why_alone and not step.startswith("stacked"):
            step = "; ".join(filter(None, [f"one by one: {self.why_alone}", step]))
        return Fit(prediction, learner, best_epoch=learner.internal_tuned_values.get("epochs"), step=step)


def _run_stack(stack: Sequence[Prepared]) -> Iterable[Learner | Fit]:
    first, *others = (prepared.job for prepared in stack)
    # They advance together, so one bar stands for all.
    others = [replace(job, settings=ParamVals({**job.settings, "progress": False})) for job in others]
    try:
        results = run_jobs([first, *others])
    except Interrupted:  # which says that the learner has the model so far
        raise KeyboardInterrupt from None
    except Exception as error:
        return [Fit.failed(error) for _ in stack]
    for (learner, _, trained), result in zip(stack, results, strict=True):
        if not isinstance(result, Exception):
            learner._adopt(trained, result)
    return [
        Fit.failed(result) if isinstance(result, Exception) else prepared.learner
        for prepared, result in zip(stack, results, strict=True)
    ]


def requests_for(learner: Learner, task: Task, splits: Sequence[Split], seed: int) -> list[Request]:
    """One request a split. A split's seed is the same for every learner."""
    return [Request(learner, task, split, derived_seed(seed, number)) for number, split in enumerate(splits)]


def derived_seed(*numbers: int) -> int:
    """A seed that is independent of those for other numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def validates_on_test(learner: Learner) -> bool:
    """Whether a network asks for the test rows. Inside a wrapper, "test" means the wrapper's own splits."""
    return not isinstance(learner, Wrapper) and learner.validate == "test"


def error_text(error: Exception | None) -> str | None:
    """An error as it appears in a table."""
    return None if error is None else " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
