"""Functions and classes, by key: the user's from `mlr_functions`, and a fixed choice of the libraries' own."""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from torchpipes.errors import LoadError, RegistryError, SaveError
from torchpipes.learners.presets import featureless
from torchpipes.params.schema import short_repr
from torchpipes.registry.dictionary import Registry
from torchpipes.registry.lookups import mlr_functions
from torchpipes.saving.forms import Fields, Form

mlr_functions.builtin(featureless.constant_layer, "featureless")
mlr_functions.builtin(featureless.task_output_shape, "task_output_shape")


def _public(prefix: str, module: Any, test: Any) -> dict[str, Any]:
    return {f"{prefix}.{name}": one for name, one in vars(module).items() if name[0] != "_" and test(name, one)}


def _subclasses(prefix: str, module: Any, base: type) -> dict[str, Any]:
    return _public(prefix, module, lambda _, one: isinstance(one, type) and issubclass(one, base))


@cache
def library(name: str) -> dict[str, Any]:
    """What only computes: nothing here opens a file, runs text as code, or changes a setting."""
    if name == "numpy":
        return _public("numpy", np, lambda _, one: isinstance(one, np.ufunc))
    if name == "sklearn":
        import sklearn.metrics

        ends = ("_score", "_error", "_loss", "_corrcoef", "_deviance")
        return _public("sklearn.metrics", sklearn.metrics, lambda name, _: name.endswith(ends))
    if name != "torch":
        return {}
    functional, schedulers = torch.nn.functional, torch.optim.lr_scheduler
    homes = ("torch", functional.gelu.__module__, "torch.nn.functional")
    return {
        **_public("torch", torch, lambda name, one: inspect.isbuiltin(one) and hasattr(torch.Tensor, name)),
        **_public("torch.special", torch.special, lambda _, one: inspect.isbuiltin(one)),
        **_public("torch.nn.functional", functional, lambda _, one: inspect.isroutine(one) and one.__module__ in homes),
        **_subclasses("torch.nn", torch.nn, torch.nn.Module),
        **_subclasses("torch.optim", torch.optim, torch.optim.Optimizer),
        **_subclasses("torch.optim.lr_scheduler", schedulers, schedulers.LRScheduler),
    }


def entries(registry: Registry[Any], first: object = None) -> Iterator[tuple[str, Any]]:
    """A registry's keys and factories, from the likeliest key on, less the plug-ins that fail to load."""
    for key in chain([first] if isinstance(first, str) and first in registry else [], registry):
        try:
            yield key, registry[key]
        except RegistryError:
            continue


def key_of(function: Any) -> str | None:
    """The key under which a file names a function or a class, if it has one."""
    home = "numpy" if isinstance(function, np.ufunc) else str(getattr(function, "__module__", "")).partition(".")[0]
    for table in (library(home).items(), entries(mlr_functions)):
        for key, known in table:
            if known is function or (inspect.ismethod(known) and known == function):
                return key
    return None


def is_registered(value: Any) -> bool:
    """Whether a value is a function or a class that has a key."""
    return callable(value) and key_of(value) is not None


def describe_function(function: Any) -> Fields:
    """The key, or a refusal that says how to get one."""
    if (key := key_of(function)) is None:
        name = short_repr(function)
        fix = f'"{name}", {name}' if name.isidentifier() else '"a_key", function'
        raise SaveError(
            f"A file holds no code, so {name} needs a key. Call tp.mlr_functions.add({fix}) before saving, "
            "and again before loading. This error's `culprit` is the very object, also if it was defined anew since."
        )
    return {"key": key}


def _restore_function(key: str) -> Any:
    public = library(key.partition(".")[0])
    if key not in public and key not in mlr_functions:
        raise LoadError(
            f"it needs the function or class {key!r}. Register it first: tp.mlr_functions.add({key!r}, ...)"
        )
    return public[key] if key in public else mlr_functions[key]


FUNCTION = Form("function", (), describe_function, _restore_function)
PARTIAL = Form(
    "partial",
    partial,
    lambda bound: {"function": bound.func, "args": bound.args, "keywords": bound.keywords},
    lambda function, args, keywords: partial(function, *args, **keywords),
)
