"""A source of tensors, and the transformations that are applied when they are read."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.lazy.sources import RowShape, Shared, Source, common_shape
from torchpipes.errors import DataError, ShapeError

type Stage = Literal["train", "predict"]
type Rows = Tensor | list[Tensor]  # a list if their shapes differ


@dataclass(frozen=True, eq=False)
class Step:
    """A function of a batch, or with `rowwise` of one row, and the shape that it gives a row."""

    id: str
    function: Callable[[Tensor], Tensor]
    shape_rule: Callable[[RowShape], RowShape | None]
    stages: tuple[Stage, ...]
    rowwise: bool
    is_random: bool

    def __call__(self, rows: Rows) -> Rows:
        if isinstance(rows, Tensor) and not self.rowwise:
            result = self._applied(rows)
            if result.shape[:1] != rows.shape[:1]:
                raise ShapeError(f"{self.id} must keep the {len(rows)} rows, but gave {tuple(result.shape)}.")
            return result
        return gathered(map(self.on_row, rows))

    def on_row(self, row: Tensor) -> Tensor:
        return self._applied(row) if self.rowwise else self(row.unsqueeze(0))[0]

    def _applied(self, tensor: Tensor) -> Tensor:
        try:
            result = self.function(as_floats(tensor))
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise DataError(f"{self.id} fails on {tuple(tensor.shape)}: {type(error).__name__}: {error}") from error
        if not isinstance(result, Tensor):
            raise DataError(f"{self.id} must return a tensor, got a {type(result).__name__}.")
        return result


@dataclass(frozen=True, eq=False)
class Loader:
    """Reads items through those of its steps that belong to `stage`."""

    source: Source
    steps: tuple[Step, ...] = ()
    stage: Stage = "train"

    @property
    def active_steps(self) -> list[Step]:
        return [step for step in self.steps if self.stage in step.stages]

    @property
    def shape(self) -> RowShape | None:
        """The shape of one row, as far as it is known without reading."""
        return self.shape_after(self.source.shape)

    def shape_after(self, shape: RowShape | None) -> RowShape | None:
        """The shape that an item of this shape has after the active steps, by their shape rules."""
        for step in self.active_steps:
            shape = None if shape is None else step.shape_rule(shape)
        return shape

    def checksum(self, ids: Array) -> str:
        """A CRC of these items as they are stored, before any step. The items of a dataset are left out."""
        total = 0
        for buffer in self.source.stored_bytes(ids[ids != MISSING]):
            total = zlib.crc32(buffer, total)
        return f"{total:08x}"

    def split(self) -> tuple[Loader, tuple[Step, ...]]:
        """The loader up to its first random step, and the steps from there on."""
        steps = tuple(self.active_steps)
        n_fixed = next((number for number, step in enumerate(steps) if step.is_random), len(steps))
        return replace(self, steps=steps[:n_fixed]), steps[n_fixed:]

    def read(self, ids: Array, name_row: Callable[[int], str], shared: Shared | None = None) -> Rows:
        """Some items. If that fails, the error names the row, given its position among `ids`, and the item."""
        if (ids == MISSING).any():
            raise DataError(f"{name_row(int((ids == MISSING).argmax()))} is missing. Drop such rows.")
        try:
            return self.rows(ids, {} if shared is None else shared)
        except (ImportError, MemoryError):
            raise
        except Exception:
            for position, id in enumerate(ids.tolist()):
                try:
                    self.rows(np.array([id]), {})
                except Exception as error:
                    cause = error if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
                    raise DataError(
                        f"{name_row(position)} cannot be read from {self.source.describe(id)}. {cause}"
                    ) from error
            raise

    def rows(self, ids: Array, shared: Shared) -> Rows:
        """Like `read`, but errors pass through without naming the row."""
        fixed, later = self.split()
        found = self.source.read(ids, shared)
        if isinstance(found, Tensor):
            rows: Rows = found
            later = (*fixed.steps, *later)
        else:  # one by one, so that only one image at a time has its full size
            n_more = int(bool(later) and later[0].rowwise)  # fusing more random steps would reorder the draws
            for step in (*fixed.steps, *later[:n_more]):
                found = map(step.on_row, found)
            rows, later = gathered(found), later[n_more:]
        for step in later:
            rows = step(rows)
        return rows


class JoinedSource(Source):
    """The items of several loaders, one after another."""

    def __init__(self, parts: Sequence[Loader]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.source) for part in parts)])
        self.shape = common_shape([part.shape for part in parts])
        self.is_mapped = any(part.source.is_mapped for part in parts)
        self.is_opaque = any(part.source.is_opaque for part in parts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, ids: Array, shared: Shared) -> Iterator[Tensor]:
        return (part.rows(np.array([own]), shared)[0] for part, own in map(self._found, ids.tolist()))

    def describe(self, id: int) -> str:
        part, own = self._found(id)
        return part.source.describe(own)

    def stored_bytes(self, ids: Array) -> Iterator[Any]:
        for part, own in map(self._found, ids.tolist()):
            yield from part.source.stored_bytes(np.array([own]))

    def _found(self, id: int) -> tuple[Loader, int]:
        number = int(self.starts.searchsorted(id, "right")) - 1
        return self.parts[number], id - int(self.starts[number])


def gathered(rows: Iterable[Tensor]) -> Rows:
    """Rows as one tensor, if they have one shape."""
    listed = of_one_dtype(list(rows))
    return torch.stack(listed) if len({row.shape for row in listed}) == 1 else listed


def of_one_dtype(rows: list[Tensor]) -> list[Tensor]:
    """The rows in a dtype that holds all their values."""
    if len({row.dtype for row in rows if row.numel()}) <= 1:
        return rows
    rows = list(map(as_floats, rows))
    dtype = reduce(torch.promote_types, {row.dtype for row in rows})
    return [row.to(dtype) for row in rows]


def as_floats(tensor: Tensor) -> Tensor:
    """Bytes are pixels, and become floats from 0 to 1."""
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor
