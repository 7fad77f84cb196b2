"""Running pieces of work here, or on joblib's workers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import joblib
import torch

from torchpipes.errors import ParamError
from torchpipes.runtime.hardware import using_threads

_ONE_AT_A_TIME = threading.Lock()  # a fit has a worker's cores to itself, also if the worker has several threads
_this_thread = threading.local()


def worker_count(n_jobs: int) -> int:
    """How many workers `n_jobs` stands for. A worker starts no workers of its own."""
    if not isinstance(n_jobs, int) or not n_jobs:
        raise ParamError(f"n_jobs must be a number of processes, or -1 for one a core, got {n_jobs!r}.")
    return 1 if n_jobs == 1 or getattr(_this_thread, "is_worker", False) else int(joblib.effective_n_jobs(n_jobs))


def on_workers[T, R](work: Callable[[T], R], pieces: Sequence[T], n_jobs: int) -> Iterator[tuple[int, R | Exception]]:
    """Each piece's position and result, as they finish. A piece that kills its worker gets an exception."""
    n_workers = max(min(worker_count(n_jobs), len(pieces)), 1)
    n_threads = max(torch.get_num_threads() // n_workers, 1)

    def results(positions: Sequence[int]) -> Iterator[tuple[int, R]]:
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
        yield from parallel(joblib.delayed(_in_worker)(work, pieces[at], at, n_threads) for at in positions)

    def alone(position: int) -> R | Exception:
        # Not in the generator: `Fit.failed` clears the frames of an error's traceback, which would close it.
        try:
            [(_, result)] = results([position])
        except Exception as error:
            return error
        return result

    pending = dict.fromkeys(range(len(pieces)))
    while pending:
        with suppress(Exception):  # it comes again below
            for position, result in results(list(pending)):
                del pending[position]
                yield position, result
        # One dead process takes the whole pool down. Alone, each piece that was running shows if it was the cause.
        for position in list(pending)[:n_workers]:
            del pending[position]
            yield position, alone(position)


def _in_worker[T, R](work: Callable[[T], R], piece: T, position: int, n_threads: int) -> tuple[int, R]:
    with _ONE_AT_A_TIME, using_threads(min(n_threads, torch.get_num_threads())):
        _this_thread.is_worker = True
        try:
            return position, work(piece)
        finally:
            _this_thread.is_worker = False
