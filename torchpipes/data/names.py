"""Column names: converting the user's to strings, and finding unused ones for new columns."""

from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from torchpipes.data.labels import canonical

_MAX_PADDING = 4


def as_name(name: Hashable, available: Container[str] = ()) -> str:
    """A name as text. Like pandas, it finds `("y", "")` among the `available` ones for `"y"`."""
    if isinstance(name, tuple):  # a MultiIndex gives numpy's scalars or Python's, depending on how it is asked
        name = tuple(part.item() if isinstance(part, np.generic) else part for part in name)
    if not available or str(name) in available:
        return str(name)
    parts = name if isinstance(name, tuple) else (name,)
    padded = (str(parts + ("",) * count) for count in range(1, _MAX_PADDING + 1))
    return next((text for text in padded if text in available), str(name))


def is_one_name(names: object, available: Container[str]) -> bool:
    """A tuple is one name if a column has it, and otherwise several."""
    if isinstance(names, tuple):
        return as_name(names, available) in available
    return isinstance(names, str) or not isinstance(names, Iterable)


def as_names(names: Iterable[Hashable], available: Container[str] = ()) -> list[str]:
    """One or several column names as a list of texts."""
    several: Iterable[Any] = [names] if is_one_name(names, available) else names
    return [as_name(name, available) for name in several]


def as_trained(names: list[str], trained: Collection[str]) -> list[str]:
    """The names, each in the Unicode form that it had in training."""
    present = set(names)
    absent = {canonical(name): name for name in trained if name not in present}
    return [name if name in trained else absent.get(canonical(name), name) for name in names] if absent else names


def free_name(name: str, taken: Container[Hashable]) -> str:
    """The name, with `_` before it until it is unused. A suffix would hide the `_sin` or `_cos` from selectors."""
    while name in taken:
        name = f"_{name}"
    return name


def free_names(names: Sequence[str], taken: Collection[Hashable] = ()) -> list[str]:
    """Names that differ from each other and from those `taken`. Only one that clashes changes."""
    used, reserved, result = set(taken), {*taken, *names}, []
    for name in names:
        result.append(free := free_name(name, reserved) if name in used else name)
        used.add(free)
        reserved.add(free)
    return result
