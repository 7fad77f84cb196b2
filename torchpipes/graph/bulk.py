"""Pausing the garbage collector while a large graph is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Disable the garbage collector. Rescanning the new objects takes a third of the time to build 10,000 ops."""
    if was_enabled := gc.isenabled():  # if it is off, another thread may be about to enable it; do not undo that
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
