"""The table of what a file can hold. Tags and field names are the format: add to them, and never rename one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Fields = Mapping[str, Any]


class Form(NamedTuple):
    """How values of some types are stored: `describe` gives their fields, which `restore` takes by name."""

    tag: str
    types: type | tuple[type, ...]
    describe: Callable[[Any], Fields]
    restore: Callable[..., Any]


def attributes(*names: str) -> Callable[[Any], Fields]:
    """A `describe` for a value that is made of these public attributes."""
    return lambda value: {name: getattr(value, name) for name in names}
