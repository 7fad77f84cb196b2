"""The module that a recipe builds."""

import copy
from collections.abc import Callable
from typing import Any

import torch


class Network(torch.fx.GraphModule):
    """A `GraphModule` that keeps its attributes and hooks in copies, and whose blocks are `ModuleList`s.

    A plain `GraphModule` drops attributes and hooks, and replaces each `ModuleList` by a bare `Module`.
    """

    def __init__(self, root: torch.nn.Module, graph: torch.fx.Graph) -> None:
        super().__init__(root, graph, class_name="Network")
        self._modules.update(root._modules)

    def __copy__(self) -> torch.fx.GraphModule:
        return Network(self, self.graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.fx.GraphModule:
        twin: torch.fx.GraphModule = super().__deepcopy__(memo)
        vars(twin).update(copy.deepcopy(_state(self), memo))
        type(twin).__name__ = type(self).__name__  # fx makes a class for each instance
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, super().__reduce__(), _state(self)


def _state(network: Network) -> dict[str, Any]:
    return {name: value for name, value in vars(network).items() if name not in ("_graph", "_compiled_call_impl")}


def _restored(load: Callable[..., torch.fx.GraphModule], arguments: tuple[Any, ...]) -> Network:
    plain = load(*arguments)
    return Network(plain, plain.graph)
