"""The learner for someone who only has a frame: a calibrated bag of small networks, sized by the data."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.inner_splits import InnerSplits
from torchpipes.data.measures import as_measures
from torchpipes.data.splits import Split, at_most
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.errors import ParamError
from torchpipes.learners.bagging import Bag, Bagging, merged
from torchpipes.learners.fits import Fit, Request, requests_for
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import model_op
from torchpipes.learners.preset import PresetConfig
from torchpipes.outputs.calibration import Calibrator
from torchpipes.params.param_set import Slot, restated
from torchpipes.pipeops.model import SetLoss
from torchpipes.registry.lookups import lrn, mlr_learners, rsmp
from torchpipes.training.settings import LAST_OF_EQUALS

_FOLDS = 8
_RAMPS_IN_ALL, _RAMPS_FOR_EACH = 256, (4, 32)
_SHARE_OF_TIME = 0.3  # the most that one member gets: a few finished networks beat many unfinished ones
_ROWS_A_SECOND = 10_000  # of a time limit; a member would not get through more
_MAX_ROWS_TO_COUNT = 2**14
_MIN_ROWS_OF_A_LEVEL, _MAX_LEVELS = 4, 2**14
_ONE_HOT_IN_ALL, _ALWAYS_ONE_HOT = 512, 8  # columns; levels
_CLOCK = "cb.lr_triangle.seconds"
_RESTATED: dict[str, dict[str, Any]] = {
    "validate": {"default": "test", "description": 'With "test", the rows that a member leaves out pick its epoch.'},
    "measures_valid": {"description": "By default the error rate or the Brier score for classes, or else the loss."},
    "calibrate": {"default": True, "description": "Fit a factor and intercepts to the rows that members leave out."},
}


class Auto(Bagging):
    """The base of `classif.auto` and `regr.auto`. It has the parameters of its members, which are `ramp_mlp`s."""

    class Config(PresetConfig):
        n_jobs: int = 1
        stack: bool = True

    class Params(params.Params):
        time_limit: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
            None, description="Seconds. If they are short, fewer members train, and for fewer steps."
        )
        n_members: Annotated[PositiveInt, Field(le=1024)] | None = Field(
            None, description="By default 8, or 4 from 100,000 rows on."
        )
        neurons: PositiveInt | None = Field(None, description="The hidden layers' width. By default 64 to 256.")
        n_ramps: NonNegativeInt | None = Field(None, description="For all numbers together. By default 4 to 32 each.")
        max_levels: Annotated[int, Field(ge=2)] | None = Field(
            None, description="A category's rarer levels are pooled. By default, room for all that have 4 rows."
        )
        max_one_hot: PositiveInt | None = Field(
            None, description="A category with more levels is embedded. By default 8 to 64, by the size of the table."
        )
        epochs: NonNegativeInt | None = Field(None, description="By default 48, or fewer from 20,000 rows on.")
        batch_size: PositiveInt | None = Field(None, description="By default 32 to 1,024, by the number of rows.")
        eval_freq: PositiveInt | None = Field(None, description="By default 2, or 1 from 30,000 rows on.")

    def _default_id(self) -> str:
        return self.default_id

    def _make_parts(self) -> dict[str, Any]:
        training = {name: self.config[name] for name in PresetConfig.model_fields}
        return {"": lrn(self.default_id.replace("auto", "ramp_mlp"), **training)}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        for name, slot in super()._slots():
            if name in _RESTATED:
                yield name, restated(slot, **_RESTATED[name])
            elif slot.owner is self or name not in self.Params.model_fields:
                yield name, slot

    def _fit(self, task: Task, seed: int) -> Bag:
        start, limit = time.monotonic(), self.param_vals.time_limit
        if task.weights is not None:  # or a member might get no other rows to validate on
            task = task.take(np.flatnonzero(task.weights))
        if limit is not None:
            task = task.take(at_most(int(_ROWS_A_SECOND * np.clip(limit, 1, task.nrow)), task.nrow))
        member = self._member_for(task)
        splits = _splits(task, member, self.param_vals.n_members or (8 if task.nrow < 100_000 else 4), seed)
        requests = requests_for(member, task, splits, seed)
        bag = Bag.of(task, self._trained_until(start + limit, requests) if limit else self._trained_members(requests))
        has_usual_output = bag.members[0].model.decoder.output is None
        return (
            _calibrated(bag, task, splits) if has_usual_output and self.param_set.get_values().get("calibrate") else bag
        )

    def _member_for(self, task: Task) -> Learner:
        given = dict(self._member.param_set.values)
        given |= {"calibrate": False} if "calibrate" in given else {}  # that is done for the whole bag
        sizes = {
            name: size if (own := self.param_vals[name]) is None else own for name, size in _sized_for(task).items()
        }
        values = {"validate": "test", **sizes}
        has_own_aim = self.config.loss is not None or any(one.startswith(("loss.", "measures_valid")) for one in given)
        if isinstance(task, TaskClassif) and not has_own_aim and given.get("validate", "test") is not None:
            values |= _choice_of_epoch(task, given.get("threshold"))
        return self._member.clone(param_vals=values | given).configure(seed="random")

    def _trained_until(self, deadline: float, requests: Sequence[Request]) -> list[Fit]:
        """The first member always trains. Its time tells how many more have room."""
        if _CLOCK not in self.param_set:
            raise ParamError(
                f"{self.id}: time_limit works through the schedule lr_triangle, which callbacks= has removed or "
                "replaced. Keep that schedule, or set epochs and n_members in the place of time_limit."
            )
        fits: list[Fit] = []
        count, seconds = 1, _SHARE_OF_TIME * self.param_vals.time_limit
        while count > 0 and (chosen := requests[len(fits) : len(fits) + count]):
            member, start = chosen[0].learner.clone(param_vals={_CLOCK: seconds}), time.monotonic()
            fits += self._trained_members([replace(request, learner=member) for request in chosen])
            now = time.monotonic()
            count = int((deadline - now) * len(chosen) / (now - start))
            if now - start < seconds:  # it finished early, so the rest get all the remaining time
                seconds = deadline - now
        return fits


def _splits(task: Task, member: Learner, n_members: int, seed: int) -> list[Split]:
    """One for each member, with as many folds as leave each of them able to pick an epoch."""
    inner, rows = InnerSplits(task), task.without_features()
    measures = as_measures(member.param_set["measures_valid"])[:1]
    has_classes = isinstance(task, TaskClassif) and len(task.target_names) == 1

    def has_two_classes(ids: Array) -> bool:
        return not has_classes or rows.truth(ids).nunique() > 1

    def can_validate(split: Split) -> bool:
        return has_two_classes(split.test) and not any(one.is_undefined_on(rows.filter(split.test)) for one in measures)

    def splits_with(folds: int) -> list[Split]:
        return inner.of(rsmp("repeated_cv", folds=folds, repeats=-(-n_members // folds)), seed)

    most = int(np.clip(inner.n_units, 2, _FOLDS))
    candidates = map(splits_with, range(most, 1, -1))
    splits = next((splits for splits in candidates if all(map(can_validate, splits))), None) or splits_with(most)
    return ([split for split in splits if has_two_classes(split.train)] or splits)[:n_members]


def _sized_for(task: Task) -> dict[str, Any]:
    """More rows get a larger network, larger batches, and fewer passes."""
    n_rows, is_large = task.nrow, task.nrow >= 30_000
    return {
        "neurons": 256 if is_large else 128 if n_rows >= 2000 else 64,
        "n_ramps": _n_ramps(task),
        "max_levels": _n_levels(task),
        "max_one_hot": _max_one_hot(task),
        "batch_size": int(2 ** np.clip(np.log2(n_rows / 8) // 1, 5, 8 + is_large + (n_rows >= 500_000))),
        "epochs": int(np.clip(48 * (20_000 / n_rows) ** 0.5, 4, 48)),
        "eval_freq": 1 if is_large else 2,
    }


def _choice_of_epoch(task: TaskClassif, threshold: float | None) -> dict[str, Any]:
    """The log loss would stop at the first overconfidence, which averaging and calibration cure.

    The error rate does not, but tells epochs apart only where there are many errors to make.
    Under a threshold, it would favour the epochs that undo the threshold.
    """
    if threshold is None and task.nrow - np.bincount(task.class_codes()).max() >= max(600, task.nrow / 20):
        return {"measures_valid": ["classif.ce"], "min_delta": LAST_OF_EQUALS}
    return {"measures_valid": ["classif.brier"]}


def _n_ramps(task: Task) -> int:
    if "lazy_tensor" in task.feature_types.values():
        return _RAMPS_IN_ALL
    columns = task.take(at_most(_MAX_ROWS_TO_COUNT, task.nrow)).columns.values()
    gaps = [len(np.unique(one.present())) - 1 for one in columns if one.kind in ("numeric", "integer")]
    gaps = [one for one in gaps if one > 1] + [_RAMPS_IN_ALL] * 3 * sum(one.kind == "date" for one in columns)
    return int(np.minimum(gaps, np.clip(_RAMPS_IN_ALL // max(len(gaps), 1), *_RAMPS_FOR_EACH)).sum())


def _n_levels(task: Task) -> int:
    """Room for the levels that have a few rows, and for the pool of the others."""
    counts = (one.counts() for one in task.columns.values() if one.is_categorical)
    most = max((np.count_nonzero(one >= _MIN_ROWS_OF_A_LEVEL) for one in counts), default=0)
    return int(np.clip(most + 1, 64, _MAX_LEVELS))


def _max_one_hot(task: Task) -> int:
    """As high as keeps the one-hot columns few. With many, embeddings are both faster and more accurate."""
    widths = np.sort([len(one.levels) + 1 for one in task.columns.values() if one.is_categorical]).astype(int)
    most = 16 if task.nrow >= 500_000 else 64
    return int(np.clip(widths[widths.cumsum() > _ONE_HOT_IN_ALL].min(initial=most + 1) - 1, _ALWAYS_ONE_HOT, most))


def _calibrated(bag: Bag, task: Task, splits: Sequence[Split]) -> Bag:
    """First the members, all alike, on the rows that they left out. Then their mean."""
    members, held_out, graph = bag.members, bag.out_of_fold, bag.members[0].graph_model
    assert held_out is not None
    [loss] = (op.part for op in graph.pipeops.values() if isinstance(op, SetLoss))
    calibrator = Calibrator(task, loss, model_op(graph).param_vals)
    # A member's own predictions for those rows are optimistic, as the rows chose its epoch. The out-of-fold ones are
    # pessimistic, as fewer rows chose theirs. So the members' calibration is fitted to both.
    sample = calibrator.sample_of(held_out)
    own_rows = zip(members, (np.intersect1d(split.test, sample.row_ids) for split in splits), strict=False)
    own = merged(task, [member.predict(task, rows) for member, rows in own_rows if len(rows)])
    calibration = calibrator.for_network(sample, own)
    for member in members:
        member.model.calibrate(calibration)
    calibrator.for_network(sample).apply(held_out)
    return Bag(members, held_out, calibrator.for_mean_of([member.predict for member in members]))


@mlr_learners.builtin
class ClassifAuto(Auto):
    """The recommended classifier for a raw frame: a bag of small networks, with calibrated probabilities."""

    default_id = "classif.auto"


@mlr_learners.builtin
class RegrAuto(Auto):
    """The recommended regressor for a raw frame: a bag of small networks."""

    default_id = "regr.auto"
