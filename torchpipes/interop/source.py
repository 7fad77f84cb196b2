"""A network as the text of a Python module that needs only torch."""

import __future__

import copy
import dis
import inspect
import keyword
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from torchpipes.errors import GraphError
from torchpipes.graph.ids import Numbering
from torchpipes.graph.recipe import output_of
from torchpipes.interop.constructors import constructor_arguments, is_torch_class
from torchpipes.shapes import Dim

_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_OUTPUT_OF = """def output_of(result, position, channel):
    return result[channel if isinstance(result, dict) else position]"""


class _Unwritable(Exception):
    """Something has no form as source text."""


def to_source(network: torch.nn.Module) -> str:
    """The text of a module that defines `class Network`, which loads this network's `state_dict`.

    Your own layers appear with their source, or, where that cannot stand alone, with the operations
    that they perform. Weights are left uninitialised in those.
    """
    if not isinstance(network, torch.nn.Module):
        raise GraphError(f"Expected a network, such as graph.to_module(...) or learner.network, got {network!r}.")
    writer = _Writer()
    try:
        writer.define(network, "Network")
    except _Unwritable as error:
        raise GraphError(f"The network cannot be written as source: {error}") from error
    header = "\n".join(["from __future__ import annotations", "", *sorted(writer.imports)])
    return "\n\n\n".join([header, *writer.definitions.values()]) + "\n"


class _Tracer(torch.fx.Tracer):
    """Records one module's own forward pass. Children stay calls, but for our weightless helpers."""

    proxy_buffer_attributes = True

    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return not _is_inlined(module)


def _is_inlined(module: torch.nn.Module) -> bool:
    if not type(module).__module__.startswith("torchpipes.") or module.state_dict() or any(module.children()):
        return False
    try:  # a user's function inside may branch on its input
        return not hasattr(module, "function") or not any(
            node.op == "get_attr" for node in torch.fx.Tracer().trace(copy.copy(module)).nodes
        )
    except Exception:
        return False


class _Writer:
    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.definitions: dict[str, str] = {}
        self._globals: dict[str, Any] = {"torch": torch}
        self._classes: dict[tuple[str, str], str] = {}

    def define(self, module: torch.nn.Module, name: str) -> str:
        """Write a class that takes no arguments and makes a module like this. Returns its name."""
        problems = []
        for write in (self._traced,) if isinstance(module, torch.fx.GraphModule) else (self._copied, self._traced):
            before = {key: copy.copy(value) for key, value in vars(self).items()}
            try:
                body = write(module)
                break
            except _Unwritable as error:
                problems.append(str(error))
                vars(self).update(before)
        else:
            raise _Unwritable(f"{name}: {'; '.join(problems)}")
        if (name, body) not in self._classes:
            self._classes[name, body] = free = Numbering().free_name(name, {*self.definitions, *self._globals})
            self.definitions[free] = f"class {free}{body}"
        return self._classes[name, body]

    def _copied(self, module: torch.nn.Module) -> str:
        """A class body with the module's own methods."""
        own = [kind for kind in type(module).__mro__ if not is_torch_class(kind) and kind is not object]
        base = next(kind for kind in type(module).__mro__ if is_torch_class(kind))
        members = {name: member for kind in reversed(own) for name, member in vars(kind).items()}
        methods, constants = [], {}
        for name, member in members.items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if name.startswith("__") or name in ("extra_repr", "reset_parameters"):
                continue
            if isinstance(function, FunctionType):
                methods.append(self._function(function))
            else:
                constants[name] = member
        text = "\n\n".join(methods)
        if re.search(r"\bsuper\([^)]", text) or ("super()" in text and len(own) > 1):
            raise _Unwritable("it calls a method of another class of yours")
        return self._body(module, base, text, constants, list(module.named_children()))

    def _traced(self, module: torch.nn.Module) -> str:
        """A class body with the operations that the module performs, in train and in eval mode."""
        twin, passes = copy.copy(module), []
        for training in (True,) if isinstance(module, torch.fx.GraphModule) else (True, False):
            twin.training = training
            try:
                graph = _Tracer().trace(twin)
            except Exception as error:
                raise _Unwritable(f"it cannot be traced ({error})") from error
            passes.append(self._forward(graph))
        text = passes[0]
        if passes[-1] != text:
            signature, in_training = text.split("\n", 1)
            text = f"{signature}\n    if self.training:\n{textwrap.indent(in_training, '    ')}\n"
            text += passes[-1].split("\n", 1)[1]
        children = [(name, child) for name, child in module.named_children() if not _is_inlined(child)]
        return self._body(twin, torch.nn.Module, text, {}, children)

    def _forward(self, graph: torch.fx.Graph) -> str:
        for node in graph.nodes:
            node.type = None
        code = graph.python_code("self")
        text = code.src[code.src.index("def forward") :]
        text = re.sub(r";  (\w+ = )+None$", "", text, flags=re.MULTILINE)
        text = re.sub(r"getattr\((self[\w.]*), \"(\d+)\"\)", r'\1.get_submodule("\2")', text).rstrip()
        for name, value in code.globals.items():
            if value is output_of:
                text, self.definitions["output_of"] = text.replace(f"{name}(", "output_of("), _OUTPUT_OF
            elif name in _names_used(compile(text, "<forward>", "exec")):
                self._bind(name, value)
        return text

    def _body(
        self, module: torch.nn.Module, base: type, methods: str, constants: dict[str, Any], children: list[Any]
    ) -> str:
        is_plain = base is torch.nn.Module
        lines = ["super().__init__()" if is_plain else "torch.nn.Module.__init__(self)"]
        attributes = {} if isinstance(module, torch.fx.GraphModule) else {**constants, **vars(module)}
        for name, value in attributes.items():
            if name not in _MODULE_ATTRIBUTES and (not is_plain or re.search(rf"\b{re.escape(name)}\b", methods)):
                lines.append(_assignment(name, self._literal(value)))
        for name, weight in module._parameters.items():
            lines.append(_assignment(name, self._weight(weight)))
        saved = module.state_dict(keep_vars=True)
        for name, buffer in module._buffers.items():
            arguments = self._empty(buffer) if name in saved else f"{self._literal(buffer)}, persistent=False"
            lines.append(f"self.register_buffer({name!r}, {arguments})")
        lines += [_assignment(name, self._construction(child)) for name, child in children]
        initializer = "def __init__(self):\n" + textwrap.indent("\n".join(lines), "    ")
        base_name = "torch.nn.Module" if is_plain else self._literal(base)
        return f"({base_name}):\n" + textwrap.indent("\n\n".join(filter(None, [initializer, methods])), "    ")

    def _construction(self, module: torch.nn.Module) -> str:
        """An expression that makes a module like this."""
        kind = type(module)
        children = {name: child for name, child in module._modules.items() if child is not None}
        is_numbered = list(children) == [str(number) for number in range(len(children))]
        if kind in (torch.nn.ModuleList, torch.nn.Sequential) and is_numbered:
            items = _lines(self._construction(child) for child in children.values())
            return f"torch.nn.ModuleList([{items}])" if kind is torch.nn.ModuleList else f"torch.nn.Sequential({items})"
        if kind is torch.nn.ModuleDict or (kind is torch.nn.Module and not module._parameters and not module._buffers):
            kept = {
                name: child for name, child in children.items() if kind is not torch.nn.Module or not _is_inlined(child)
            }
            if not any(hasattr(torch.nn.ModuleDict, name) for name in kept):
                return f"torch.nn.ModuleDict({{{_lines(f'{n!r}: {self._construction(c)}' for n, c in kept.items())}}})"
        if (arguments := constructor_arguments(module)) is not None:
            written = [f"{name}={self._literal(value)}" for name, value in arguments.items()]
            return f"torch.nn.{kind.__name__}({', '.join(written)})"
        return f"{self.define(module, 'Layer' if kind.__name__ == 'Network' else kind.__name__)}()"

    def _weight(self, weight: torch.nn.Parameter | None) -> str:
        if weight is None:
            return "None"
        return f"torch.nn.Parameter({self._empty(weight)}{'' if weight.requires_grad else ', requires_grad=False'})"

    def _empty(self, tensor: torch.Tensor | None) -> str:
        assert tensor is not None
        return f"torch.empty({tuple(tensor.shape)}{'' if tensor.dtype == torch.float32 else f', dtype={tensor.dtype}'})"

    def _literal(self, value: Any) -> str:
        """An expression for a value."""
        value = value.item() if isinstance(value, np.generic) else value.written if isinstance(value, Dim) else value
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if type(value) in (type(None), bool, int, float, str, slice, range, torch.dtype):
            return repr(value)
        if isinstance(value, torch.Tensor):
            return f"torch.tensor({self._literal(value.tolist())}, dtype={value.dtype})"
        if isinstance(value, torch.nn.Module):
            return self._construction(value)
        if isinstance(value, list | tuple):
            items = ", ".join(map(self._literal, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._literal(key)}: {self._literal(item)}' for key, item in value.items())}}}"
        if callable(value) and hasattr(value, "__name__"):
            return self._reference(value)
        raise _Unwritable(f"it holds a {type(value).__name__}")

    def _reference(self, value: Callable[..., Any]) -> str:
        """The name of a function or class: a library's own, or that of a copy."""
        name, home = value.__name__, getattr(value, "__module__", None) or ""
        for library in (torch, torch.nn, torch.nn.functional, torch.special, torch.linalg, sys.modules.get(home)):
            if library is not None and _is_standard(library.__name__) and getattr(library, name, None) is value:
                self.imports.add(f"import {library.__name__}" if library not in _PARTS_OF_TORCH else "import torch")
                return f"{library.__name__}.{name}"
        if not isinstance(value, FunctionType) or not name.isidentifier():
            raise _Unwritable(f"it uses {value!r}")
        if self._claim(name, value):
            self.definitions[name] = self._function(value)
        return name

    def _function(self, function: FunctionType) -> str:
        """A function's source, with all that it refers to defined."""
        function = inspect.unwrap(function)
        try:
            text = textwrap.dedent(inspect.getsource(function)).rstrip()
            code = compile(text, "<source>", "exec", flags=__future__.annotations.compiler_flag)
        except (OSError, SyntaxError) as error:
            raise _Unwritable(f"the source of {function.__name__} is not available") from error
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        scope = {**function.__globals__, **dict(zip(function.__code__.co_freevars, cells, strict=True))}
        for name in _names_used(code):
            if name in scope and name != "__class__":
                self._bind(name, scope[name])
        return text

    def _bind(self, name: str, value: Any) -> None:
        """Make a global name of the text stand for a value."""
        if isinstance(value, FunctionType) and name == value.__name__ and not _is_standard(value.__module__):
            self._reference(value)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] == "torchpipes":
                raise _Unwritable("it uses torchpipes itself")
            if self._claim(name, value):
                self.imports.add(f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else ""))
        elif self._claim(name, value):
            self.definitions[name] = f"{name} = {self._literal(value)}"

    def _claim(self, name: str, value: Any) -> bool:
        """Whether a global name is new. Raises if it stands for something else."""
        if name not in self._globals and name not in self.definitions:
            self._globals[name] = value
            return True
        if self._globals.get(name) is not value:
            raise _Unwritable(f"two things are called {name!r}")
        return False


_PARTS_OF_TORCH = (torch.nn, torch.nn.functional, torch.special, torch.linalg)


def _is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in {"torch", *sys.stdlib_module_names}


def _names_used(code: CodeType) -> Iterator[str]:
    """The global names that some code reads."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _assignment(name: str, expression: str) -> str:
    is_plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"self.{name} = {expression}" if is_plain else f"setattr(self, {name!r}, {expression})"


def _lines(items: Iterator[str]) -> str:
    return "".join(f"\n{textwrap.indent(item, '    ')}," for item in items) + "\n"
