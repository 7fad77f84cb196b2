"""The text of a Python module while it is written: its imports, its global names, and values as expressions."""

import __future__

import builtins
import copy
import inspect
import math
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any, TypeGuard, cast

import numpy as np
import torch

from torchpipes.export.source.recording import Unwritable, record_function
from torchpipes.graph.ids import Numbering
from torchpipes.graph.recipe import output_of
from torchpipes.runtime.bytecode import closure_of, names_in
from torchpipes.shapes import Dim

_PARTS_OF_TORCH = (torch, torch.nn, torch.nn.functional, torch.special, torch.linalg, torch.fft)
_SELF_DESCRIBING = (type(None), type(...), bool, int, float, complex, str, bytes, slice, range, torch.dtype)
_OUTPUT_OF = """def output_of(result, position, channel):
    return result[channel if isinstance(result, dict) else position]"""


class Script:
    """Each method that returns some text also defines all that the text refers to, or raises `Unwritable`."""

    def __init__(self, construction: Callable[[torch.nn.Module], str]) -> None:
        self._construction = construction
        self._imports = {"import torch"}
        self._definitions: dict[str, str] = {}
        self._values: dict[str, Any] = {"torch": torch}
        self._classes: dict[tuple[str, str], str] = {}

    def __str__(self) -> str:
        header = "\n".join(["from __future__ import annotations", "", *sorted(self._imports)])
        return "\n\n\n".join([header, *self._definitions.values()]) + "\n"

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back what was defined, if something turns out to be unwritable."""
        before = {key: copy.copy(value) for key, value in vars(self).items()}
        try:
            yield
        except Unwritable:
            vars(self).update(before)
            raise

    def add_class(self, name: str, rest: str) -> str:
        """Define a class once, from the text that follows its name. Returns the name, numbered if it is taken."""
        if (name, rest) not in self._classes:
            self._classes[name, rest] = free = self._free_name(name)
            self._definitions[free] = f"class {free}{rest}"
        return self._classes[name, rest]

    def literal(self, value: Any) -> str:
        """An expression for a value."""
        match value:
            case np.generic():
                return self.literal(value.item())
            case Dim():
                return repr(value.written)
            case float() if not math.isfinite(value):
                return f"float('{value}')"
            case _ if type(value) in _SELF_DESCRIBING:
                return repr(value)
            case torch.Tensor():
                return f"torch.tensor({self.literal(value.tolist())}, dtype={value.dtype})"
            case torch.nn.Module():
                return self._construction(value)
            case list():
                return f"[{', '.join(map(self.literal, value))}]"
            case tuple() if not hasattr(value, "_fields"):
                return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
            case dict():
                return f"{{{', '.join(f'{self.literal(key)}: {self.literal(item)}' for key, item in value.items())}}}"
            case _ if callable(value) and hasattr(value, "__name__"):
                return self._reference(value)
        raise Unwritable(f"it holds a {type(value).__name__}")

    def source_of(self, function: FunctionType) -> str:
        """The text of a function or method."""
        function = inspect.unwrap(function)
        if not function.__name__.isidentifier():
            raise Unwritable("a lambda has no source of its own")
        try:
            text = textwrap.dedent(inspect.getsource(function)).rstrip()
        except OSError as error:
            raise Unwritable(f"the source of {function.__name__} is not available") from error
        return self.resolved(text, function.__globals__ | closure_of(function))

    def resolved(self, text: str, scope: Mapping[str, Any]) -> str:
        """Some code, with its global names standing for what they do in `scope`."""
        try:
            code = compile(text, "<source>", "exec", flags=__future__.annotations.compiler_flag)
        except SyntaxError as error:
            raise Unwritable(f"its source cannot stand alone ({error.msg})") from error
        for name in sorted(names_in(code).globals):
            if name in scope and name != "__class__":
                self._bind(name, scope[name])
            elif name not in (*vars(builtins), "__class__"):  # such as a default that was a local variable
                raise Unwritable(f"it uses {name!r}, whose value is not available")
        return text

    def _reference(self, value: Callable[..., Any]) -> str:
        """The name of a function or class: a library's own, or that of a copy."""
        name, home = value.__name__, sys.modules.get(getattr(value, "__module__", None) or "")
        for library in (*_PARTS_OF_TORCH, home):
            if library is not None and _is_standard(library.__name__) and getattr(library, name, None) is value:
                self._imports.add("import torch" if library in _PARTS_OF_TORCH else f"import {library.__name__}")
                return f"{library.__name__}.{name}"
        if _is_autograd_function(owner := getattr(value, "__self__", None)):
            return f"{self._reference(owner)}.{name}"
        if _is_autograd_function(value):
            if self._claim(name, value):
                self._definitions[name] = self._autograd_function(value)
            return name
        if not isinstance(value, FunctionType):
            raise Unwritable(f"it uses {value!r}")
        name = name if name.isidentifier() else self._free_name("function")
        if self._claim(name, value):
            self._definitions[name] = _OUTPUT_OF if value is output_of else self._function(value, name)
        return name

    def _autograd_function(self, kind: type) -> str:
        members = [
            self.source_of(cast(FunctionType, member.__func__))
            if isinstance(member, staticmethod | classmethod)
            else f"{name} = {self.literal(member)}"
            for name, member in vars(kind).items()
            if not name.startswith("__") and name != "_backward_cls"
        ]
        body = textwrap.indent("\n\n".join(members) or "pass", "    ")
        return f"class {kind.__name__}({', '.join(map(self._base_name, kind.__bases__))}):\n{body}"

    def _base_name(self, base: type) -> str:
        return "torch.autograd.Function" if base is torch.autograd.Function else self._reference(base)

    def _function(self, function: FunctionType, name: str) -> str:
        try:
            with self.attempt():
                return self.source_of(function)
        except Unwritable as error:
            try:
                return self.resolved(*record_function(function, name))
            except Unwritable as second:
                raise Unwritable(f"{error}, and {second}") from second

    def _bind(self, name: str, value: Any) -> None:
        """Make a global name stand for a value."""
        is_copied = isinstance(value, FunctionType) or _is_autograd_function(value)
        if is_copied and name == value.__name__ and not _is_standard(value.__module__):
            self._reference(value)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] == "torchpipes":
                raise Unwritable("it uses torchpipes itself")
            if self._claim(name, value):
                self._imports.add(f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else ""))
        elif self._claim(name, value):
            self._definitions[name] = f"{name} = {self.literal(value)}"

    def _claim(self, name: str, value: Any) -> bool:
        """Whether a global name is new. Raises if it stands for something else."""
        if name not in self._values and name not in self._definitions:
            self._values[name] = value
            return True
        if self._values.get(name) is not value:
            raise Unwritable(f"two things are called {name!r}")
        return False

    def _free_name(self, name: str) -> str:
        return Numbering().free_name(name, {*self._definitions, *self._values})


def _is_autograd_function(value: Any) -> TypeGuard[type]:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in {"torch", *sys.stdlib_module_names}
