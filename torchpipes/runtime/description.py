"""Values and users' code as named facts that are the same in every process. Checkpoints and storages keep them."""

import hashlib
import inspect
import json
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pydantic
import torch

from torchpipes.origins import is_installed, package_of
from torchpipes.params import Configurable, ParamVals
from torchpipes.runtime.bytecode import closure_of, instructions_of, values_read_by
from torchpipes.runtime.internals import MODULE_ATTRIBUTES

Description = dict[str, str]  # by path, such as "loss.quantile"


class Node(NamedTuple):
    """The fact about one value, and the values inside it by what they add to its path."""

    fact: str
    parts: Mapping[str, Any] = {}


_DIGEST = "#"  # starts a fact that says nothing to a reader
_CODE = f" (code for {sys.implementation.cache_tag})"  # another Python compiles the same source differently
_MAX_ENTRIES = 100  # of a dict of plain data that has a fact for each
_DATA = (dict, list, tuple, set, frozenset, torch.Tensor, np.ndarray)
_RECORDS = (Namespace, SimpleNamespace, pydantic.BaseModel, torch.distributions.Distribution)
_CONFIGURABLE_INTERNALS = frozenset([*vars(Configurable()), "state"])


def describe(values: Mapping[str, Any], special: Callable[[Any], Node | None] = lambda value: None) -> Description:
    """A fact for each value and all that it holds or reads. `special` may give the node for any of them."""
    facts: Description = {}
    visited: dict[int, tuple[str, Any]] = {}  # with the value, so that its id is not used again
    pending = deque(values.items())
    while pending:
        path, value = pending.popleft()
        if id(value) in visited:
            facts[path] = f"the same as {visited[id(value)][0]}"
            continue
        facts[path], parts = special(value) or _node(value)
        pending.extend((path + step, part) for step, part in parts.items())
        if parts:
            visited[id(value)] = path, value
    return facts


def contradiction(stored: Description, present: Description) -> str | None:
    """The first fact that differs, if any. Where only one side has a part, the fact of its owner shows that."""
    for path in _changed(stored, present):
        was, now = stored[path], present[path]
        return f"its {path} differed" if _DIGEST in (was[0], now[0]) else f"its {path} was {was}, not {now}"
    return None


def without_state(start: Description, present: Description) -> Description:
    """The facts at the start of a run, less what the run has changed since, such as a counter or a cache."""
    changed = _changed(start, present)
    inside = tuple(path + sign for path in changed for sign in ".[ ")
    return {path: fact for path, fact in start.items() if path not in changed and not path.startswith(inside)}


def by_shape(tensor: torch.Tensor) -> Node:
    """A tensor whose numbers do not count."""
    return Node("a lazy tensor" if torch.nn.parameter.is_lazy(tensor) else f"a tensor of {tuple(tensor.shape)}")


def _changed(stored: Description, present: Description) -> list[str]:
    return [path for path, fact in stored.items() if present.get(path, fact) != fact]


def _digest(data: Any) -> Node:
    """Text is stored this way too, since a script's globals may hold a password."""
    return Node(_DIGEST + hashlib.sha256(data if isinstance(data, bytes) else repr(data).encode()).hexdigest()[:16])


def _node(value: Any) -> Node:
    match value:
        case Node():
            return value
        case Enum():
            return Node(value.name, {".value": value.value})
        case np.number() | np.bool_():
            return Node(repr(value.item()))
        case None | int() | float() | torch.dtype():
            return Node(repr(value))
        case str():
            return _digest(str(value))
        case torch.Tensor() | np.ndarray() | pd.DataFrame() | pd.Series() | pd.Index():
            return _array(value)
        case dict() | ParamVals() | list() | tuple() | deque() | set() | frozenset():
            return _container(value)
        case type():
            return _class(value)
        case FunctionType():
            return _function(value)
        case partial() | partialmethod():
            return Node("a partial", {".func": value.func, ".args": value.args, ".keywords": value.keywords})
        case MethodType():
            return Node("a method", {".function": value.__func__, ".self": value.__self__})
        case Configurable():
            values = {name: one for name, one in value.param_set.get_values().items() if not name.endswith("progress")}
            return _instance(value, {**_attributes(value, _CONFIGURABLE_INTERNALS), **value.config, **values})
        case torch.nn.Module():
            return _module(value)
        case BuiltinMethodType():
            return Node(_name(value), {".self": value.__self__} if isinstance(value.__self__, _DATA) else {})
        case property():
            return Node("a property", {".function": value.fget})
        case cached_property():
            return Node("a property", {".function": value.func})
        case staticmethod() | classmethod():
            return Node("a method", {".function": value.__func__})
        case ModuleType():
            return Node(value.__name__)
    return _object(value)


def _name(value: Any) -> str:
    """Without the module, which a package's next release may change."""
    return str(getattr(value, "__name__", type(value).__name__))


def _fields(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f".{name}": value for name, value in values.items()}


def _array(value: Any) -> Node:
    if isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return by_shape(value)
        flat = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        return _digest(f"{value.shape}{value.dtype}".encode() + flat.view(torch.uint8).numpy().tobytes())
    if isinstance(value, pd.DataFrame):
        return Node(
            "a frame", {".index": value.index, ".columns": [(name, one.to_numpy()) for name, one in value.items()]}
        )
    if isinstance(value, pd.Series):
        return Node("a series", {".index": value.index, ".values": value.to_numpy()})
    array = np.asarray(value)
    if array.dtype.hasobject:
        return _digest(_without_addresses(array.tolist()))
    return _digest(f"{array.shape}{array.dtype}".encode() + array.tobytes())


def _container(value: Any) -> Node:
    is_mapping = isinstance(value, Mapping)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=_without_addresses)
    if not is_mapping or len(value) > _MAX_ENTRIES:
        with suppress(TypeError, ValueError):  # it is not plain data
            return _digest(json.dumps(value, sort_keys=True))
    entries = value.items() if is_mapping else enumerate(value)
    parts = {f"[{_without_addresses(key)}]": part for key, part in entries}
    return Node(_digest(sorted(parts)).fact, parts)


def _class(kind: type) -> Node:
    if is_installed(package_of(kind)):  # `pipeop_torch` and its like keep the call that made a class
        return Node(
            _name(kind), _fields({key[1:]: vars(kind)[key] for key in ("_arguments", "_options") if key in vars(kind)})
        )
    members = {name: one for name, one in vars(kind).items() if not name.startswith("__") or inspect.isfunction(one)}
    return Node("a class", {**_fields(members), " (members)": sorted(members), " (bases)": kind.__bases__})


def _function(function: FunctionType) -> Node:
    if not is_installed(package_of(function)):
        defaults = {" (defaults)": function.__defaults__, " (keyword defaults)": function.__kwdefaults__}
        code = _digest(instructions_of(function.__code__))
        return Node("a function", {_CODE: code, **defaults, **_fields(values_read_by(function))})
    if wrapped := getattr(function, "__wrapped__", None):  # as under `torch.no_grad()`
        return Node(_name(function), {".wrapped": wrapped})
    return Node(_name(function), _fields(closure_of(function)))


def _module(module: torch.nn.Module) -> Node:
    """Weights that are yet to be trained count by their shape: each process draws them anew."""
    weights = {
        name: by_shape(weight) if weight.requires_grad and module.training else weight
        for name, weight in module.named_parameters(recurse=False)
    }
    layers = {name: one for name, one in module.named_modules(remove_duplicate=False) if name and "." not in name}
    contents = {**layers, **dict(module.named_buffers(recurse=False)), **weights}
    return _instance(module, {**_attributes(module, MODULE_ATTRIBUTES), **contents}, listed=contents)


def _object(value: Any) -> Node:
    has_dict = hasattr(value, "__dict__")
    if not is_installed(package_of(type(value))) or isinstance(value, _RECORDS):
        return _instance(value, attributes := _attributes(value), listed=attributes)
    if has_dict and "__wrapped__" in vars(value):  # as under `functools.cache`
        return Node(_name(value), {".wrapped": value.__wrapped__})
    if hasattr(value, "get_params"):
        return _instance(value, value.get_params(deep=False))
    if is_dataclass(value) or (callable(value) and has_dict):
        return _instance(value, _attributes(value))
    # By convention, a repr in angle brackets is that of a handle, such as an open file or a logger.
    text = _without_addresses(value)
    return Node(_name(value)) if text.startswith("<") or isinstance(value, torch.device) else _digest(text)


def _instance(value: Any, fields: Mapping[str, Any], listed: Collection[str] = ()) -> Node:
    """`listed` are the fields that another instance of the class may lack."""
    name = _name(value) if is_installed(package_of(type(value))) else type(value).__name__
    return Node(name, {**_fields(fields), " (class)": type(value), " (attributes)": list(listed)})


def _attributes(value: Any, without: Collection[str] = ()) -> dict[str, Any]:
    """All of them for the user's own class, and the public ones for a package's."""
    slots = [
        name for kind in type(value).__mro__ for name, one in vars(kind).items() if inspect.ismemberdescriptor(one)
    ]
    found = {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}
    hidden = "_" if is_installed(package_of(type(value))) else "__"
    return {name: one for name, one in found.items() if name not in without and not name.startswith(hidden)}


def _without_addresses(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))
