"""Which places outside a file may be read while it loads."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torchpipes.errors import LoadError

_trusted: ContextVar[Collection[str] | None] = ContextVar("trusted", default=None)


@contextmanager
def trusting_only(sources: Collection[str]) -> Iterator[None]:
    """A block in which parameter values come from a file, and not from the user."""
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
