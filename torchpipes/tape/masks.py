"""Dropout masks cut from 64-bit random words. torch's own take as long to draw as a layer's matrix product."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

_LEVELS = 2**16  # each word gives four draws
_BULK = 2**16  # values drawn at a time, where one mask is smaller
_MAX_STREAMS = 256


def can_draw(p: float) -> bool:
    """Whether 16 bits hold this probability to within a thousandth of it and of its complement."""
    return min(p, 1 - p) * _LEVELS >= 500


def mask_stream(draw: Callable[[int], torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    """Masks of `size` values one at a time, from ever larger draws, since a call costs as much as a small mask."""
    count, most = 1, max(_BULK // max(size, 1), 1)
    while True:
        yield from draw(count)
        count = min(4 * count, most)


class Masks:
    """Tensors that are 0 with probability `p`, and `1 / (1 - p)` elsewhere."""

    def __init__(self) -> None:
        self.restart([0])

    def restart(self, seed: Sequence[int]) -> None:
        """Start over, as each epoch does, so that there is no state for a checkpoint to hold."""
        self._seed = seed
        self._words: np.random.BitGenerator | None = None
        self.streams: dict[Hashable, Iterator[torch.Tensor]] = {}

    def next(self, p: float, shape: torch.Size) -> torch.Tensor:
        """A fresh mask."""
        stream = self.streams.get((p, shape))
        if stream is None:
            if len(self.streams) > _MAX_STREAMS:  # the shapes depend on the data
                self.streams.clear()
            stream = self.streams[p, shape] = mask_stream(partial(self.draw, p, shape), shape.numel())
        return next(stream)

    def draw(self, p: float, shape: torch.Size, count: int) -> torch.Tensor:
        """`count` fresh masks along a new first axis."""
        if self._words is None:
            self._words = np.random.SFC64(self._seed)
        size = count * shape.numel()
        draws = self._words.random_raw(-(-size // 4)).view(np.uint16)[:size]
        is_kept = torch.from_numpy((draws >= np.uint16(round(p * _LEVELS))).view(np.uint8))
        return is_kept.to(torch.float32).mul_(1 / (1 - p)).view(count, *shape)
