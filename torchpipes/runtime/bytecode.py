"""What a function's compiled code tells: its instructions, and the outside values that it reads."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torchpipes.origins import is_installed

_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_FILLERS = ("EXTENDED_ARG", "NOP", "PUSH_NULL")


class Names(NamedTuple):
    """The names in some code and its inner functions."""

    all: set[str]
    globals: set[str]
    imports: set[str]


@lru_cache(maxsize=2**13)
def names_in(code: CodeType) -> Names:
    codes = list(_with_nested(code))
    steps = [step for one in codes for step in dis.get_instructions(one)]
    return Names(
        {name for one in codes for name in one.co_names},
        {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")},
        {step.argval for step in steps if step.opname == "IMPORT_NAME"},
    )


def instructions_of(code: CodeType) -> list[Any]:
    """The code as plain data, without its name, docstring and line numbers."""
    return [(one.opname, _argument(one.argval)) for one in _instructions(code)]


def values_read_by(function: FunctionType) -> dict[str, Any]:
    """The values that a function takes from its closure and its globals, less those that it rebinds or appends to.

    Of `options.rate` and `options["rate"]`, only that entry counts: another may be the number of epochs.
    """
    closure = closure_of(function)
    scopes = {"GLOBAL": function.__globals__, "NAME": function.__globals__, "DEREF": closure}
    read, written = {}, set()
    for code in _with_nested(function.__code__):
        instructions = _instructions(code)
        for position, one in enumerate(instructions):
            action, _, kind = one.opname.partition("_")
            if kind not in scopes or one.argval not in scopes[kind]:
                continue
            name, value, rest = _narrowed(one.argval, scopes[kind][one.argval], instructions[position + 1 :])
            read[name] = value
            if action == "STORE" or (isinstance(value, list) and rest[0].argval in ("append", "extend")):
                written.add(name)
    return {name: value for name, value in read.items() if name not in written}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables of the enclosing functions that this one uses."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname not in _FILLERS]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _argument(value: Any) -> Any:
    if isinstance(value, CodeType):
        return instructions_of(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _narrowed(name: str, value: Any, rest: Sequence[dis.Instruction]) -> tuple[str, Any, Sequence[dis.Instruction]]:
    """Follow the attributes and constant keys that the next instructions take from a value."""
    while len(rest) > 1:
        first, second = rest[:2]
        is_attribute = first.opname == "LOAD_ATTR"
        if isinstance(value, dict) and is_attribute and first.argval == "get" and _is_key(second, value):
            name, value, rest = f"{name}[{second.argval!r}]", value[second.argval], rest[2:]
        elif isinstance(value, dict) and _is_key(first, value) and _is_subscript(second):
            name, value, rest = f"{name}[{first.argval!r}]", value[first.argval], rest[2:]
        elif is_attribute and first.argval in _own_attributes(value):
            name, value, rest = f"{name}.{first.argval}", vars(value)[first.argval], rest[1:]
        else:
            break
    return name, value, rest


def _is_key(instruction: dis.Instruction, mapping: dict[Any, Any]) -> bool:
    return instruction.opname in _CONSTANT_LOADS and instruction.argval in mapping


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _own_attributes(value: Any) -> Any:
    """Not those of a class, whose methods read others, nor of an installed module, such as `os.environ`."""
    if isinstance(value, type) or (inspect.ismodule(value) and is_installed(value.__name__.partition(".")[0])):
        return ()
    return getattr(value, "__dict__", ())
