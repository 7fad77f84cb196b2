"""Training a learner on one split and predicting its test rows, for many splits: alone, or as stacks."""

import pickle
import time
import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import cloudpickle
import numpy as np

from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import Split
from torchpipes.data.task import Task
from torchpipes.data.unknown_labels import unknown_labels
from torchpipes.errors import DataError, TrainingError
from torchpipes.learners.learner import Learner, Prepared, train_together
from torchpipes.params import ParamVals
from torchpipes.training.fitted import FittedNetwork
from torchpipes.training.loop import Interrupted
from torchpipes.training.stackable import stack_key

NO_PARTNER = "no other fit has the same structure"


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

    def prepare(self, is_quiet: bool) -> Prepared:
        """The fit of an untrained copy of the learner."""
        learner = self.learner.untrained()
        values = learner.param_set.values
        if learner.own_seed is None:
            values["seed"] = self.seed
        if is_quiet and "progress" in learner.param_set and "progress" not in values:
            values["progress"] = False
        if isinstance(fixed := values.get("validate"), Task) and fixed.overlaps(self.task.filter(self.split.test)):
            raise DataError("The validation task has test rows of this split. Pass a share, or rows of its own.")
        return learner.prepare_split(self.task, self.split, self.is_held_out)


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
        # The bundle was planned from one fold of each learner; another fold may still differ in its widths.
        stacks: dict[Hashable, dict[int, Prepared]] = {}
        for number, request in self.requests.items():
            try:
                prepared = self.prepared.pop(number, None) or request.prepare(is_quiet)
                key = stack_key(prepared.job) if prepared.job and len(self.requests) > 1 else number
                stacks.setdefault(key, {})[number] = prepared
            except Exception as error:
                fits[number] = Fit.failed(error, was_started=False)
        for stack in stacks.values():
            if len(stack) == 1 and len(stacks) > 1:
                self.why_alone = NO_PARTNER
            for (number, prepared), result in zip(stack.items(), _trained(list(stack.values())), strict=True):
                fits[number] = self._tested(prepared.learner, result, self.requests[number])
        for fit in fits.values():
            fit.seconds = (time.perf_counter() - start) / len(fits)
            fit.learner = fit.learner if keeps_models else None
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

    def _tested(self, learner: Learner, result: FittedNetwork | Exception | None, request: Request) -> Fit:
        if isinstance(result, Exception):
            return Fit.failed(result)
        step, prediction = "", None
        if result is not None:
            step, prediction, result.held_out = result.step, result.held_out, None
        try:
            with unknown_labels(warn=False):
                prediction = prediction or learner.predict(request.task, request.split.test)
        except Exception as error:
            return Fit.failed(error)
        if self.why_alone and not step.startswith("stacked"):
            step = "; ".join(filter(None, [f"one by one: {self.why_alone}", step]))
        return Fit(prediction, learner, best_epoch=learner.internal_tuned_values.get("epochs"), step=step)


def _trained(stack: list[Prepared]) -> list[FittedNetwork | Exception | None]:
    for position, one in enumerate(stack):
        if position and one.job:  # they advance together, so the first one's bar stands for all
            quiet = ParamVals({**one.job.settings, "progress": False})
            stack[position] = one._replace(job=replace(one.job, settings=quiet))
    try:
        return train_together(stack)
    except Interrupted:  # its message would say that the user's learner has the model so far
        raise KeyboardInterrupt from None


def requests_for(learner: Learner, task: Task, splits: Sequence[Split], seed: int) -> list[Request]:
    """One request a split. A split's seed is the same for every learner."""
    return [Request(learner, task, split, derived_seed(seed, number)) for number, split in enumerate(splits)]


def derived_seed(*numbers: int) -> int:
    """A seed that is independent of those for other numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def error_text(error: Exception | None) -> str | None:
    """An error as it appears in a table."""
    return None if error is None else " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
