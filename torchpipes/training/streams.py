"""Reading the inputs of batches as they are needed, in this process or ahead of time in workers."""

from __future__ import annotations

import copy
import multiprocessing
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipes.data.arrays import Array
from torchpipes.data.lazy.loader import Loader, Rows
from torchpipes.data.lazy.sources import BYTES_PER_READ, ArraySource, ListSource, Shared, Source
from torchpipes.data.lazy_input import LENGTHS, LazyInput
from torchpipes.data.task import Task
from torchpipes.errors import Error
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.randomness import draws_from_generators, seed_for, seeded

MAX_KEPT_BYTES = 2**30  # of one column, under tensor_dataset="auto"

_FIRST_ROWS, _MAX_ROWS_PER_READ = 8, 1024

Request = tuple[int, Array]  # a seed, and the positions of a batch's rows


def has_lazy_input(task: Task) -> bool:
    return any(isinstance(one, LazyInput) for one in task.inputs.values())


class Reader(torch.utils.data.Dataset[Any]):
    """All inputs of a network for any rows of a task. Tables are converted at once, and lazy columns on request."""

    def __init__(self, task: Task, input_ids: Sequence[str]) -> None:
        self._input_ids, self._index = input_ids, task.index
        inputs = {id: task.inputs[id] for id in dict.fromkeys(id.removesuffix(LENGTHS) for id in input_ids)}
        self.lazy = {id: one for id, one in inputs.items() if isinstance(one, LazyInput)}
        self.tensors = {id: one.read(0, task.nrow) for id, one in inputs.items() if id not in self.lazy}
        self.beside = {id: one.beside.read(0, task.nrow) for id, one in self.lazy.items() if one.beside is not None}
        self._borrowing = needed_by(self.lazy)

    def read(self, seed: int, positions: Array) -> tuple[Tensor, ...]:
        """The inputs for some rows. All random draws follow from the seed."""
        found: dict[str, Any] = {id: tensor[positions] for id, tensor in self.tensors.items()}
        shared: Shared = {}
        with seeded(seed, borrowing=self._borrowing), torch.no_grad():
            for id, one in self.lazy.items():
                found[id], found[id + LENGTHS] = one.batch(positions, self._namer(one, positions), shared)
        found |= {id: torch.cat([found[id], numbers[positions]], 1) for id, numbers in self.beside.items()}
        return tuple(found[id] for id in self._input_ids)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def has_open_sizes(self) -> bool:
        return any(None in one.shape for one in self.lazy.values())

    def lengths(self, id: str, positions: Array) -> list[int]:
        """The lengths of some rows of a padded input."""
        one = self.lazy[id]
        with seeded(0, borrowing=self._borrowing), torch.no_grad():
            return [
                len(torch.atleast_1d(row)) for row in one.loader.read(one.ids(positions), self._namer(one, positions))
            ]

    def __getitem__(self, request: Request) -> tuple[Tensor, ...] | Error:
        try:
            return self.read(*request)
        except Error as error:  # a DataLoader would bury the message in a traceback
            return type(error)(*error.args)  # without its traceback, which some libraries would pickle along

    def keeping(self, max_bytes: float) -> Reader:
        """The reader with all in memory that fits and never changes: a column up to its first random step."""
        kept = copy.copy(self)
        kept.lazy, kept.tensors, kept.beside = dict(self.lazy), dict(self.tensors), dict(self.beside)
        for id, one in self.lazy.items():
            fixed, later = one.loader.split()
            is_in_memory = isinstance(fixed.source, ArraySource | ListSource) and not fixed.steps
            is_whole = not later and None not in one.shape
            if (fixed.source.is_mapped and max_bytes < np.inf) or (is_in_memory and not is_whole):
                continue
            source = self._loaded(one, fixed, is_whole, max_bytes)
            if isinstance(source, Tensor):
                kept.tensors[id] = torch.cat([source, kept.beside.pop(id)], 1) if id in self.beside else source
                del kept.lazy[id]
            elif source is not None:
                loader = Loader(source, later, fixed.stage)
                column = replace(one.column, data=np.arange(len(source)), rows=None, loader=loader)
                kept.lazy[id] = replace(one, columns={one.name: column})
        return kept

    def _loaded(self, one: LazyInput, fixed: Loader, is_whole: bool, max_bytes: float) -> Tensor | Source | None:
        """All rows, as the network takes them if `is_whole`. None if they are too large, or differ between reads."""
        n_rows = len(self._index)

        def read(start: int, count: int) -> Rows:
            positions = np.arange(start, min(start + count, n_rows))
            name_row = self._namer(one, positions)
            with torch.no_grad():
                rows = fixed.read(one.ids(positions), name_row)
            return one.joined(rows, name_row)[0] if is_whole else rows

        rows, is_random = draws_from_generators(lambda: read(0, _FIRST_ROWS), self._borrowing)
        if is_random or not all(map(torch.equal, rows, read(0, _FIRST_ROWS))):  # as a dataset that augments does
            return None
        store, n_read, n_bytes = _Store(n_rows), 0, 0
        while True:
            n_read += len(rows)
            n_bytes += rows.nbytes if isinstance(rows, Tensor) else sum(row.nbytes for row in rows)
            if n_bytes * n_rows > max_bytes * n_read:
                return None
            store.add(rows)
            if n_read == n_rows:
                return store.whole if is_whole else store.as_source()
            rows = read(n_read, min(BYTES_PER_READ * n_read // max(n_bytes, 1) + 1, _MAX_ROWS_PER_READ))

    def _namer(self, one: LazyInput, positions: Array) -> Callable[[int], str]:
        def name_row(number: int) -> str:
            return f"The row {self._index[positions[number]]} of {one.name!r}"

        return name_row


class _Store:
    """Collects rows in one tensor for as long as they have one shape and dtype, and then in a list."""

    def __init__(self, n_rows: int) -> None:
        self._n_rows, self._filled = n_rows, 0
        self.whole: Tensor | None = None
        self._others: list[Tensor] = []

    def add(self, rows: Rows) -> None:
        if isinstance(rows, Tensor) and not self._others:
            self.whole = rows.new_empty(self._n_rows, *rows.shape[1:]) if self.whole is None else self.whole
            if (rows.shape[1:], rows.dtype) == (self.whole.shape[1:], self.whole.dtype):
                self.whole[self._filled : self._filled + len(rows)] = rows
                self._filled += len(rows)
                return
        self._others.extend(rows)

    def as_source(self) -> Source:
        if self.whole is None:
            return ListSource(self._others)
        return (
            ListSource([*self.whole[: self._filled], *self._others])
            if self._others
            else ArraySource(self.whole.numpy())
        )


def _start_method() -> str:
    """The user's, or on Linux a fork, which takes no seconds of imports. torch cannot use that of joblib's workers."""
    chosen, known = multiprocessing.get_start_method(allow_none=True), multiprocessing.get_all_start_methods()
    default = "fork" if sys.platform == "linux" else known[0]
    return chosen if chosen in known else default


class Stream:
    """Gives batches from a reader. Workers read those ahead that were announced.

    A batch's draws depend on the seed, the epoch and its rows alone, so workers and resuming change nothing.
    """

    def __init__(self, reader: Reader, seed: int, device: torch.device, n_workers: int, prefetch_factor: int) -> None:
        self._reader, self._seed, self._device = reader, seed, device
        self._epoch = 0
        self._requests: list[Request] = []
        self._pending: deque[Request] = deque()
        self._ahead: Iterator[Any] = iter(())
        self._workers = None
        if n_workers and not multiprocessing.current_process().daemon:  # such a process may have no children
            self._workers = torch.utils.data.DataLoader(
                reader,
                batch_size=None,
                sampler=self._requests,
                num_workers=n_workers,
                prefetch_factor=prefetch_factor,
                persistent_workers=True,
                pin_memory=device.type == "cuda",
                multiprocessing_context=_start_method(),
                generator=torch.Generator(),  # or it would draw from the global one
            )

    def announce(self, batches: Iterable[Tensor], epoch: int = 0) -> None:
        """Say which batches come next."""
        self._epoch = epoch
        if self._workers is not None:
            self._requests[:] = map(self._request, batches)
            self._pending, self._ahead = deque(self._requests), iter(self._workers)

    def read(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The inputs for some rows, on the device."""
        seed, positions = self._request(rows)
        if self._pending and np.array_equal(self._pending[0][1], positions):
            self._pending.popleft()
            if isinstance(inputs := next(self._ahead), Error):
                raise inputs
        else:
            inputs = self._reader.read(seed, positions)
        return tuple(tensor.to(self._device, non_blocking=True) for tensor in inputs)

    def close(self) -> None:
        """End the workers, which a DataLoader does once nothing refers to it."""
        self._workers, self._ahead, self._pending = None, iter(()), deque()

    def _request(self, rows: Tensor) -> Request:
        positions = rows.cpu().numpy()
        return seed_for("augmentation", self._seed, self._epoch, zlib.crc32(positions.tobytes())), positions
