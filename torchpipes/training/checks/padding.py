"""A trial of whether a sequence's output depends on its batch, which holds for users' own layers too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchpipes.errors import GraphError, advice
from torchpipes.runtime.modules import evaluating, main_output, run_by_layer
from torchpipes.runtime.randomness import seeded
from torchpipes.training.streams import Reader

_SAMPLED_ROWS, _MAX_SEARCHED_ROWS = 32, 2048


def check_padding(reader: Reader, network: torch.nn.Module, device: torch.device) -> None:
    """Raise if a short row has another output beside a long one than beside itself."""
    for id in (id for id, one in reader.lazy.items() if one.is_padded):
        short, long = _short_and_long(reader, id)
        alone, padded = (reader.read(0, np.array([short, other])) for other in (short, long))
        # The row's values are taken from one read, since augmentation draws anew.
        for original, copy in zip(alone, padded, strict=True):
            if any(size > padded_size for size, padded_size in zip(original.shape, copy.shape, strict=True)):
                return
            copy[0] = 0
            _leading(copy, original)[0] = original[0]
        with seeded(0, device):
            first, again, found = [_outputs(network, inputs, device) for inputs in (alone, alone, padded)]
        is_random = not _agree(first[""], again[""])
        if not is_random and not _agree(first[""], found[""]):
            culprit = next(name for name in first if name in found and not _agree(first[name], found[name]))
            fix = advice(
                graph='Give a layer of your own nn("sequence_mask") as a second input. To sum a sequence up, '
                'use nn("mean"), nn("max"), or return_sequences=False in a recurrent layer.',
                preset="Give the rows one length, or build a graph, whose layers get a mask.",
            )
            raise GraphError(
                f"{culprit or 'The network'} reads the padding of sequences, so a row's prediction would depend on "
                f"its batch. {fix}"
            )


def _short_and_long(reader: Reader, id: str) -> tuple[int, int]:
    """Two rows of different lengths. That can take a search, where most were cut to one length."""
    positions = np.random.default_rng(0).permutation(len(reader))[:_MAX_SEARCHED_ROWS]
    by_length: dict[int, int] = {}
    for start in range(0, len(positions), _SAMPLED_ROWS):
        some = positions[start : start + _SAMPLED_ROWS]
        by_length.update(zip(reader.lengths(id, some), some.tolist(), strict=True))
        if len(by_length) > 1:
            break
    return by_length[min(by_length)], by_length[max(by_length)]


def _outputs(network: torch.nn.Module, inputs: Sequence[Tensor], device: torch.device) -> dict[str, Tensor]:
    """In eval mode, each layer's output by its id, and last the network's, under no name."""
    outputs: dict[str, Tensor] = {}

    def noted(id: str, layer: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = layer(*args, **kwargs)
        if not isinstance(next(iter(args), None), PackedSequence):  # its rows are not in their order
            outputs[id] = main_output(result)
        return result

    with evaluating(network):
        outputs[""] = main_output(run_by_layer(network, [tensor.to(device) for tensor in inputs], noted))
    return outputs


def _leading(padded: Tensor, like: Tensor) -> Tensor:
    return padded[tuple(map(slice, like.shape))]


def _agree(alone: Tensor, padded: Tensor) -> bool:
    first, second = (torch.atleast_1d(one)[0].double() for one in (alone, _leading(padded, alone)))
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)
