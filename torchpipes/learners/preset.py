"""The base of the ready-made learners: parameters, and a function that builds a graph from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from torchpipes import params
from torchpipes.data.identifiers import without_identifiers
from torchpipes.data.prediction import Prediction
from torchpipes.data.task import Task
from torchpipes.errors import in_a_preset
from torchpipes.graph.graph import Graph, GraphLike, as_graph, chain_graphs
from torchpipes.learners.learner import Finish
from torchpipes.learners.network import NetworkLearner, TrainingConfig, completed, model_op, training_slots
from torchpipes.params.param_set import Slot, restated
from torchpipes.params.tuning import TuneToken
from torchpipes.pipeops.model import CallbacksLike, OptimizerLike, PipeOpTorchModel
from torchpipes.registry.lookups import po
from torchpipes.training.callback import TorchCallback, as_torch_callbacks
from torchpipes.training.callbacks.schedulers import Scheduler
from torchpipes.training.job import Job

_TRAINING_SETUP = ("default_optimizer", "default_callbacks", "training_defaults", "default_search_space")


class PresetConfig(TrainingConfig):
    optimizer: OptimizerLike | None = Field(None, description="By default, the preset's own.")
    callbacks: CallbacksLike | None = Field(  # type: ignore[assignment]
        None, description="They join the preset's own. A schedule replaces its schedule, and `[]` removes all."
    )


class Preset(NetworkLearner):
    """A subclass declares `Params` and defines `_network`. Its id starts with `classif.` or `regr.`.

    Attributes:
        default_optimizer, default_callbacks: Their keys.
        training_defaults: Defaults for `epochs`, `opt.lr`, `loss.*`, `cb.<id>.*` and so on. Those of
            an optimizer, a loss or a callback lapse when the user passes another.
        default_search_space: What `tune` searches if no parameter is `to_tune`, less what the user has set.
    """

    Config: ClassVar[type[params.Params]] = PresetConfig
    default_optimizer: ClassVar[str] = "adam"
    default_callbacks: ClassVar[Sequence[str]] = ()
    training_defaults: ClassVar[Mapping[str, Any]] = {}
    default_search_space: ClassVar[Mapping[str, TuneToken]] = {}

    @property
    def graph(self) -> Graph:
        """A new graph for the present parameter values, to print, plot or take apart."""
        twin, given = self.clone(), self.param_set.values
        defaults = {name: value for name, value in self._defaults().items() if name not in given}
        if not self.picks_an_epoch:
            defaults = {name: value for name, value in defaults.items() if name not in ("measures_valid", "calibrate")}
        twin.param_set.set_values(defaults)
        return chain_graphs([self._network(self.param_vals), twin._parts["training"]])

    def search_space(self) -> dict[str, TuneToken]:
        """The default search space, for the parameters that have not been set."""
        given = self.param_set.values
        return {name: token for name, token in self._in_force(self.default_search_space).items() if name not in given}

    @property
    def _model_op(self) -> PipeOpTorchModel:
        return model_op(self._parts["training"])  # `graph` cannot be built while a parameter awaits tuning

    def _prepare(self, task: Task) -> tuple[Job, Finish]:
        if values := self._defaults_for(task):
            return self.clone(param_vals=values)._prepare(task)
        with in_a_preset(self._chooses_preprocessing):
            job, finish = super()._prepare(task)
        return replace(job, is_preset=True), finish

    def training_setup(self) -> dict[str, Any]:
        """The class attributes that say how it trains. A saved file keeps them, since a release may change them."""
        return {name: getattr(self, name) for name in _TRAINING_SETUP}

    def use_training_setup(self, setup: Mapping[str, Any]) -> None:
        """Take back what `training_setup` gave. Call it before any value is set."""
        if setup != self.training_setup():
            vars(self).update({name: setup[name] for name in _TRAINING_SETUP})
            self._parts = self._make_parts()

    def predict_newdata(self, data: Any) -> Prediction:
        with in_a_preset(self._chooses_preprocessing):
            return super().predict_newdata(data)

    @property
    def _chooses_preprocessing(self) -> bool:
        return True

    def _usable(self, task: Task) -> Task:
        return without_identifiers(task) if self._chooses_preprocessing else task

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        """The ops from the task to the network's output."""
        raise NotImplementedError(f"{type(self).__name__} must define _network.")

    def _make_parts(self) -> dict[str, Any]:
        model = po(f"torch_model_{self.default_id.partition('.')[0]}")
        own = as_torch_callbacks(list(self._own_callbacks))
        chosen = {
            "optimizer": self.config.optimizer or self.default_optimizer,
            "callbacks": (*own, *(self.config.callbacks or ())),
        }
        return {"training": completed(as_graph(model), params.ParamVals({**self.config, **chosen}))}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        yield from ((name, Slot(self, name)) for name in self._schema().model_fields)
        defaults = self._defaults()
        for name, slot in training_slots(self._parts["training"]):
            yield name, restated(slot, default=defaults[name]) if name in defaults else slot

    @property
    def _own_callbacks(self) -> list[str]:
        given = self.config.callbacks
        if given is None:
            return list(self.default_callbacks)
        kept = (own for own in as_torch_callbacks(list(self.default_callbacks)) if given)
        return [own.id for own in kept if not any(_replaces(one, own) for one in given)]

    def _defaults(self) -> dict[str, Any]:
        return self._in_force(self.training_defaults)

    def _defaults_for(self, task: Task) -> dict[str, Any]:
        """The values that these training rows call for, of parameters that the user has not set."""
        return {}

    def _in_force(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """Without the entries for those parts that the user has replaced."""
        lapsed = (
            *(["opt."] if self.config.optimizer else []),
            *(["loss."] if self.config.loss else []),
            *(f"cb.{id}." for id in set(self.default_callbacks).difference(self._own_callbacks)),
        )
        return {name: value for name, value in by_name.items() if not name.startswith(lapsed)}


def _replaces(given: TorchCallback, own: TorchCallback) -> bool:
    return given.id == own.id or (isinstance(given, Scheduler) and isinstance(own, Scheduler))
