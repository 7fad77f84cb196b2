"""What one saving or loading keeps track of: the networks that it met, and how much a file may still ask for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchpipes.errors import LoadError
from torchpipes.graph.weightless import rehearsal

_FREE = {"ops": 2_000, "tensors": 4_000, "bytes": 256 * 2**20}
_FOR_EACH_TENSOR = {"ops": 8, "tensors": 100}
_COPIES = 4  # that a constructor may make of its weights

_SIZED = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_OTHER_FACTORIES = (torch.full, torch.arange, torch.linspace, torch.logspace, torch.eye, torch.randint, torch.randperm)
_DRAWS = (torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_)


@dataclass
class Session:
    """Building must take time and memory in proportion to the file, so the limits grow with the stored weights."""

    networks: list[Any] = field(default_factory=list)
    refusal: LoadError | None = None
    _left: dict[str, int] = field(default_factory=_FREE.copy)

    def earn(self, weights: Mapping[str, Any]) -> None:
        """Raise the limits by what the modules of these weights may need."""
        tensors = [one for one in weights.values() if isinstance(one, torch.Tensor)]
        for what, amount in _FOR_EACH_TENSOR.items():
            self._left[what] += amount * len(tensors)
        self._left["bytes"] += _COPIES * sum(tensor.nbytes for tensor in tensors)

    def spend(self, what: str, amount: int) -> None:
        """Raise if the file asks for more ops, tensors or bytes than its size can justify."""
        if amount > self._left[what]:
            self.refusal = LoadError(f"it asks for more {what} than its weights account for")
        if self.refusal is not None:
            raise self.refusal
        self._left[what] -= amount


current: ContextVar[Session] = ContextVar("session")


@contextmanager
def new_session() -> Iterator[Session]:
    """A block in which `current` is a fresh session."""
    token = current.set(Session())
    try:
        yield current.get()
    finally:
        current.reset(token)


@contextmanager
def building(*code: object) -> Iterator[None]:
    """A block in which modules are built for stored weights. It leaves the random state alone."""
    try:
        with rehearsal(*code), _AllocationLimit():
            yield
    finally:
        if (refusal := current.get().refusal) is not None:  # a layer may have taken it for an error of its own
            raise refusal


class _AllocationLimit(TorchFunctionMode):
    """Counts new tensors against the limits before they exist, and skips initialising weights that will be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and isinstance(kwargs.get("tensor"), torch.nn.Parameter):
            return kwargs["tensor"]
        if func in _SIZED or func in _OTHER_FACTORIES:
            current.get().spend("tensors", 1)
            if str(kwargs.get("device")) != "meta":
                current.get().spend("bytes", _bytes_for(func, args, kwargs))
        return func(*args, **kwargs)


def _bytes_for(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    sizing = {name: value for name, value in kwargs.items() if name not in ("generator", "out")}
    weightless = (torch.empty if factory in _SIZED else factory)(*args, **{**sizing, "device": "meta"})
    return int(weightless.nbytes)
