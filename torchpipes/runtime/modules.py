"""Calling any torch module, whatever it returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchpipes.errors import ShapeError


def main_output(output: Any) -> torch.Tensor:
    """The tensor that predictions come from: the only one, or the first of several."""
    while not isinstance(output, torch.Tensor):
        if not isinstance(output, Mapping | list | tuple) or not output:
            raise ShapeError(f"A network must return a tensor, or a tuple or dict of them, got {output!r}.")
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def tensors_in(result: Any) -> Iterator[torch.Tensor]:
    """All tensors of an output."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(item)


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards, each layer is in the mode that it was in before."""
    in_training = [module for module in network.modules() if module.training]
    if in_training:
        network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in in_training:
            module.training = True


def run_by_layer(network: torch.nn.Module, inputs: Sequence[torch.Tensor], call: Callable[..., Any]) -> Any:
    """A forward pass in which `call(id, layer, *args, **kwargs)` runs each layer. A user's whole module has no id."""
    if not isinstance(network, torch.fx.GraphModule):
        return call("", network, *inputs)

    class ByLayer(torch.fx.Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            return call(target, network.get_submodule(target), *args, **kwargs)

    interpreter = ByLayer(network)
    interpreter.args_iter = iter(inputs)
    for node in network.graph.nodes:  # `run` would start a thread for its progress bar
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[node]
