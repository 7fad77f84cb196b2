"""Which paths and model hubs a saved file may read from while it loads."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torchpipes.errors import LoadError

_trusted: ContextVar[Collection[str] | None] = ContextVar("trusted", default=None)


@contextmanager
def trusting_only(sources: Collection[str]) -> Iterator[None]:
    """Allow reading from these sources only, in a block whose parameter values come from a file."""
    token = _trusted.set(sources)
    try:
        yield
    finally:
        _trusted.reset(token)


def require_trusted(source: str) -> None:
    """Call this before reading from a path or a hub that a parameter names."""
    if (trusted := _trusted.get()) is not None and source not in trusted:
        raise LoadError(
            f"it would read from {source!r}, which a file may not do unasked. If you trust that source, "
            f"call tp.load(path, trusted=[{source!r}])"
        )
