"""The forward pass alone, for predicting many batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipes.tape.masks import Masks
from torchpipes.tape.program import Program, SplitNetwork


def replayed(network: torch.nn.Module) -> Callable[..., Any]:
    """A stand-in for a network in eval mode on the CPU, whose tail reuses its buffers from batch to batch."""
    is_float32 = all(weight.dtype == torch.float32 for weight in network.parameters())
    if not (is_float32 and isinstance(network, torch.fx.GraphModule) and (split := SplitNetwork(network)).tail):
        return network
    programs: dict[tuple[torch.Size, ...], Program] = {}

    def forward(*inputs: Tensor) -> Tensor:
        tail_inputs = split.front(*inputs)
        key = tuple(tensor.shape for tensor in tail_inputs)
        if key not in programs:
            programs.clear()
            programs[key] = Program([split], tail_inputs, [Masks()], learns=False)
        return programs[key].run_forward(tail_inputs).clone()

    return forward
