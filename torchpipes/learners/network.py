"""A learner of one network. It settles the seed and the validation split, and walks its graph to get a job."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import pandas as pd
import pydantic
import torch

from torchpipes import params
from torchpipes.data.inner_splits import InnerSplits, in_parts
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import Split
from torchpipes.data.task import Task
from torchpipes.errors import GraphError, ParamError, listing
from torchpipes.graph.graph import Graph, as_graph
from torchpipes.graph.outline import Outline, outlines_of
from torchpipes.graph.recipe import Recipe
from torchpipes.learners.first_release import restore_defaults
from torchpipes.learners.learner import Finish, Learner, Prepared
from torchpipes.outputs.onnx import OnnxGraph
from torchpipes.params.param_set import Slot
from torchpipes.pipeops.ingress import IngressLazy, PipeOpTorchIngress
from torchpipes.pipeops.model import (
    CallbacksLike,
    LossLike,
    OptimizerLike,
    PipeOpTorchModel,
    SetCallbacks,
    SetLoss,
    SetOptimizer,
)
from torchpipes.pipeops.preprocessing.spacing import Respace
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.processes import of_first_process, share_a_fit
from torchpipes.runtime.randomness import seed_for, seeded, settle_seed
from torchpipes.training.callbacks.checkpoint import checkpoint_to_resume
from torchpipes.training.checkpoints import is_of_first_release
from torchpipes.training.fitted import FittedNetwork
from torchpipes.training.job import Examples, Job

if TYPE_CHECKING:
    from torchpipes.figures import Figure

_DEFAULT_VALIDATION_SHARE = 0.2
_HELD_OUT_PARTS = 4
_MAX_DEFAULT_ID = 35  # with ".tuned.bagged", it still fits a cell as pandas prints it
_PREFIXES = {PipeOpTorchModel: "", SetOptimizer: "opt.", SetLoss: "loss.", SetCallbacks: "cb."}


class TrainingConfig(params.Params):
    """The constructor arguments that all networks have."""

    loss: LossLike | None = pydantic.Field(None, description="By default, the loss follows the task.")
    optimizer: OptimizerLike | None = pydantic.Field(None, description="By default, Adam.")
    callbacks: CallbacksLike = ()


@dataclass(frozen=True, eq=False)
class Trained:
    """A trained copy of a learner's graph, and the features and classes that it expects."""

    graph: Graph
    schema: Task
    inputs: dict[str, Outline]  # by ingress op: what the layers were built for


class NetworkLearner(Learner):
    """One network with its preprocessing: a graph that ends in a model op.

    It has that op's parameters (`epochs`, `seed`, `validate`, ...), and `opt.*`, `loss.*` and `cb.<callback id>.*`.
    """

    Params: ClassVar[type[params.Params]] = params.Params
    State = Trained
    takes_weights = True
    state: Trained

    @property
    def graph(self) -> Graph:
        """The graph that is trained. Training works on a copy, so this one stays untrained."""
        raise NotImplementedError(f"{type(self).__name__} must define graph.")

    @property
    def graph_model(self) -> Graph:
        """The trained copy of the graph, with each op's `state`."""
        return self.state.graph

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
        return {} if self.model.best_epoch is None else {"epochs": self.model.best_epoch}

    @property
    def task_types(self) -> tuple[str, ...] | None:
        return self._model_op.task_types

    @property
    def picks_an_epoch(self) -> bool:
        return self.validate is not None or bool(self.param_set["patience"])

    def prepare_split(self, task: Task, split: Split, is_held_out: bool) -> Prepared:
        if not self.validates_on_test:
            return self.prepare(task, split.train)
        rows, parts = task.filter(split.test), tuple[int, ...]()
        if is_held_out and self.param_set["restore_best_weights"]:
            rows, parts = in_parts(rows, _HELD_OUT_PARTS)
        _, job, finish = self.clone(validate=rows).prepare(task, split.train)
        assert job is not None

        def finish_as_given(fitted: FittedNetwork) -> Any:
            trained = finish(fitted)
            model_op(trained.graph).param_set["validate"] = "test"
            return trained

        return Prepared(self, replace(job, valid_parts=parts), finish_as_given)

    def networks(self) -> list[NetworkLearner]:
        return [self]

    def to_onnx(self, graph: OnnxGraph, of_networks: Mapping[Learner, str]) -> str:
        return of_networks[self]

    def _prepare(self, task: Task) -> tuple[Job, Finish]:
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
        task = _with_output(task, graph)
        task, held_out = _split(task, settings, seed, joins_copies=not is_of_first_release(checkpoint))
        model.param_set["seed"] = seed
        with seeded(seed_for("preprocessing", seed), borrowing=needed_by(graph, task)):
            [job] = graph.train(task)
            if held_out is not None:
                [reached] = graph.flow(held_out, lambda op, items: items if op is model else op.predict(items))
                job = replace(job, valid=Examples.of(reached, job.recipe.input_ids, settings.tensor_dataset))
        if isinstance(settings.validate, Task):  # the trained graph holds no rows
            model.param_set["validate"] = settings.validate.schema()
        assert isinstance(job.recipe, Recipe)
        trained = Trained(graph, schema, outlines_of(job.recipe))

        def finish(fitted: FittedNetwork) -> Trained:
            model.state = fitted
            return trained

        return replace(job, checkpoint=checkpoint), finish

    def _predict_data(self, data: Any) -> Prediction:
        prediction: Prediction = self.state.graph.predict(self.state.schema.conform(data))[0]
        return prediction

    def plot_history(self) -> Figure:
        """The loss and the measures by epoch."""
        from torchpipes.training.plots import plot_history

        return plot_history([self.model])

    def _describe_model(self) -> list[str]:
        n_weights = sum(parameter.numel() for parameter in self.network.parameters())
        return [f"network: {n_weights:,} weights after {self.model.epochs} epochs, seed {self.model.seed}"]

    def _prediction_values(self) -> dict[str, Any]:
        return self._model_op.prediction_values()

    def _with_prediction_values(self, state: Trained) -> Trained:
        values = self._prediction_values()
        if values.items() <= model_op(state.graph).prediction_values().items():
            return state
        graph = state.graph.clone()
        model_op(graph).set_prediction_values(values)
        return replace(state, graph=graph)

    @property
    def _model_op(self) -> PipeOpTorchModel:
        """The untrained op that has the present values."""
        return model_op(self.graph)


class GraphLearner(NetworkLearner):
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
    """The parameters under the names that all networks share, less those that two ops would claim."""
    slots = [
        (prefix + name, slot)
        for op in graph.pipeops.values()
        for kind, prefix in _PREFIXES.items()
        if isinstance(op, kind)
        for name, slot in op._slots()
    ]
    counts = Counter(name for name, _ in slots)
    return ((name, slot) for name, slot in slots if counts[name] == 1)


def _with_output(task: Task, graph: Graph) -> Task:
    """The task with the output that the graph's loss trains: the head needs its width before that op is reached."""
    chosen = [op.part.output_for(task) for op in graph.pipeops.values() if isinstance(op, SetLoss)]
    return task.with_output(chosen[0]) if len(chosen) == 1 else task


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
