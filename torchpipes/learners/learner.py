"""The base of all learners, and the one way in which they are trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import pydantic

from torchpipes import params
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import Split
from torchpipes.data.task import RowIds, Task, require_task
from torchpipes.data.unknown_labels import unknown_labels
from torchpipes.errors import DataError, ExportError, NotTrainedError, ParamError, TrainingError, listing
from torchpipes.outputs.onnx import OnnxGraph
from torchpipes.params.schema import format_values
from torchpipes.params.tuning import TuneToken, refuse_tokens
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.randomness import settle_seed
from torchpipes.training.fitted import FittedNetwork
from torchpipes.training.job import Job
from torchpipes.training.loop import Interrupted, run_jobs
from torchpipes.training.settings import Seed

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from torchpipes.figures import Figure
    from torchpipes.graph.graph import Graph
    from torchpipes.learners.network import NetworkLearner

Finish = Callable[[Any], Any]  # from the trained network, or None without a job, to the learner's state
_UNKNOWN_VALUE = object()  # differs from every value


class Prepared(NamedTuple):
    """A fit that is ready to run. Only a network has a job, and only jobs can be stacked."""

    learner: Learner
    job: Job | None
    finish: Finish


class SeedParams(params.Params):
    seed: Seed | Literal["random"] | None = pydantic.Field("random", description="Covers all that is random.")


class Learner(params.Configurable):
    """Trains on a task and predicts. Get one from `lrn`, `as_learner`, `bagging` or `auto_tuner`.

    A new kind of learner declares a named tuple `State`, with a field `schema` for `task.schema()`, and defines
    `_fit` and `_predict`. Its `Params` derive from `Learner.Params`, which has `seed`. `check_learner` tests it.

    Example:
        >>> import numpy as np
        >>> from typing import NamedTuple
        >>> class Mean(tp.Learner):
        ...     class State(NamedTuple):
        ...         schema: tp.Task
        ...         mean: float
        ...     def _fit(self, task, seed):
        ...         return self.State(task.schema(), task.truth().mean())
        ...     def _predict(self, task):
        ...         return tp.PredictionRegr(task, np.full((task.nrow, 1), self.state.mean))
        >>> task = tp.tsk("diabetes")
        >>> round(Mean().train(task).predict(task).score("regr.rmse"))
        77
    """

    Params: ClassVar[type[params.Params]] = SeedParams
    State: ClassVar[type[Any]]
    takes_weights: ClassVar[bool] = False  # `_fit` heeds `task.weights`; otherwise a task with weights is refused
    _state: Any = None
    _trained_with: Mapping[str, Any] = {}  # the values that matter only in training, as they were then

    def _fit(self, task: Task, seed: int) -> Any:
        """The `State` after training on all rows of the task. It must hold none of them."""
        raise NotImplementedError(f"{type(self).__name__} must define _fit.")

    def _predict(self, task: Task) -> Prediction:
        """The prediction for new rows, which have been read with the training task's features and classes."""
        raise NotImplementedError(f"{type(self).__name__} must define _predict.")

    @property
    def task_types(self) -> tuple[str, ...] | None:
        """The kinds of task that it can learn, or None for any."""
        return None

    @property
    def is_trained(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> Any:
        """All that is kept of training."""
        if self._state is None:
            raise NotTrainedError(f"The learner {self.id} is not trained. Call learner.train(task) first.")
        self._state = self._with_prediction_values(self._state)
        return self._state

    @property
    def internal_tuned_values(self) -> dict[str, int]:
        """The values that training chose by itself: for a network with validation, the best number of epochs."""
        return {}

    @property
    def validate(self) -> Any:
        """The parameter `validate`, or None if there is no such."""
        return self.param_set["validate"] if "validate" in self.param_set else None

    @validate.setter
    def validate(self, value: Any) -> None:
        self.param_set["validate"] = value

    def configure(self, values: dict[str, Any] | None = None, /, **named: Any) -> Self:
        """Set parameters, and return the learner."""
        self.param_set.set_values(values, **named)
        return self

    def train(self, task: Task, row_ids: RowIds | None = None) -> Self:
        """Train afresh on all rows or the given ones, and return the learner.

        If it fails, an earlier model stays. After Ctrl-C, a learner that is one network has the model so far.
        """
        [result] = train_together([self.prepare(task, row_ids)])
        if isinstance(result, Exception):
            raise result
        return self

    def predict(self, task: Task, row_ids: RowIds | None = None) -> Prediction:
        """Predict for all rows of a task or the given ones."""
        require_task(task)
        return self.predict_newdata(task.filter(row_ids))

    @torch_defaults()
    def predict_newdata(self, data: Any) -> Prediction:
        """Predict for a table. Columns are matched by name and levels by value; others are ignored."""
        with unknown_labels(warn=True):
            return self._predict_data(data)

    def untrained(self) -> Self:
        """A copy without the model."""
        twin = self.clone()
        for name in ("_state", "_trained_with"):
            vars(twin).pop(name, None)
        return twin

    def search_space(self) -> dict[str, TuneToken]:
        """What `tune` searches if no parameter is `to_tune`."""
        return {}

    # What the runner, tuning, saving and export ask of every learner.

    @property
    def own_seed(self) -> int | None:
        """The seed that the learner was given, if any."""
        if "seed" not in (values := self.param_set):
            raise ParamError(f"{self.id} has no parameter seed. Derive its Params from Learner.Params.")
        return int(seed) if isinstance(seed := values["seed"], Integral) else None

    @property
    def picks_an_epoch(self) -> bool:
        """Whether `internal_tuned_values` will have the best number of epochs."""
        return False

    @property
    def validates_on_test(self) -> bool:
        """Whether it asks a resampling for the test rows. In a bag, `validate="test"` means the bag's own folds."""
        return self.picks_an_epoch and self.validate == "test"

    @torch_defaults()
    def prepare(self, task: Task, row_ids: RowIds | None = None) -> Prepared:
        """The checks before training and, for a network, all of training but the loop."""
        require_task(task)
        refuse_tokens(self.param_set.values, self.id)
        task = task.filter(row_ids)
        task.check_trainable()
        return Prepared(self, *self._prepare(task))

    def prepare_split(self, task: Task, split: Split, is_held_out: bool) -> Prepared:
        """`prepare` for a resampling's split. With `is_held_out`, no test row may pick its own best epoch."""
        return self.prepare(task, split.train)

    def set_state(self, state: Any, awaiting_training: Iterable[str] = ()) -> None:
        """Take the result of training under the present values, except those that are `awaiting_training`."""
        if not (isinstance(state, getattr(self, "State", ())) and hasattr(state, "schema")):
            raise ParamError(f"{self.id} must declare a named tuple State with a field schema, and _fit return one.")
        values = self.param_set.get_values()
        used = (name for name, slot in self._slots() if slot.name not in slot.owner.prediction_params)
        self._state = state
        self._trained_with = {name: values[name] for name in used if name in values}
        self._trained_with |= dict.fromkeys(awaiting_training, _UNKNOWN_VALUE)

    def awaiting_training(self) -> list[str]:
        """The parameters that have changed since training, and take effect only with the next."""
        present = self.param_set.get_values()
        return [name for name, was in self._trained_with.items() if repr(present.get(name)) != repr(was)]

    def networks(self) -> list[NetworkLearner]:
        """The trained learners of one network each that its predictions come from."""
        return []

    def to_onnx(self, graph: OnnxGraph, of_networks: Mapping[Learner, str]) -> str:
        """Add the nodes that give `prediction.values`, from the values of each of its `networks`."""
        raise ExportError(f"{self.id} has no ONNX form.")

    if TYPE_CHECKING:  # `lrn` cannot tell which kind it returns, so editors are shown what networks and bags add

        @property
        def graph(self) -> Graph: ...
        @property
        def graph_model(self) -> Graph: ...
        @property
        def model(self) -> FittedNetwork: ...
        @property
        def network(self) -> torch.nn.Module: ...
        @property
        def internal_valid_scores(self) -> dict[str, float]: ...
        @property
        def history(self) -> pd.DataFrame: ...
        def plot_history(self) -> Figure: ...

    def __repr__(self) -> str:
        lines = [
            f"<Learner {self.id}> ({'trained' if self.is_trained else 'not trained'})",
            f"values: {format_values(self.param_set.values) or '(none set)'}",
        ]
        if self.is_trained:
            lines += self._describe_model()
            if left_out := self.state.schema.left_out:
                lines.append(f"left out as identifiers, unless named in the task's features=: {listing(left_out)}")
            if waiting := self.awaiting_training():
                lines.append(f"changed since training, and awaiting the next: {', '.join(waiting)}")
        return "\n  ".join(lines)

    def _prepare(self, task: Task) -> tuple[Job | None, Finish]:
        if self.task_types is not None and task.task_type not in self.task_types:
            raise DataError(f"{self.id} is not for {task.task_type!r} tasks such as {task.id!r}.")
        if task.weights is not None and not self.takes_weights:
            raise DataError(f"The task has row weights, but {self.id} does not set takes_weights to say it uses them.")

        def finish(_: None) -> Any:
            with unknown_labels(warn=False):
                return self._fit(self._usable(task), settle_seed(self.own_seed))

        return None, finish

    def _usable(self, task: Task) -> Task:
        """The task with the features that this learner trains on."""
        return task

    def _predict_data(self, data: Any) -> Prediction:
        """`_predict` never sees the target, so it cannot leak. A learner that asks others overrides this instead."""
        task = self.state.schema.conform(data)
        if not task.nrow:
            raise DataError("The data have no rows to predict.")
        prediction = self._predict(task.without_target())
        if not isinstance(prediction, Prediction) or len(prediction.values) != task.nrow:
            raise TrainingError(f"{self.id}: _predict must return a Prediction with values for each row.")
        return prediction.with_values(task.without_features(), prediction.values)

    def _describe_model(self) -> list[str]:
        """Lines for printing the trained learner."""
        return []

    def _prediction_values(self) -> dict[str, Any]:
        """The present values of the parameters that apply without training."""
        return {}

    def _with_prediction_values(self, state: Any) -> Any:
        """The state under those values. Clones share a state, so it is replaced and never changed."""
        return state


@torch_defaults()
def train_together(stack: Sequence[Prepared]) -> list[FittedNetwork | Exception | None]:
    """Train one fit, or several whose jobs have one `stack_key`. Gives each one's network, if any, or its error."""
    try:
        results: list[Any] = run_jobs([one.job for one in stack if one.job is not None]) or [None]
    except Interrupted as interruption:
        stack[0].learner.set_state(stack[0].finish(interruption.fitted))
        raise
    for position, (learner, _, finish) in enumerate(stack):
        try:
            if not isinstance(results[position], Exception):
                learner.set_state(finish(results[position]))
        except Exception as error:
            results[position] = error
    return results
