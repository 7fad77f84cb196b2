"""Which global generators a piece of code has to borrow, if a seed is to cover its draws.

Python and numpy cannot tell one thread's draws from another's, so the code is read before it runs.
"""

import gc
import random
import sys
import threading
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, get_args

import numpy as np
import torch

from torchpipes.origins import is_generated, package_of
from torchpipes.runtime.bytecode import closure_of, names_in

Library = Literal["torch", "numpy", "python"]
LIBRARIES: frozenset[Library] = frozenset(get_args(Library))

# These packages draw only in the ways that `_needs` knows. All other code is read.
_DRAW_FROM_NUMPY = {"sklearn", "scipy", "pandas"}
_HOLD_OTHER_CODE = {"builtins", "collections", "functools", "types", "torch", "torchpipes", "sklearn"}
_KNOWN = {*sys.stdlib_module_names, *_HOLD_OTHER_CODE, *_DRAW_FROM_NUMPY}
_KNOWN |= {"numpy", "pydantic", "pydantic_core", "networkx", "sympy", "PIL", "pyarrow", "polars", "tqdm", "matplotlib"}

_NUMPY_METHODS = {"rvs", "sample"}
_NUMPY_ARGUMENTS = {"random_state", "rng", "seed"}
# torch's draws can go to another generator, unless code handles the global state or runs where no mode sees it.
_TORCH_NAMES = {
    *("manual_seed", "initial_seed", "get_rng_state", "set_rng_state", "fork_rng", "default_generator"),
    *("checkpoint", "checkpoint_sequential", "compile", "inference_mode"),
    *("register_hook", "register_full_backward_hook", "register_post_accumulate_grad_hook"),
}
_TORCH_TYPES = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
_MODULES: dict[Library, Any] = {"python": random, "numpy": np.random}
_GLOBALS = {id(one): library for library, module in _MODULES.items() for one in (module, module.shuffle.__self__)}
_MAX_FUNCTIONS = 2000  # with more, all generators are borrowed
_MAX_ITEMS = 1000  # of a list; a longer one holds data


def is_only_thread() -> bool:
    """Whether no other thread could notice a change of process-wide state."""
    return threading.active_count() == 1


def needed_by(*code: object) -> frozenset[Library]:
    """The global generators to borrow for all that these objects hold. Without other threads, that harms nobody."""
    if is_only_thread():
        return LIBRARIES
    found: set[Library] = set()
    seen: dict[int, object] = {}
    pending, n_functions = list(code), 0
    while pending:
        if id(one := pending.pop()) not in seen:
            seen[id(one)] = one
            n_functions += type(one) is FunctionType and package_of(one) not in _KNOWN
            if n_functions > _MAX_FUNCTIONS:
                return LIBRARIES
            found.update(_needs(one))
            pending += _reached_from(one)
    return frozenset(found)


def _needs(one: Any) -> Iterator[Library]:
    if id(one) in _GLOBALS:
        yield _GLOBALS[id(one)]
    elif package_of(one) == "networkx" and callable(one) and not isinstance(one, type):
        yield from ("python", "numpy")
    elif type(one) is FunctionType:
        is_known = package_of(one) in _KNOWN
        names = {one.__name__} if is_known else names_in(one.__code__).all
        if names & _NUMPY_METHODS or (package_of(one) in _DRAW_FROM_NUMPY and _NUMPY_ARGUMENTS & _arguments(one)):
            yield "numpy"
        if names & (_TORCH_NAMES - {"manual_seed"} if "Generator" in names else _TORCH_NAMES):
            yield "torch"
        # A module that is imported only when the function runs cannot be read yet.
        if not is_known and not names_in(one.__code__).imports <= {*sys.modules, *_KNOWN}:
            yield from LIBRARIES
    elif isinstance(one, type):
        if issubclass(one, torch.autograd.Function):
            yield "torch"
    elif isinstance(one, _TORCH_TYPES) or (isinstance(one, torch.nn.Module) and "_orig_mod" in one._modules):
        yield "torch"
    elif package_of(one) == "sklearn" and getattr(one, "random_state", 0) is None:
        yield "numpy"


def _arguments(function: FunctionType) -> set[str]:
    code = function.__code__
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _reached_from(one: Any) -> list[Any]:
    if type(one) is FunctionType:
        return list(_used_in(one))
    if type(one) is BuiltinMethodType:
        return [one.__self__]
    if type(one) in (list, tuple):
        return list(one[:_MAX_ITEMS])
    if isinstance(one, ModuleType | torch.Tensor) or not gc.is_tracked(one):
        return []
    is_known = package_of(one) in _KNOWN
    if isinstance(one, type):
        if is_known and not is_generated(one):
            return [vars(one).get("__init__")]
        return [*vars(one).values(), *(base for base in one.__bases__ if package_of(base) not in _DRAW_FROM_NUMPY)]
    if is_known and package_of(one) not in _HOLD_OTHER_CODE and type(one) is not MethodType:
        return []
    return [held for held in gc.get_referents(one) if held is not type(one) or package_of(one) != "sklearn"]


def _used_in(function: FunctionType) -> Iterator[Any]:
    """What a function refers to. Of a module, that is only what the function names."""
    values = list(closure_of(function).values())
    if package_of(function) in _KNOWN:
        yield from (value for value in values if not isinstance(value, type))
        return
    names, variables, imports = names_in(function.__code__)
    yield from (function.__defaults__, function.__kwdefaults__)
    values += [*map(function.__globals__.get, variables), *map(sys.modules.get, imports)]
    modules = set()
    while values:
        if not isinstance(value := values.pop(), ModuleType):
            yield value
        elif value not in modules:
            modules.add(value)
            values += map(vars(value).get, names)
