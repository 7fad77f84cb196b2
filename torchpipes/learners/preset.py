"""The base of the ready-made learners: parameters, and a function that builds a graph from them."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torchpipes import params
from torchpipes.graph.graph import Graph, GraphLike, as_graph, chain_graphs
from torchpipes.learners.learner import Learner, TrainingConfig, completed, training_slots
from torchpipes.params.param_set import Slot
from torchpipes.registry.lookups import po


class Preset(Learner):
    """A subclass declares `Params` and defines `_network`. Its id starts with `classif.` or `regr.`."""

    Config: ClassVar[type[params.Params]] = TrainingConfig

    @property
    def graph(self) -> Graph:
        """A new graph for the present parameter values, to print, plot or take apart."""
        return chain_graphs([self._network(self.param_vals), self._parts["training"]])

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        """The ops from the task to the network's output."""
        raise NotImplementedError(f"{type(self).__name__} must define _network.")

    def _make_parts(self) -> dict[str, Any]:
        model = po(f"torch_model_{self.default_id.partition('.')[0]}")
        return {"training": completed(as_graph(model), self.config)}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        yield from ((name, Slot(self, name)) for name in self._schema().model_fields)
        yield from training_slots(self._parts["training"])
