"""The learner for someone who only has a frame: a calibrated bag of small networks, sized by the data."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.data.prediction import ProbabilisticPrediction
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.evaluation.bagging import Bag, Bagging, with_values
from torchpipes.evaluation.calibration import best_factor, logits_of
from torchpipes.evaluation.fits import Fit, Request, requests_for
from torchpipes.learners import presets  # noqa: F401 (the registry finds all learners through this module)
from torchpipes.learners.learner import Learner
from torchpipes.learners.preset import PresetConfig
from torchpipes.registry.lookups import lrn, mlr_learners, rsmp

_FOLDS = 8
_RAMPS_IN_ALL, _RAMPS_FOR_EACH = 256, (4, 32)
_SHARE_OF_TIME = 0.3  # the most that one member gets: a few finished networks beat many unfinished ones
_ROWS_A_SECOND = 10_000  # of a time limit; a member would not get through more
_MAX_ROWS_TO_COUNT = 2**14
_MIN_ROWS_OF_A_LEVEL, _MAX_LEVELS = 4, 2**14


class Auto(Bagging):
    """The base of `classif.auto` and `regr.auto`. It has the parameters of its members, which are `ramp_mlp`s."""

    class Config(PresetConfig):
        n_jobs: int = 1
        stack: bool = True

    class Params(params.Params):
        time_limit: PositiveFloat | None = Field(
            None, description="Seconds. If they are short, fewer members train, and for fewer steps."
        )
        n_members: Annotated[PositiveInt, Field(le=1024)] | None = Field(
            None, description="By default 8, or 4 from 100,000 rows on."
        )

    def _default_id(self) -> str:
        return self.default_id

    def _make_parts(self) -> dict[str, Any]:
        training = {name: self.config[name] for name in PresetConfig.model_fields}
        return {"": lrn(self.default_id.replace("auto", "ramp_mlp"), **training)}

    def _fit(self, task: Task, seed: int) -> Bag:
        start, limit = time.monotonic(), self.param_vals.time_limit
        if limit is not None:
            task = task.take(at_most(int(_ROWS_A_SECOND * np.clip(limit, 1, task.nrow)), task.nrow))
        member = self._member_for(task)
        n_members = self.param_vals.n_members or (8 if task.nrow < 100_000 else 4)
        folds = int(np.clip(len(np.unique(task.row_ids if task.groups is None else task.groups)), 2, _FOLDS))
        splits = rsmp("repeated_cv", folds=folds, repeats=-(-n_members // folds)).split(task, seed)[:n_members]
        requests = requests_for(member, task, splits, seed)
        fits = self._trained_members(requests) if limit is None else self._trained_until(start + limit, requests)
        bag = Bag.of(task, splits[: len(fits)], fits)
        return _calibrated(bag) if isinstance(bag.out_of_fold, ProbabilisticPrediction) else bag

    def _member_for(self, task: Task) -> Learner:
        given, values = dict(self._parts[""].param_set.values), {"validate": "test", **_sized_for(task)}
        has_own_loss = self.config.loss is not None or any(name.startswith("loss.") for name in given)
        if isinstance(task, TaskClassif) and not has_own_loss and given.get("validate", "test") is not None:
            values |= _choice_of_epoch(task)
        member: Learner = self._parts[""].clone(param_vals=values | given)
        if self.param_vals.time_limit is not None:
            member.param_set["cb.lr_triangle.seconds"] = _SHARE_OF_TIME * self.param_vals.time_limit
        return member.configure(seed="random")

    def _trained_until(self, deadline: float, requests: Sequence[Request]) -> list[Fit]:
        """The first member always trains. Its time tells how many more have room."""
        fits: list[Fit] = []
        count = 1
        while count > 0 and (chosen := requests[len(fits) : len(fits) + count]):
            start = time.monotonic()
            fits += self._trained_members(chosen)
            count = int((deadline - time.monotonic()) * len(chosen) / (time.monotonic() - start))
        return fits


def _sized_for(task: Task) -> dict[str, Any]:
    """More rows get a larger network, larger batches, and fewer passes."""
    n_rows, is_large = task.nrow, task.nrow >= 30_000
    return {
        "neurons": 256 if is_large else 128 if n_rows >= 2000 else 64,
        "n_ramps": _n_ramps(task),
        "max_levels": _n_levels(task),
        "max_one_hot": 16 if n_rows >= 500_000 else 64,
        "batch_size": int(2 ** np.clip(np.log2(n_rows / 8) // 1, 5, 8 + is_large + (n_rows >= 500_000))),
        "epochs": int(np.clip(48 * (20_000 / n_rows) ** 0.5, 4, 48)),
        "eval_freq": 1 if is_large else 2,
    }


def _choice_of_epoch(task: TaskClassif) -> dict[str, Any]:
    """The log loss would stop at the first overconfidence, which averaging and calibration cure.

    The error rate does not, but tells epochs apart only where there are many errors to make.
    """
    if task.nrow - np.bincount(task.class_codes()).max() >= max(600, task.nrow / 20):
        return {"measures_valid": ["classif.ce"], "min_delta": -1e-9}  # the last of equal scores
    return {"measures_valid": ["classif.brier"]}


def _n_ramps(task: Task) -> int:
    sample = task.take(at_most(_MAX_ROWS_TO_COUNT, task.nrow))
    columns = sample.columns.values()
    gaps = [len(np.unique(one.present())) - 1 for one in columns if one.kind in ("numeric", "integer")]
    gaps = [one for one in gaps if one > 1] + [_RAMPS_IN_ALL] * 3 * sum(one.kind == "date" for one in columns)
    if any(one.kind == "lazy_tensor" for one in columns):
        return _RAMPS_IN_ALL
    return int(np.minimum(gaps, np.clip(_RAMPS_IN_ALL // max(len(gaps), 1), *_RAMPS_FOR_EACH)).sum())


def _n_levels(task: Task) -> int:
    """Room for the levels that have a few rows, and for the pool of the others."""
    counts = (one.counts() for one in task.columns.values() if one.is_categorical)
    most = max((np.count_nonzero(one >= _MIN_ROWS_OF_A_LEVEL) for one in counts), default=0)
    return int(np.clip(most + 1, 64, _MAX_LEVELS))


def _calibrated(bag: Bag) -> Bag:
    """The factor goes into the heads' weights, so the members stay ordinary networks."""
    held_out = bag.out_of_fold
    assert held_out is not None
    factor = best_factor(held_out)
    with torch.no_grad():
        for member in bag.members:
            for weight in member.network.get_submodule("head").parameters():
                weight.mul_(factor)
    values = held_out.task.prediction(factor * logits_of(held_out)).values
    return Bag(bag.members, with_values(held_out, held_out.task, values))


@mlr_learners.builtin
class ClassifAuto(Auto):
    """The recommended classifier for a raw frame: a bag of small networks, with calibrated probabilities."""

    default_id = "classif.auto"


@mlr_learners.builtin
class RegrAuto(Auto):
    """The recommended regressor for a raw frame: a bag of small networks."""

    default_id = "regr.auto"
