"""Choices that follow from the processor and the sizes. They never rest on a timing, so every run makes the same."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchpipes.runtime.borrowing import is_only_thread

_WORK_PER_THREAD = 1_500_000  # multiplications in a batch's forward pass; with fewer, a thread only waits
_CACHED_VALUES, _MAX_PREDICT_ROWS = 2**19, 8192
_SETTING_THREADS = threading.Lock()


def threads_for(work: int) -> int:
    """How many of torch's threads are worth their cost for this many multiplications a pass."""
    return min(max(work // _WORK_PER_THREAD, 1), torch.get_num_threads())


def predict_batch_size(values_per_row: int, at_least: int) -> int:
    """As many rows as keep a layer's output in the cache, and no fewer than training takes."""
    return max(min(_CACHED_VALUES // max(values_per_row, 1), _MAX_PREDICT_ROWS), at_least)


class WorkMeter:
    """Estimates the multiplications of the forward passes inside a `with` block, and finds their largest output."""

    def __init__(self, network: torch.nn.Module) -> None:
        self.work = self.largest = 0
        self._network = network

    def __enter__(self) -> "WorkMeter":
        layers = (module for module in self._network.modules() if not isinstance(module, torch.jit.ScriptModule))
        self._handles = [layer.register_forward_hook(self._count) for layer in layers]
        return self

    def __exit__(self, *error: object) -> None:
        for handle in self._handles:
            handle.remove()

    def _count(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        while isinstance(output, tuple) and output:  # a packed sequence is a tuple too
            output = output[0]
        if isinstance(output, torch.Tensor):
            # Each value of the output takes one row of each weight matrix or kernel, unless the layer knows better.
            rows = [weight.shape[1:].numel() for weight in module.parameters(recurse=False) if weight.ndim > 1]
            self.largest = max(self.largest, output.numel())
            self.work += output.numel() * getattr(module, "work_per_value", max(sum(rows), 1))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Run a block on `count` threads."""
    before = own_threads()
    if count == before:  # setting it also stops the BLAS from choosing fewer for small work
        yield
        return
    _set_own_threads(count)
    try:
        yield
    finally:
        _set_own_threads(before)


def own_threads() -> int:
    """This thread's count. A thread takes it over on first use, which must not be while another sets its own."""
    with _SETTING_THREADS:
        return torch.get_num_threads()


def _set_own_threads(count: int) -> None:
    """torch sets the count of the calling thread, and that of all new ones. A helper thread puts the latter back."""
    if is_only_thread():
        torch.set_num_threads(count)
        return
    with _SETTING_THREADS:
        of_new_threads: list[int] = []
        _in_new_thread(lambda: of_new_threads.append(torch.get_num_threads()))
        torch.set_num_threads(count)
        _in_new_thread(lambda: torch.set_num_threads(*of_new_threads))


def _in_new_thread(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Treat numbers below 1e-38 as 0. Moments of dead units decay to those, which are slow to compute with."""
    was_flushing = not (torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10).item()
    # Threads that start now would inherit the mode and keep it, so they are started before.
    torch.ones(torch.get_num_threads() * 2**16, dtype=torch.uint8, device="cpu")
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
