"""A network as the text of a Python module that needs only torch.

torch's own layers are written as calls of their constructors. Any other module becomes a class
without arguments, whose methods are copied from the source, or else recorded by tracing.
"""

import keyword
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch

from torchpipes.errors import GraphError
from torchpipes.export.source.recording import Unwritable, is_inlined, is_numbered, record_method, shallow_copy
from torchpipes.export.source.script import Script
from torchpipes.origins import is_from_torch
from torchpipes.runtime.constructors import constructor_arguments
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.internals import MODULE_ATTRIBUTES, children_of, n_forward_hooks

_NEEDLESS_METHODS = ("__init__", "__annotate_func__", "extra_repr", "reset_parameters")


@torch_defaults()
def to_source(network: torch.nn.Module) -> str:
    """The text of a module that defines `class Network`, which loads this network's `state_dict`.

    Your own layers appear with their source, or, where that cannot stand alone, with the operations
    that they perform. Their weights are zeros until the `state_dict` is loaded.

    Args:
        network: A module from `graph.to_module` or `learner.network`.

    Returns:
        Python source that imports torch, and not torchpipes.

    Example:
        >>> source = tp.to_source(tp.nn("linear", out_features=2).to_module([(None, 4)]))
        >>> "self.linear = torch.nn.Linear(in_features=4, out_features=2)" in source
        True
    """
    if not isinstance(network, torch.nn.Module):
        raise GraphError(f"Expected a network, such as graph.to_module(...) or learner.network, got {network!r}.")
    writer = _Writer()
    try:
        if any(map(torch.nn.parameter.is_lazy, (*network.parameters(), *network.buffers()))):
            raise Unwritable("it has lazy weights, so run the network once first")
        for path, module in network.named_modules():
            if n_forward_hooks(module):
                raise Unwritable(f"{path or 'it'} has a forward hook, which would be lost")
            if module._backward_hooks or module._backward_pre_hooks:
                raise Unwritable(f"{path or 'it'} has a backward hook, which would be lost")
        writer.define(network, "Network")
    except Unwritable as error:
        raise GraphError(f"The network cannot be written as source: {error}.") from error
    return str(writer.script)


class _Class(NamedTuple):
    """What a class needs besides the module's weights and buffers."""

    base: type
    methods: str
    attributes: Mapping[str, Any]
    children: Mapping[str, torch.nn.Module | None]


class _Writer:
    def __init__(self) -> None:
        self.script = Script(self._construction)

    def define(self, module: torch.nn.Module, name: str) -> str:
        """Write a class that takes no arguments and makes a module like this. Returns its name."""
        problems = []
        for describe in (
            (self._recorded,) if isinstance(module, torch.fx.GraphModule) else (self._copied, self._recorded)
        ):
            try:
                with self.script.attempt():
                    return self.script.add_class(name, self._class_text(module, describe(module)))
            except Unwritable as error:
                problems.append(str(error))
        raise Unwritable(f"{name}: {'; '.join(dict.fromkeys(problems))}")

    def _copied(self, module: torch.nn.Module) -> _Class:
        """The class with its own methods."""
        own = [kind for kind in type(module).__mro__ if not is_from_torch(kind) and kind is not object]
        base = next(kind for kind in type(module).__mro__ if is_from_torch(kind))
        members = {name: member for kind in reversed(own) for name, member in vars(kind).items()}
        methods, constants = [], {}
        for name, member in members.items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if not isinstance(function, FunctionType):
                constants[name] = member
            elif name not in _NEEDLESS_METHODS:
                if name != function.__name__:
                    raise Unwritable(f"its method {name} has another name in the source")
                methods.append(self.script.source_of(function))
        text = "\n\n".join(methods)
        if re.search(r"\bsuper\([^)]", text) or ("super()" in text and len(own) > 1):
            raise Unwritable("it calls a method of another class of yours")
        attributes = {name: value for name, value in constants.items() if not name.startswith("__")} | vars(module)
        return _Class(base, text, attributes, children_of(module))

    def _recorded(self, module: torch.nn.Module) -> _Class:
        """The class with the operations that the module performs, in train and in eval mode."""
        children = _without_inlined(module)
        if isinstance(module, torch.fx.GraphModule):  # a straight line, which is the same in both modes
            return _Class(torch.nn.Module, self.script.resolved(*record_method(module)), {}, children)
        twin, texts = shallow_copy(module), []
        for training in (True, False):
            twin.training = training
            texts.append(self.script.resolved(*record_method(twin)))
        return _Class(torch.nn.Module, _by_mode(*texts), vars(twin), children)

    def _class_text(self, module: torch.nn.Module, kind: _Class) -> str:
        """All that follows the class's name."""
        is_plain = kind.base is torch.nn.Module
        setup = list(self._setup(module, kind))
        parts = [kind.methods] if kind.methods else []
        if setup or not is_plain or not parts:
            start = "super().__init__()" if is_plain else "torch.nn.Module.__init__(self)"
            parts.insert(0, "def __init__(self):\n" + _indented("\n".join([start, *setup])))
        return f"({self.script.literal(kind.base)}):\n" + _indented("\n\n".join(parts))

    def _setup(self, module: torch.nn.Module, kind: _Class) -> Iterator[str]:
        """The statements of `__init__`."""
        for name, value in kind.attributes.items():
            may_be_read = kind.base is not torch.nn.Module or re.search(rf"\b{re.escape(name)}\b|getattr", kind.methods)
            if may_be_read and name not in MODULE_ATTRIBUTES:
                yield _assignment(name, self.script.literal(value))
        saved = module.state_dict(keep_vars=True)
        if any(name in saved for name in (*module._parameters, *module._buffers)):
            yield "# These zeros are placeholders: call load_state_dict before use."
        for name, weight in module._parameters.items():
            yield _assignment(name, _parameter(weight))
        for name, buffer in module._buffers.items():
            arguments = _zeros(saved[name]) if name in saved else f"{self.script.literal(buffer)}, persistent=False"
            yield f"self.register_buffer({name!r}, {arguments})"
        for name, child in kind.children.items():
            yield _assignment(name, self.script.literal(child))

    def _construction(self, module: torch.nn.Module) -> str:
        """An expression that makes a module like this."""
        kind = type(module)
        if is_numbered(module):
            items = _listed(map(self.script.literal, children_of(module).values()))
            return f"torch.nn.ModuleList([{items}])" if kind is torch.nn.ModuleList else f"torch.nn.Sequential({items})"
        if kind is torch.nn.ModuleDict or (kind is torch.nn.Module and not module._parameters and not module._buffers):
            children = children_of(module) if kind is torch.nn.ModuleDict else _without_inlined(module)
            if not any(hasattr(torch.nn.ModuleDict, name) for name in children):
                items = _listed(f"{name!r}: {self.script.literal(child)}" for name, child in children.items())
                return f"torch.nn.ModuleDict({{{items}}})"
            return f"{self.script.add_class('Layers', self._class_text(module, _Class(kind, '', {}, children)))}()"
        if (arguments := constructor_arguments(module)) is not None:
            written = (f"{name}={self.script.literal(value)}" for name, value in arguments.items())
            return f"torch.nn.{kind.__name__}({', '.join(written)})"
        return f"{self.define(module, 'Layer' if kind.__name__ == 'Network' else kind.__name__)}()"


def _without_inlined(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    return {name: child for name, child in children_of(module).items() if child is None or not is_inlined(child)}


def _by_mode(in_training: str, in_eval: str) -> str:
    """One `forward` from those of the two modes."""
    if in_training == in_eval:
        return in_eval
    signature, body = in_training.split("\n", 1)
    return "\n".join([signature, "    if self.training:", _indented(body), in_eval.split("\n", 1)[1]])


def _parameter(weight: torch.nn.Parameter | None) -> str:
    if weight is None:
        return "None"
    return f"torch.nn.Parameter({_zeros(weight)}{'' if weight.requires_grad else ', requires_grad=False'})"


def _zeros(tensor: torch.Tensor) -> str:
    return f"torch.zeros({tuple(tensor.shape)}{'' if tensor.dtype == torch.float32 else f', dtype={tensor.dtype}'})"


def _assignment(name: str, expression: str) -> str:
    is_plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"self.{name} = {expression}" if is_plain else f"setattr(self, {name!r}, {expression})"


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


def _listed(items: Iterable[str]) -> str:
    lines = "".join(f"\n{_indented(item)}," for item in items)
    return lines and f"{lines}\n"
