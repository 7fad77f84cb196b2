"""A user's own torch module as the whole network."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import pydantic
import torch

from torchpipes import params
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, listing
from torchpipes.graph.graph import Graph, GraphLike, as_graph
from torchpipes.graph.layer import Layer
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.verify import checked_call
from torchpipes.learners.learner import Finish
from torchpipes.learners.network import TrainingConfig, training_slots
from torchpipes.learners.preset import Preset
from torchpipes.learners.presets.featureless import task_output_shape
from torchpipes.params.signature import named_arguments
from torchpipes.registry.lookups import mlr_learners, nn, po, ppl
from torchpipes.training.job import Job

_Token = Annotated[Graph, pydantic.BeforeValidator(as_graph)]


@dataclass(frozen=True)
class _WholeNetwork:
    """The recipe of a network that is one module, which may return whatever its loss takes."""

    layer: Layer
    input_ids: Sequence[str]
    gives: None = None

    def build(self) -> torch.nn.Module:
        return self.layer.build()

    def checked_forward(self, network: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Any:
        return checked_call(self.layer, network, inputs, needed=inputs)


class _ModuleConfig(params.Params):
    module_generator: Annotated[Callable[..., Any], pydantic.AfterValidator(copy.deepcopy)] = pydantic.Field(
        description="A module class, whose `__init__` may declare `task` and `shapes_in`; or a module to copy."
    )
    ingress_tokens: dict[str, _Token] | None = pydantic.Field(
        None,
        description="For each argument of `forward`, an ingress op or a graph that ends in one. By default, "
        "one input with all features as scaled numbers.",
    )
    param_set: type[params.Params] | None = pydantic.Field(None, description="In place of the inferred parameters.")


class _ModuleLearner(Preset):
    class Config(TrainingConfig, _ModuleConfig):  # pydantic puts the last base's fields first
        pass

    def _prepare(self, task: Task) -> tuple[Job, Finish]:
        job, finish = super()._prepare(task)
        assert isinstance(job.recipe, Recipe)
        if len(job.recipe.layers) > 1:
            raise ParamError(f"{self.id}: each of ingress_tokens must end in an ingress op.")
        return replace(job, recipe=_WholeNetwork(job.recipe.layers[0], job.recipe.input_ids)), finish

    @property
    def _chooses_preprocessing(self) -> bool:
        return not self.config.ingress_tokens

    def _make_parts(self) -> dict[str, Any]:
        parts = super()._make_parts()
        # A module's `device` can keep its default, since the whole network is moved after it is built.
        taken = {*self.Config.model_fields, *dict(training_slots(parts["training"]))} - {"device"}
        if clashes := [name for name in self._schema().model_fields if name in taken]:
            raise ParamError(
                f"{self.id}: the module takes {listing(clashes)}, as the learner itself does. "
                "Rename that argument, or leave it out with param_set."
            )
        return parts

    def _schema(self) -> type[params.Params]:
        return self._op()._schema()

    def _op(self, n_inputs: Any = None) -> PipeOp:
        return nn("module", self.config.module_generator, self.config.param_set, task_output_shape, n_inputs)

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        tokens = self.config.ingress_tokens or {"input": ppl("robustify") >> po("torch_ingress_num", lazy=True)}
        names = self._in_forward_order(list(tokens))
        return [tokens[name] for name in names] >> self._op(tuple(names)).clone(param_vals=param_vals)

    def _in_forward_order(self, names: list[str]) -> list[str]:
        generator = self.config.module_generator
        if len(names) == 1 or not hasattr(generator, "forward"):
            return names
        first = list(named_arguments(generator.forward))[isinstance(generator, type) :][: len(names)]
        if set(first) != set(names):
            raise ParamError(
                f"{self.id}: ingress_tokens has {listing(names)}, but the first arguments of forward are "
                f"{listing(first)}."
            )
        return first


@mlr_learners.builtin
class ClassifModule(_ModuleLearner):
    """Your own torch module for classification. The arguments of its `__init__` are parameters."""

    default_id = "classif.module"


@mlr_learners.builtin
class RegrModule(_ModuleLearner):
    """Your own torch module for regression. The arguments of its `__init__` are parameters."""

    default_id = "regr.module"
