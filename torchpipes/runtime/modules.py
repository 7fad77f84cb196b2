"""Calling any torch module, whatever it returns."""

from collections.abc import Iterator, Mapping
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
