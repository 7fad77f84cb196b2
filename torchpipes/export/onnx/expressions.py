"""What numpy code does to each value, found by running it on a stand-in.

Preprocessing steps and target transformations are written once, in numpy. This is how they get into an ONNX graph.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from torchpipes.data.arrays import Array

_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "minimum": "Min",
    "maximum": "Max",
    "negative": "Neg",
    "absolute": "Abs",
    "rint": "Round",
    **{name: name.title() for name in ("ceil", "exp", "floor", "log", "sign", "sin", "sqrt", "tanh")},
}
_TESTS = {
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "isnan": "IsNaN",
    "isinf": "IsInf",
}
_LOGIC = {
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "invert": "Not",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}
_COMPOSED: dict[str, Callable[..., Any]] = {
    "isfinite": lambda x: abs(x) < np.inf,
    "not_equal": lambda x, y: ~(x == y),
    "floor_divide": lambda x, y: np.floor(x / y),
    "remainder": lambda x, y: x - y * (x // y),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "log1p": lambda x: np.log(1 + x),
    "expm1": lambda x: np.exp(x) - 1,
    "log2": lambda x: np.log(x) / np.log(2),
    "log10": lambda x: np.log(x) / np.log(10),
    "exp2": lambda x: 2**x,
    "cos": lambda x: 1 - 2 * np.square(np.sin(x / 2)),  # older onnxruntimes have no Cos for doubles
    "sinh": lambda x: (np.exp(x) - np.exp(-x)) / 2,
    "arcsinh": lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)),
}


class Expression:
    """An operation on numbers in double precision. `op` is an ONNX operator, or in lower case one of `Writer`'s."""

    def __init__(self, op: str, *operands: Expression, data: Any = None, source: str = "") -> None:
        self.op, self.operands, self.data, self.source = op, operands, data, source
        self.is_test = op in _TESTS.values() or op in _LOGIC.values()
        # Expressions of one form differ only in their data, so one ONNX node computes them all.
        parts = (op, source, *(operand.form for operand in operands))
        self.form: bytes = hashlib.sha256(repr(parts).encode()).digest()

    @cached_property
    def as_number(self) -> Expression:
        return Expression("Where", self, _expression(1), _expression(0)) if self.is_test else self


def follow(steps: Iterable[Callable[[Any], Any]], start: Expression) -> Expression:
    """The expression for `steps`, each of which treats every value alone. Raises if one cannot be followed."""
    remaining = iter(steps)
    for step in remaining:
        result = step(_StandIn(start))
        start = _expression(result)
        if start.is_test:  # only two values are left, so the other steps, such as table look-ups, can simply run
            no, yes = run(remaining, np.array([0, 1], result.dtype))
            return Expression("Where", start, _expression(yes), _expression(no))
    return start


def run(steps: Iterable[Callable[[Array], Array]], values: Array) -> Array:
    """The real result of `steps`."""
    with np.errstate(all="ignore"):
        for step in steps:
            values = step(values)
    return values


def _expression(value: Any) -> Expression:
    return value.expression if isinstance(value, _StandIn) else Expression("constant", data=np.asarray(value, float))


def _number(value: Any) -> Expression:
    return _expression(value).as_number


def _unsupported(what: str) -> NoReturn:
    raise TypeError(f"{what} has no counterpart in ONNX")


class _StandIn(NDArrayOperatorsMixin):
    """Behaves as an array of doubles or booleans, and notes what is done to it."""

    def __init__(self, expression: Expression, dtype: Any = None) -> None:
        self.expression = expression
        self.dtype = np.dtype(dtype or (bool if expression.is_test else np.float64))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options not in ({}, {"dtype": np.float64}):
            _unsupported(f"this use of numpy.{name}")
        are_tests = all(_expression(one).is_test for one in inputs)
        if name in _COMPOSED:
            result = _COMPOSED[name](*inputs)
        elif name in _LOGIC and are_tests:
            result = _StandIn(Expression(_LOGIC[name], *map(_expression, inputs)))
        elif name in _TESTS or (name in _ARITHMETIC and not are_tests):
            result = _StandIn(Expression((_TESTS | _ARITHMETIC)[name], *map(_number, inputs)))
        else:
            _unsupported(f"numpy.{name} of {'booleans' if are_tests else 'numbers'}")
        for target in out:
            target.expression = result.expression
        return out[0] if out else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in ("clip", "round", "all", "any", "copy") and args[0] is self:
            return getattr(self, name)(*args[1:], **{key.removeprefix("a_"): value for key, value in kwargs.items()})
        if name == "where" and len(args) == 3 and _expression(args[0]).is_test:
            return _StandIn(Expression("Where", _expression(args[0]), *map(_number, args[1:])))
        if name == "interp" and len(args) == 3 and not kwargs:
            return _StandIn(Expression("interpolate", _number(args[0]), data=np.array(args[1:], float)))
        _unsupported(f"this use of numpy.{name}")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("code that needs a real array")

    def __bool__(self) -> NoReturn:
        _unsupported("an `if` on the values")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"an array's {name} has no counterpart in ONNX")

    # As a step treats each value alone, these two can only choose a shortcut. We answer for the general case.
    def all(self) -> bool:
        return False

    def any(self) -> bool:
        return True

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def round(self, decimals: int = 0) -> Any:
        return np.rint(self * 10.0**decimals) / 10.0**decimals

    def copy(self) -> _StandIn:
        return _StandIn(self.expression, self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> _StandIn:
        if np.dtype(dtype) == np.float64 or (self.expression.is_test and np.dtype(dtype).kind in "if"):
            return _StandIn(self.expression.as_number)
        _unsupported(f"a cast to {np.dtype(dtype)}")

    def view(self, dtype: Any) -> _StandIn:
        if not (self.expression.is_test and np.dtype(dtype) == np.int8):
            _unsupported(f"a view as {np.dtype(dtype)}")
        return _StandIn(self.expression, dtype)
