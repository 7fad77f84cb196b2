"""A torch module that was given as a value, such as a loss with weights: its class, arguments and weights."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from torchpipes.errors import LoadError, SaveError
from torchpipes.graph.weightless import rehearsal
from torchpipes.origins import is_from_torch
from torchpipes.params.signature import named_arguments
from torchpipes.runtime.constructors import constructor_arguments
from torchpipes.runtime.internals import children_of, n_forward_hooks
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.session import building, current


def weights_of(module: torch.nn.Module) -> dict[str, Any]:
    """The `state_dict`, less lazy weights that have no size yet."""
    return {name: one for name, one in module.state_dict().items() if not torch.nn.parameter.is_lazy(one)}


def put_weights(module: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Give a fresh module its stored weights. A buffer takes the stored size, which may have come from the rows."""
    for name, buffer in module.named_buffers():
        stored = weights.get(name)
        if isinstance(stored, torch.Tensor) and not torch.nn.parameter.is_lazy(buffer) and stored.shape != buffer.shape:
            buffer.data = torch.empty_like(stored)
    lazy = {name: one for name, one in module.state_dict().items() if torch.nn.parameter.is_lazy(one)}
    try:
        module.load_state_dict({**lazy, **weights})
    except RuntimeError as error:
        raise LoadError(f"its weights do not fit the layers that it describes. {error}") from error


def _describe(module: torch.nn.Module) -> Fields:
    kind = type(module)
    if kind is torch.nn.Sequential:
        return {"kind": kind, "children": children_of(module)}
    arguments = constructor_arguments(module) if is_from_torch(kind) else _own_arguments(module)
    n_hooks = n_forward_hooks(module)
    if arguments is None or n_hooks > isinstance(module, LazyModuleMixin):  # a lazy module has one of its own
        raise SaveError(
            f"This {kind.__name__} is a finished module, and does not tell how to make it again. Pass its class, or "
            "a function that makes it, and register that with tp.mlr_functions.add."
        )
    return {"kind": kind, "arguments": arguments, "weights": weights_of(module)}


def _own_arguments(module: torch.nn.Module) -> dict[str, Any] | None:
    """The constructor's arguments, if the module keeps each under its name, and they make an equal one."""
    try:
        arguments = {name: getattr(module, name) for name in named_arguments(type(module))}
        with rehearsal(module):
            twin = type(module)(**arguments)
    except Exception:
        return None
    return arguments if _settings(twin) == _settings(module) else None


def _settings(module: torch.nn.Module) -> list[str]:
    """All of a module but its weights."""
    own = ({n: v for n, v in vars(part).items() if n[0] != "_" and n != "training"} for part in module.modules())
    return [repr(module), *map(repr, own)]


def _restore(kind: Any, children: Any = None, arguments: Any = None, weights: Any = None) -> torch.nn.Module:
    if not issubclass(kind, torch.nn.Module):
        raise LoadError(f"it takes {kind.__name__} for a torch module")
    if children is not None:
        return torch.nn.Sequential(OrderedDict(children))
    current.get().earn(weights)
    with building(kind, arguments):
        module: torch.nn.Module = kind(**arguments)
    put_weights(module, weights)
    return module


FORMS = [Form("module", torch.nn.Module, _describe, _restore)]
