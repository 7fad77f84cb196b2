"""A learner that tunes itself."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import pandas as pd
import pydantic

from torchpipes import params
from torchpipes.data.inner_splits import InnerSplits
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import Resampling
from torchpipes.data.task import Task
from torchpipes.evaluation.space import SearchSpace
from torchpipes.evaluation.tuning import SearchOptions, TuneResult, tune
from torchpipes.learners.conversion import to_learner
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import NetworkLearner
from torchpipes.outputs.onnx import OnnxGraph
from torchpipes.registry.lookups import rsmp

if TYPE_CHECKING:
    from torchpipes.figures import Figure


class _Tuned(NamedTuple):
    result: TuneResult
    learner: Learner

    @property
    def schema(self) -> Task:
        schema: Task = self.learner.state.schema
        return schema


class _Tuner(params.Params):
    learner: Annotated[Learner, pydantic.BeforeValidator(to_learner)]
    resampling: Annotated[Resampling, pydantic.BeforeValidator(lambda given: rsmp(given))]
    measures: Any = None


class AutoTuner(Learner):
    """Tunes on its training rows, and then trains on all of them. It keeps `tuning_result` and `learner`."""

    State = _Tuned
    takes_weights = True  # the inner learner decides
    state: _Tuned

    class Config(SearchOptions, _Tuner):  # pydantic puts the last base's fields first
        pass

    @property
    def tuning_result(self) -> TuneResult:
        """The search on the training rows."""
        return self.state.result

    @property
    def learner(self) -> Learner:
        """The learner that was trained with the best values."""
        return self.state.learner

    @property
    def history(self) -> pd.DataFrame:
        """That of `learner`."""
        return self.learner.history

    def plot_history(self) -> "Figure":
        """That of `learner`."""
        return self.learner.plot_history()

    @property
    def task_types(self) -> tuple[str, ...] | None:
        learner: Learner = self.config.learner
        return learner.task_types

    def networks(self) -> list[NetworkLearner]:
        return self.learner.networks()

    def to_onnx(self, graph: OnnxGraph, of_networks: Mapping[Learner, str]) -> str:
        return self.learner.to_onnx(graph, of_networks)

    def _default_id(self) -> str:
        return f"{self.config.learner.id}.tuned"

    def _describe_model(self) -> list[str]:
        return self.learner._describe_model()

    def _fit(self, task: Task, seed: int) -> _Tuned:
        train_sets, test_sets = zip(*InnerSplits(task).of(self.config.resampling, seed), strict=True)
        inner = rsmp("custom", train_sets=train_sets, test_sets=test_sets)
        result = tune(task, **{**self.config, "resampling": inner}, seed=seed)
        learner = result.learner.clone()
        if learner.own_seed is None:
            learner.param_set["seed"] = seed
        return _Tuned(result, learner.train(task))

    def _predict_data(self, data: Any) -> Prediction:
        return self.learner.predict_newdata(data)


def auto_tuner(learner: Any, resampling: Resampling | str, measures: Any = None, **options: Any) -> AutoTuner:
    """A learner that tunes itself on its training rows. Resampling it is nested resampling.

    Args:
        learner, resampling, measures: As for `tune`.
        options: The other arguments of `tune`, except `storage`.

    Returns:
        An untrained learner. Once trained, it has `tuning_result`, and the `learner` with the best values.

    Example:
        >>> learner = tp.lrn("classif.mlp", epochs=1, neurons=tp.to_tune([4, 8]))
        >>> tuned = tp.auto_tuner(learner, "holdout", method="grid").train(tp.tsk("iris"))
        >>> list(tuned.tuning_result.best_params)
        ['neurons']
    """
    tuner = AutoTuner(learner, resampling, measures, **options)
    SearchSpace(tuner.config.learner)  # raises now if it cannot be searched
    return tuner
