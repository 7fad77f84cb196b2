"""A learner whose members train on the folds of a cross-validation, and predict together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pydantic

from torchpipes import params
from torchpipes.data.inner_splits import InnerSplits
from torchpipes.data.prediction import Prediction, thresholded
from torchpipes.data.task import Task
from torchpipes.errors import TrainingError
from torchpipes.learners.conversion import to_learner
from torchpipes.learners.fits import Fit, Request, requests_for
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import NetworkLearner
from torchpipes.learners.runner import Runner
from torchpipes.outputs.calibration import Calibration
from torchpipes.outputs.classes import logits_for
from torchpipes.outputs.onnx import OnnxGraph
from torchpipes.params.schema import format_values
from torchpipes.params.tuning import TuneToken
from torchpipes.registry.lookups import rsmp
from torchpipes.training.fitted import FittedNetwork

if TYPE_CHECKING:
    from torchpipes.figures import Figure


class Bag(NamedTuple):
    """What a bag keeps of training."""

    members: list[Learner]
    out_of_fold: Prediction | None  # a saved file holds no rows
    calibration: Calibration | None = None  # of the members' mean

    @property
    def schema(self) -> Task:
        schema: Task = self.members[0].state.schema
        return schema

    @classmethod
    def of(cls, task: Task, fits: Sequence[Fit]) -> Bag:
        """From the finished fits of some splits."""
        predictions = [fit.prediction for fit in fits if fit.prediction is not None]
        return cls([fit.learner for fit in fits if fit.learner is not None], merged(task, predictions))


class Bagging(Learner):
    """The mean prediction of `members`. It has their learner's parameters, and `oof_prediction`."""

    Params: ClassVar[type[params.Params]] = params.Params
    State = Bag
    takes_weights = True  # the inner learner decides
    state: Bag

    class Config(params.Params):
        learner: Annotated[Learner, pydantic.BeforeValidator(to_learner)]
        folds: Annotated[int, pydantic.Field(ge=2)] = 8
        repeats: pydantic.PositiveInt = 1
        n_jobs: int = 1
        stack: bool = True

    @property
    def members(self) -> list[Learner]:
        """The trained learners, one a fold."""
        return list(self.state.members)

    @property
    def oof_prediction(self) -> Prediction:
        """For each training row that was held out, the prediction of the members that did not train on it."""
        if (prediction := self.state.out_of_fold) is None:
            raise TrainingError(f"{self.id} was loaded from a file, which holds no rows, and so no oof_prediction.")
        return thresholded(prediction, self._prediction_values().get("threshold"))

    @property
    def history(self) -> pd.DataFrame:
        """One row for each member and epoch: `member`, which counts from 0, and the columns of a network's history."""
        histories = dict(enumerate(fit.history for fit in self._fitted_networks()))
        return pd.concat(histories, names=["member", None]).reset_index(0).reset_index(drop=True)

    def plot_history(self) -> Figure:
        """The loss and the measures by epoch, with a curve for each member."""
        from torchpipes.training.plots import plot_history

        return plot_history(self._fitted_networks())

    @property
    def task_types(self) -> tuple[str, ...] | None:
        return self._member.task_types

    def search_space(self) -> dict[str, TuneToken]:
        return self._member.search_space()

    def networks(self) -> list[NetworkLearner]:
        return [network for member in self.members for network in member.networks()]

    def to_onnx(self, graph: OnnxGraph, of_networks: Mapping[Learner, str]) -> str:
        members, _, calibration = self.state
        total = graph.node("Sum", *(member.to_onnx(graph, of_networks) for member in members))
        mean = graph.node("Div", total, float(len(members)))
        return mean if calibration is None else calibration.to_onnx(graph, mean, self.state.schema)

    @property
    def _member(self) -> Learner:
        """The untrained learner that has the present values."""
        member: Learner = self._parts[""]
        return member

    def _fitted_networks(self) -> list[FittedNetwork]:
        if not (networks := self.networks()):
            raise AttributeError(f"The members of {self.id} are no networks, so it has no history.")
        return [network.model for network in networks]

    def _describe_model(self) -> list[str]:
        values = {name: value for name, value in self.members[0].param_set.values.items() if name != "seed"}
        return [f"members: {len(self.members)}, with {format_values(values) or 'the defaults'}"]

    def _prediction_values(self) -> dict[str, Any]:
        return self._member._prediction_values()

    def _with_prediction_values(self, state: Bag) -> Bag:
        if (values := self._prediction_values()).items() <= state.members[0]._prediction_values().items():
            return state
        return state._replace(members=[member.clone(param_vals=values) for member in state.members])

    def _default_id(self) -> str:
        return f"{self.config.learner.id}.bagged"

    def _make_parts(self) -> dict[str, Any]:
        return {"": self.config.learner.clone()}

    def _usable(self, task: Task) -> Task:
        return self._member._usable(task)

    def _fit(self, task: Task, seed: int) -> Bag:
        config, member = self.config, self._member.clone(seed="random")  # each gets a seed of its own
        splits = InnerSplits(task).of(rsmp("repeated_cv", folds=config.folds, repeats=config.repeats), seed)
        return Bag.of(task, self._trained_members(requests_for(member, task, splits, seed)))

    def _trained_members(self, requests: Sequence[Request]) -> list[Fit]:
        progress = self.param_set.values.get("progress")
        runner = Runner(self.config.n_jobs, self.config.stack, progress, keeps_models=True, isolates=False)
        fits = runner.run([replace(request, is_held_out=True) for request in requests], "bagging")
        for number, fit in enumerate(fits):
            if fit.error is not None:
                fit.error.add_note(f"This happened in member {number} of the bag.")
                raise fit.error
        return fits

    def _predict_data(self, data: Any) -> Prediction:
        bag = self.state
        first, *others = bag.members
        prediction = first.predict_newdata(data)
        # Logits may have single precision anyway, and rows times classes can fill the memory.
        dtype = float if bag.calibration is None else logits_for(prediction.task).logit_dtype
        prediction.values = np.asarray(prediction.values, dtype)
        for member in others:
            prediction.values += member.predict_newdata(data).values
        prediction.values /= len(bag.members)
        if bag.calibration is not None:
            bag.calibration.apply(prediction)
        return prediction


def bagging(learner: Any, folds: int = 8, **arguments: Any) -> Bagging:
    """A learner that averages one member for each fold of a cross-validation. The members train as a stack.

    Args:
        learner: The members' learner, or whatever `resample` takes for one.
        folds: The number of members. Each trains on all rows but those of its fold.
        arguments: `repeats`, `n_jobs`, `stack`, `id`, and the learner's parameters. With `validate="test"`, each
            member stops early on the fold that it leaves out.

    Returns:
        An untrained learner. Once trained, it has `members`, `oof_prediction` and `history`.

    Example:
        >>> bag = tp.bagging("classif.mlp", folds=3, epochs=1).train(tp.tsk("iris"))
        >>> len(bag.members), len(bag.oof_prediction)
        (3, 150)
    """
    return Bagging(learner, folds, **arguments)


def merged(task: Task, predictions: Sequence[Prediction]) -> Prediction:
    """The mean prediction for each of the task's rows that has any. It frees their values, which may be large."""
    distinct, counts = np.unique(np.concatenate([one.row_ids for one in predictions]), return_counts=True)
    totals = np.zeros((len(distinct), *np.shape(predictions[0].values)[1:]))
    for one in predictions:
        np.add.at(totals, np.searchsorted(distinct, one.row_ids), one.values)
        one.values = None
    np.divide(totals.T, counts, out=totals.T)
    rows = task.without_features().take(np.flatnonzero(np.isin(task.row_ids, distinct)))
    is_in_order = np.array_equal(rows.row_ids, distinct)
    return predictions[0].with_values(rows, totals if is_in_order else totals[np.searchsorted(distinct, rows.row_ids)])
