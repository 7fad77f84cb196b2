"""Deciding whether two sizes can be equal."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import sympy

from torchpipes.errors import ShapeError
from torchpipes.shapes.dim import BatchSymbol, Dim, Size, expression, substitute
from torchpipes.shapes.shape import Shape

_LARGE = math.factorial(16)  # a multiple of every usual stride
_MAX_PERIOD = 1024


def sizes_conflict(first: Size, second: Size) -> bool:
    """Whether two sizes that have to be equal cannot be.

    Sizes that depend on the batch size alone must agree for every value of it. Other unknown
    sizes conflict when they differ for all large values, and may equal a known size.
    """
    if first == second:
        return False
    if not isinstance(first, Dim) and not isinstance(second, Dim):
        return True
    return _conflict(expression(first), expression(second))


def common_size(sizes: Iterable[int | str | Dim | None], what: str = "The sizes") -> Size:
    """Check that several sizes can be equal, and raise `ShapeError` if they cannot.

    Args:
        sizes: Numbers, names, None or `Dim`s.
        what: The subject of the error message.

    Returns:
        The most specific of them: a known size, or else a named one, or else an unnamed one.

    Example:
        >>> tp.common_size([None, "seq", 8]), tp.common_size([None, "seq"])
        (8, seq)
    """
    distinct = list(dict.fromkeys(Shape(sizes)))
    for position, first in enumerate(distinct):
        for second in distinct[position + 1 :]:
            if sizes_conflict(first, second):
                raise ShapeError(f"{what} must be equal, got {explain(first, second)}.")
    return min(distinct, key=lambda size: (isinstance(size, Dim), size == None))  # noqa: E711


def explain(*sizes: Size) -> str:
    """Sizes for a message, with names made up for the unnamed so that their relation shows."""
    symbols = dict.fromkeys(symbol for size in sizes if isinstance(size, Dim) for symbol in size.symbols)
    names = {
        symbol: Dim("batch" if isinstance(symbol, BatchSymbol) else f"n{number or ''}")
        for number, symbol in enumerate(symbols)
        if not symbol.name.isidentifier()
    }
    return " and ".join(str(substitute(size, names)) for size in sizes)


def divides(divisor: Size, size: Size) -> bool:
    """Whether `size` can be a multiple of `divisor`."""
    return not sizes_conflict(size // divisor * divisor, size)


@lru_cache(maxsize=4096)
def _conflict(first: Any, second: Any) -> bool:
    difference = sympy.expand(first - second)
    symbols = difference.free_symbols
    on_batch = [isinstance(symbol, BatchSymbol) for symbol in symbols]
    if all(on_batch):
        return any(_samples(difference))
    if (first.is_Integer or second.is_Integer) and not any(on_batch):
        return difference.is_zero is False
    signs = set()
    for value in _samples(difference):
        signs.add(value > 0)
        if value == 0 or len(signs) > 1:
            return False
    return True


def _samples(expr: Any) -> Iterator[int]:
    """The expression at large values of its unknowns: with each dominating in turn, and over a period of the floors."""
    period = 1
    for floor in expr.atoms(sympy.floor):
        period *= math.lcm(*(number.q for number in floor.atoms(sympy.Rational)))
    symbols = expr.free_symbols
    points = [{other: _LARGE**3 if other == symbol else _LARGE for other in symbols} for symbol in symbols]
    points += [dict.fromkeys(symbols, _LARGE + offset) for offset in range(min(period, _MAX_PERIOD))]
    for point in points:
        result = expr.xreplace({symbol: sympy.Integer(value) for symbol, value in point.items()})
        yield int(result) if result.is_Integer else 0  # a division by zero is no evidence of a conflict


def exceeds(first: Size, second: Size) -> bool:
    """Whether `first` is certainly larger than `second`."""
    return bool((expression(first) - expression(second)).is_positive)
