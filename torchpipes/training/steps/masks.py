"""Dropout masks cut from 64-bit random words. torch's own take as long to draw as a layer's matrix product."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

_LEVELS = 2**16  # each word gives four draws
_BULK = 2**16  # values drawn at a time, where one mask is smaller
_MAX_STREAMS = 256


def can_draw(p: float) -> bool:
    """Whether 16 bits hold this probability to within a thousandth of it and of its complement."""
    return min(p, 1 - p) * _LEVELS >= 500


class Masks:
    """Tensors that are 0 with probability `p`, and `1 / (1 - p)` elsewhere."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Take a new seed from torch's generator, and keep nothing that a checkpoint would have to hold."""
        self._words: np.random.BitGenerator | None = None
        self._streams: dict[tuple[float, Sequence[int]], Iterator[torch.Tensor]] = {}

    def next(self, p: float, shape: torch.Size) -> torch.Tensor:
        """A fresh mask."""
        stream = self._streams.get((p, shape))
        if stream is None:
            if len(self._streams) > _MAX_STREAMS:  # the shapes depend on the data
                self._streams.clear()
            stream = self._streams[p, shape] = self._stream(p, shape)
        return next(stream)

    def _stream(self, p: float, shape: torch.Size) -> Iterator[torch.Tensor]:
        if self._words is None:
            self._words = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))
        threshold, scale, most = np.uint16(round(p * _LEVELS)), 1 / (1 - p), max(_BULK // max(shape.numel(), 1), 1)
        count = 1
        while True:
            size = count * shape.numel()
            draws = self._words.random_raw(-(-size // 4)).view(np.uint16)[:size]
            kept = torch.from_numpy((draws >= threshold).view(np.uint8))
            yield from kept.to(torch.float32).mul_(scale).view(count, *shape)
            count = min(4 * count, most)
