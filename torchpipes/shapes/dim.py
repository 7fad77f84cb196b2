"""An unknown size, with arithmetic."""

from __future__ import annotations

import ast
import operator
import uuid
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NoReturn, TypeGuard

import sympy
from sympy.printing.str import StrPrinter

from torchpipes.errors import ShapeError

type Size = int | Dim

_ANONYMOUS = "?"  # starts the name of a symbol that the user did not name
_MAX_TEXT = 200


class BatchSymbol(sympy.Symbol):  # type: ignore[misc]
    """The batch size: unlike other unknowns, a network must work for every value of it."""


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Callable[[Dim, Size], Size], ...]:
    """The method for an operator, and its reflected form."""

    def apply(left: Size, right: Size) -> Size:
        if not (isinstance(left, Dim | Integral) and isinstance(right, Dim | Integral)):
            raise ShapeError(f"An unknown size computes with whole numbers only, got {left!r} and {right!r}.")
        return from_expression(operation(expression(left), expression(right)))

    return apply, lambda right, left: apply(left, right)


def _ordering(operation: Callable[[Any, Any], Any], sign: str) -> Callable[[Dim, Size], bool]:
    def decide(left: Dim, right: Size) -> bool:
        answer = operation(left.expr - expression(right), 0)
        if answer not in (sympy.true, sympy.false):
            raise ShapeError(f"Whether {left} {sign} {right} depends on an unknown size. Test is_known(size) first.")
        return bool(answer)

    return decide


def _floor_divide(numerator: Any, denominator: Any) -> Any:
    """`numerator // denominator`, in a form that makes equal sizes look equal."""
    if denominator == 0:
        raise ShapeError("A size cannot be divided by zero.")
    if not denominator.is_Integer:
        return sympy.floor(sympy.cancel(numerator / denominator))
    inner = [term for term in sympy.Add.make_args(numerator) if isinstance(term, sympy.floor)]
    if len(inner) == 1 and denominator > 1:  # (n // 2) // 2 is n // 4
        numerator += inner[0].args[0] - inner[0]
    constant, rest = sympy.expand(numerator / denominator).as_coeff_Add()
    return sympy.floor(rest + constant % 1) + sympy.floor(constant)


class Dim:
    """A size that is unknown until data flows, such as the length of a sequence.

    It supports `+ - * // % **`; a result that no longer depends on an unknown is an `int`.
    `==` is structural, and also holds against the way that the size is written in a shape:
    `Dim("seq") - 2 == "seq - 2"` and `Dim() == None`. An ordering that cannot be decided raises.

    Args:
        name: An identifier. Sizes with one name are equal, and each one without a name is a new unknown.

    Example:
        >>> seq = tp.Dim("seq")
        >>> (seq + 1) // 2, seq + 3 - seq
        ((seq + 1) // 2, 3)
    """

    __slots__ = ("_written", "expr")
    __array_ufunc__ = None  # numpy integers defer to our operators

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise ShapeError(f"The name of a size must be an identifier, got {name!r}.")
        self.expr: Any = sympy.Symbol(name or _ANONYMOUS + uuid.uuid4().hex, integer=True, positive=True)
        self._written = name

    @property
    def written(self) -> str | None:
        """The size as a shape shows it: a formula, or None if it depends on an unnamed size."""
        return self._written

    @property
    def symbols(self) -> list[Any]:
        """The unknowns that the size depends on."""
        return sorted(self.expr.free_symbols, key=str)

    def as_batch(self) -> Dim:
        """The batch size, under this size's name."""
        dim = from_expression(BatchSymbol(self._written or _ANONYMOUS, integer=True, positive=True))
        assert isinstance(dim, Dim)
        return dim

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda a, b: sympy.expand(a * b))
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide)
    __mod__, __rmod__ = _arithmetic(lambda a, b: sympy.expand(a - b * _floor_divide(a, b)))
    __lt__ = _ordering(operator.lt, "<")
    __le__ = _ordering(operator.le, "<=")
    __gt__ = _ordering(operator.gt, ">")
    __ge__ = _ordering(operator.ge, ">=")

    def __neg__(self) -> Size:
        return from_expression(-self.expr)

    def __pow__(self, exponent: int) -> Size:
        if not isinstance(exponent, Integral) or exponent < 0:
            raise ShapeError(f"An unknown size can only be raised to a whole power, got {exponent!r}.")
        return from_expression(sympy.expand(self.expr**exponent))

    def __truediv__(self, other: object) -> NoReturn:
        raise ShapeError("Sizes are whole numbers: use //, and -(-a // b) to round up.")

    __rtruediv__ = __truediv__

    def __index__(self) -> NoReturn:
        raise ShapeError(f"A known size is needed here, but this one is unknown ({self._written!r}).")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self._written == other._written and (self._written is not None or self.expr == other.expr)
        return isinstance(other, str | None) and self._written == other

    def __hash__(self) -> int:
        return hash(self._written)

    def __repr__(self) -> str:
        return str(self._written)


def is_known(size: object) -> TypeGuard[int]:
    """Tell whether a size is a number.

    Args:
        size: One entry of a shape.

    Returns:
        True for an integer. False for None, a name or a `Dim`.

    Example:
        >>> [tp.is_known(size) for size in tp.Shape((None, "seq", 8))]
        [False, False, True]
    """
    return isinstance(size, Integral)


def expression(size: Size) -> Any:
    """A size as a sympy expression."""
    return size.expr if isinstance(size, Dim) else sympy.sympify(size, strict=True)


def from_expression(expr: Any) -> Size:
    """The size for a sympy expression."""
    if expr.is_Integer:
        return int(expr)
    dim = object.__new__(Dim)
    dim.expr = expr
    anonymous = any(symbol.name.startswith(_ANONYMOUS) for symbol in expr.free_symbols)
    dim._written = None if anonymous else _Printer().doprint(expr)
    return dim


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """A size with some of its symbols replaced."""
    if not isinstance(size, Dim):
        return size
    return from_expression(size.expr.xreplace({key: expression(value) for key, value in values.items()}))


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def parse_size(text: str) -> Size:
    """Read a name, or a formula as a shape prints it, such as `(seq + 1) // 2`."""

    def read(node: ast.AST) -> Any:
        match node:
            case ast.Name(name):
                return Dim(name)
            case ast.Constant(int(value)):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if isinstance(left, ast.Name) and power <= 64:
                return read(left) ** power
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](read(left), read(right))
        raise SyntaxError

    if text.isidentifier():
        return Dim(text)
    try:
        if len(text) > _MAX_TEXT:
            raise SyntaxError
        size: Size = read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        raise ShapeError(
            f"A size in quotes must be a name, or a formula such as 'seq - 2' of at most {_MAX_TEXT} "
            f"characters, got {text[:_MAX_TEXT]!r}."
        ) from None
    return size


class _Printer(StrPrinter):  # type: ignore[misc]
    """Prints `floor(n/2 + 1/2)` as `(n + 1) // 2`."""

    def _print_floor(self, expr: Any) -> str:
        parts = sympy.fraction(sympy.together(expr.args[0]))
        return " // ".join(self._print(part) if part.is_Atom else f"({self._print(part)})" for part in parts)

    def parenthesize(self, item: Any, level: int, strict: bool = False) -> str:
        if isinstance(item, sympy.floor):
            return f"({self._print(item)})"
        return str(super().parenthesize(item, level, strict))
