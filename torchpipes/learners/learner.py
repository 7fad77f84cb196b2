"""The learner: it settles the seed and the validation split, walks its graph, and runs the job."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self, runtime_checkable

import pandas as pd
import pydantic
import torch

from torchpipes import params
from torchpipes.data.inner_splits import InnerSplits
from torchpipes.data.prediction import Prediction
from torchpipes.data.task import RowIds, Task, require_task
from torchpipes.data.unknown_labels import unknown_labels
from torchpipes.errors import GraphError, ParamError, TrainingError, listing
from torchpipes.graph.graph import Graph, GraphLike, as_graph
from torchpipes.graph.outline import Outline, outlines_of
from torchpipes.graph.recipe import Recipe
from torchpipes.learners.first_release import restore_defaults
from torchpipes.outputs.members import MemberLoss
from torchpipes.params.param_set import Slot
from torchpipes.params.schema import format_values
from torchpipes.params.tuning import refuse_tokens
from torchpipes.pipeops.ingress import IngressLazy, PipeOpTorchIngress
from torchpipes.pipeops.layers.ensemble import EnsembleHead
from torchpipes.pipeops.model import (
    AT_PREDICTION,
    CallbacksLike,
    LossLike,
    OptimizerLike,
    PipeOpTorchModel,
    SetCallbacks,
    SetLoss,
    SetOptimizer,
)
from torchpipes.pipeops.preprocessing.spacing import Respace
from torchpipes.registry.lookups import lrn
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.processes import of_first_process, share_a_fit
from torchpipes.runtime.randomness import seed_for, seeded, settle_seed
from torchpipes.training.callbacks.checkpoint import checkpoint_to_resume
from torchpipes.training.checkpoints import is_of_first_release
from torchpipes.training.fitted import FittedNetwork
from torchpipes.training.job import Examples, Job
from torchpipes.training.loop import Interrupted, run_jobs

if TYPE_CHECKING:
    from torchpipes.figures import Figure

_DEFAULT_VALIDATION_SHARE = 0.2
_MAX_DEFAULT_ID = 35  # with ".tuned.bagged", it still fits a cell as pandas prints it
_PREFIXES = {PipeOpTorchModel: "", SetOptimizer: "opt.", SetLoss: "loss.", SetCallbacks: "cb."}


class TrainingConfig(params.Params):
    """The constructor arguments that all learners have."""

    loss: LossLike | None = pydantic.Field(None, description="By default, the loss follows the task.")
    optimizer: OptimizerLike | None = pydantic.Field(None, description="By default, Adam.")
    callbacks: CallbacksLike = ()


@dataclass(frozen=True, eq=False)
class Trained:
    """A trained copy of a learner's graph, and the features and classes that it expects."""

    graph: Graph
    schema: Task
    inputs: dict[str, Outline]  # by ingress op: what the layers were built for


class Learner(params.Configurable):
    """Trains on a task and predicts. Get one from `as_learner(graph)` or `lrn(key)`.

    Every learner answers to the model op's parameters (`epochs`, `seed`, `validate`, ...), and to
    `opt.*`, `loss.*` and `cb.<callback id>.*`.
    """

    _trained: Trained | None = None
    _trained_with: Mapping[str, Any] = {}  # the values that matter only in training, as they were then

    @property
    def graph(self) -> Graph:
        """The graph that is trained. Training works on a copy, so this one stays untrained."""
        raise NotImplementedError(f"{type(self).__name__} must define graph.")

    @property
    def is_trained(self) -> bool:
        return self._trained is not None

    @property
    def graph_model(self) -> Graph:
        """The trained copy of the graph, with each op's `state`."""
        return self._result().graph

    @property
    def model(self) -> FittedNetwork:
        """The network with its history, seed, best epoch, validation scores and callback states."""
        fitted: FittedNetwork = model_op(self.graph_model).state
        return fitted

    @property
    def network(self) -> torch.nn.Module:
        """The trained network, in eval mode."""
        return self.model.network

    @property
    def history(self) -> pd.DataFrame:
        """One row an epoch: `epoch`, `train.loss`, and `valid.loss` and the measures if there are any."""
        return self.model.history.copy()

    @property
    def internal_valid_scores(self) -> dict[str, float]:
        """The validation loss and measures of the weights that the network ended with."""
        return dict(self.model.valid_scores)

    @property
    def internal_tuned_values(self) -> dict[str, int]:
        """The best number of epochs, if there was validation."""
        return {} if self.model.best_epoch is None else {"epochs": self.model.best_epoch}

    @property
    def validate(self) -> Any:
        """The parameter `validate`."""
        return self.param_set["validate"]

    @validate.setter
    def validate(self, value: Any) -> None:
        self.param_set["validate"] = value

    def configure(self, values: dict[str, Any] | None = None, /, **named: Any) -> Self:
        """Set parameters, and return the learner."""
        self.param_set.set_values(values, **named)
        return self

    @torch_defaults()
    def train(self, task: Task, row_ids: RowIds | None = None) -> Self:
        """Train afresh on all rows or the given ones, and return the learner.

        If it fails, an earlier model stays. After Ctrl-C, the learner has the model so far.
        """
        job, trained = self.prepare(task, row_ids)
        try:
            [fitted] = run_jobs([job])
        except Interrupted as interruption:
            self._adopt(trained, interruption.fitted)
            raise
        if isinstance(fitted, Exception):
            raise fitted
        self._adopt(trained, fitted)
        return self

    @torch_defaults()
    def prepare(self, task: Task, row_ids: RowIds | None = None) -> tuple[Job, Trained]:
        """All of training but the loop: the job, and the graph with its preprocessing fitted."""
        require_task(task)
        refuse_tokens(self.param_set.values, self.id)
        task = task.filter(row_ids)
        task.check_trainable()
        graph = self.graph.clone()
        model = model_op(graph)
        settings = model.param_vals
        callbacks = [one for op in graph.pipeops.values() if isinstance(op, SetCallbacks) for one in op.callbacks]
        checkpoint = checkpoint_to_resume(settings.resume, callbacks)
        seed = checkpoint["seed"] if checkpoint and not isinstance(settings.seed, int) else settle_seed(settings.seed)
        if share_a_fit(settings.distributed):
            seed, checkpoint = of_first_process((seed, checkpoint))
        if checkpoint and is_of_first_release(checkpoint):
            restore_defaults(
                graph, model, checkpoint["identity"], getattr(self, "default_id", ""), self.param_set.values
            )
        else:
            task = self._usable(task)
        schema, settings = task.schema(), model.param_vals
        task, held_out = _split(task, settings, seed, joins_copies=not is_of_first_release(checkpoint))
        model.param_set["seed"] = seed
        with seeded(seed_for("preprocessing", seed), borrowing=needed_by(graph, task)):
            job = _with_member_loss(*graph.train(task))
            if held_out is not None:
                [reached] = graph.flow(held_out, lambda op, items: items if op is model else op.predict(items))
                job = replace(job, valid=Examples.of(reached, job.recipe.input_ids, settings.tensor_dataset))
        if isinstance(settings.validate, Task):  # the trained graph holds no rows
            model.param_set["validate"] = settings.validate.schema()
        assert isinstance(job.recipe, Recipe)
        return replace(job, checkpoint=checkpoint), Trained(graph, schema, outlines_of(job.recipe))

    def predict(self, task: Task, row_ids: RowIds | None = None) -> Prediction:
        """Predict for all rows of a task or the given ones."""
        require_task(task)
        return self.predict_newdata(task.filter(row_ids))

    def predict_newdata(self, data: Any) -> Prediction:
        """Predict for a table. Columns are matched by name and levels by value; others are ignored."""
        trained = self._result()
        with unknown_labels(warn=True):
            prediction: Prediction = trained.graph.predict(trained.schema.conform(data))[0]
        return prediction

    def untrained(self) -> Self:
        """A copy without the model."""
        twin = self.clone()
        twin._trained, twin._trained_with = None, {}
        return twin

    def plot_history(self) -> Figure:
        """The loss and the measures by epoch."""
        from torchpipes.learners.plots import plot_history

        return plot_history(self.history, self.model.best_epoch)

    def __repr__(self) -> str:
        lines = [
            f"<Learner {self.id}> ({'trained' if self.is_trained else 'not trained'})",
            f"  values: {format_values(self.param_set.values) or '(none set)'}",
        ]
        if self.is_trained:
            lines += [f"  {line}" for line in self._describe_model()]
            if left_out := self._left_out():
                lines.append(f"  left out as identifiers, unless named in the task's features=: {listing(left_out)}")
            if waiting := self._awaiting_training():
                lines.append(f"  changed since training, and awaiting the next: {', '.join(waiting)}")
        return "\n".join(lines)

    def _describe_model(self) -> list[str]:
        n_weights = sum(parameter.numel() for parameter in self.network.parameters())
        return [f"network: {n_weights:,} weights after {self.model.epochs} epochs, seed {self.model.seed}"]

    def _left_out(self) -> tuple[str, ...]:
        return self._result().schema.left_out

    def _awaiting_training(self) -> list[str]:
        present = self.param_set.get_values()
        return [name for name, was in self._trained_with.items() if repr(present.get(name)) != repr(was)]

    def _note_values(self) -> None:
        """Remember the present values as those of training."""
        values = self.param_set.get_values()
        self._trained_with = {
            name: values[name]
            for name, slot in self._slots()
            if name in values and not (isinstance(slot.owner, PipeOpTorchModel) and slot.name in AT_PREDICTION)
        }

    def _prediction_values(self) -> dict[str, Any]:
        """The present values of the parameters that apply at once."""
        return model_op(self.graph).prediction_values()

    def _usable(self, task: Task) -> Task:
        """The task with the features that this learner trains on. A user's own graph gets them all."""
        return task

    def _adopt(self, trained: Trained, fitted: FittedNetwork) -> None:
        model_op(trained.graph).state = fitted
        self._trained = trained
        self._note_values()

    def _result(self) -> Trained:
        if self._trained is None:
            raise TrainingError(f"The learner {self.id} is not trained. Call learner.train(task) first.")
        values = self._prediction_values()
        if not values.items() <= model_op(self._trained.graph).prediction_values().items():
            graph = self._trained.graph.clone()  # clones of the learner share the old one
            model_op(graph).set_prediction_values(values)
            self._trained = replace(self._trained, graph=graph)
        return self._trained


class GraphLearner(Learner):
    """A learner whose parameters are those of a graph."""

    class Config(TrainingConfig):
        graph: Annotated[Graph, pydantic.BeforeValidator(as_graph)]

    @property
    def graph(self) -> Graph:
        graph: Graph = self._parts[""]
        return graph

    def _default_id(self) -> str:
        """The ops that not every learner has. A checksum tells long chains with one beginning apart."""
        graph, common = self.config.graph, (PipeOpTorchIngress, IngressLazy, Respace, *_PREFIXES)
        ids = [id for id in graph.ids(sorted=True) if not isinstance(graph.pipeops[id], common)]
        if len(name := ".".join(ids)) <= _MAX_DEFAULT_ID:
            return name or "graph"
        ending = f"..{zlib.crc32(name.encode()):08x}"[:8]
        return name[: _MAX_DEFAULT_ID - len(ending)].rsplit(".", 1)[0] + ending

    def _make_parts(self) -> dict[str, Any]:
        return {"": completed(self.config.graph.clone(), self.config)}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        yield from ((name, slot._replace(is_alias=True)) for name, slot in training_slots(self.graph))
        yield from super()._slots()


@runtime_checkable
class Estimator(Protocol):
    """What has scikit-learn's interface."""

    def fit(self, *args: Any, **kwargs: Any) -> Any: ...
    def get_params(self) -> dict[str, Any]: ...


def as_learner(graph: GraphLike | Learner | Estimator, **arguments: Any) -> Learner:
    """A learner from a copy of a graph that ends in a model op, or of a scikit-learn estimator.

    Arguments are `id`, parameter values, and `loss`, `optimizer` and `callbacks` for a graph without such ops.
    An estimator takes `preprocess`: a graph, None, or "auto" for `ppl("robustify")` where a table needs it.
    """
    if isinstance(graph, Learner):
        return graph.clone(**arguments)
    if isinstance(graph, Estimator):
        from torchpipes.learners.estimator import SklearnLearner

        return SklearnLearner(graph, **arguments)
    return GraphLearner(graph=graph, **arguments)


def model_op(graph: Graph) -> PipeOpTorchModel:
    """The op that ends a learner's graph."""
    last = [graph.pipeops[end.id] for end in graph.output]
    if len(last) != 1 or not isinstance(last[0], PipeOpTorchModel):
        raise GraphError(
            f"A learner's graph must end in one model op, but it ends in {listing(op.id for op in last)}. "
            'Append po("torch_model_classif") or po("torch_model_regr").'
        )
    return last[0]


def completed(graph: Graph, config: params.ParamVals) -> Graph:
    """The graph, with the loss, optimizer and callback ops that it lacks put before the model op."""
    model = model_op(graph)
    kinds = {type(op) for op in graph.pipeops.values()}
    for kind, given, default in ((SetLoss, config.loss, model.default_loss), (SetOptimizer, config.optimizer, "adam")):
        if kind in kinds and given is not None:
            raise ParamError(f"The graph has a {kind.default_id} op already, so the learner cannot take another.")
        if kind not in kinds and (given or default):
            graph.insert_before(model.id, kind(given or default))
    if config.callbacks:
        graph.insert_before(model.id, SetCallbacks(config.callbacks))
    return graph


def training_slots(graph: Graph) -> Iterator[tuple[str, Slot]]:
    """The parameters under the names that all learners share, less those that two ops would claim."""
    slots = [
        (prefix + name, slot)
        for op in graph.pipeops.values()
        for kind, prefix in _PREFIXES.items()
        if isinstance(op, kind)
        for name, slot in op._slots()
    ]
    counts = Counter(name for name, _ in slots)
    return ((name, slot) for name, slot in slots if counts[name] == 1)


def _with_member_loss(job: Job) -> Job:
    """The job, with the mean loss of its members if the network ends in an ensemble's head."""
    assert isinstance(job.recipe, Recipe)
    [end] = job.recipe.outputs.values()
    return replace(job, loss=MemberLoss(job.loss, end.shape[1])) if isinstance(end.layer.op, EnsembleHead) else job


def _split(task: Task, settings: params.ParamVals, seed: int, joins_copies: bool) -> tuple[Task, Task | None]:
    """The rows to train on, and those to validate on."""
    validate = settings.validate
    if validate is None and settings.patience:
        validate = _DEFAULT_VALIDATION_SHARE
    if validate is None:
        return task, None
    if isinstance(validate, Task):
        if not validate.nrow:
            raise ParamError("The task in validate has no rows, as in a loaded learner: files hold none. Set it again.")
        return task, task.schema().conform(validate)
    if validate == "test":
        raise ParamError('validate="test" takes the test rows of a resampling. Here, pass a share or a task.')
    return InnerSplits(task, joins_copies).holdout(validate, seed_for("split", seed))


def to_learner(given: Any) -> Learner:
    """An untrained copy of whatever stands for a learner."""
    return (lrn(given) if isinstance(given, str) else as_learner(given)).untrained()
