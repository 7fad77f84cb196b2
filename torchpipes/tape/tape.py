"""A forward and a backward pass as two lists of kernel calls on buffers that are allocated once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchpipes.runtime.hardware import prefers_onednn
from torchpipes.runtime.internals import onednn_linear
from torchpipes.tape.masks import Masks

# Given the output's gradient and which inputs need theirs, records the calls that compute them.
Backward = Callable[[torch.Tensor, Sequence[bool]], Sequence[torch.Tensor | None]]
Rule = Callable[..., tuple[torch.Tensor, Backward]]

_RULES: dict[type, tuple[Rule, Callable[[Any], bool]]] = {}
MEMBER_RULES: dict[type, Rule] = {}


def rule[R: Rule](*kinds: type, applies: Callable[[Any], bool] = lambda layer: True) -> Callable[[R], R]:
    """Declare how to record layers of exactly these classes.

    A rule takes the tape, the layer and its inputs' buffers. It records the forward calls, and returns
    the output's buffer and a `Backward`. No call may write to a buffer that it was given.
    """

    def declare(function: R) -> R:
        _RULES.update(dict.fromkeys(kinds, (function, applies)))
        return function

    return declare


def member_rule[R: Rule](*kinds: type, applies: Callable[[Any], bool] = lambda layer: True) -> Callable[[R], R]:
    """Declare a rule that takes `Members` in the place of the layer, and so serves single fits and stacks alike."""

    def declare(function: R) -> R:
        MEMBER_RULES.update(dict.fromkeys(kinds, function))
        rule(*kinds, applies=applies)(lambda tape, layer, *xs: function(tape, Members([layer]), *xs))
        return function

    return declare


def rule_for(layer: torch.nn.Module) -> Rule | None:
    """The rule that records this layer, if there is one."""
    function, applies = _RULES.get(type(layer), (None, lambda layer: False))
    return function if applies(layer) else None


class Members:
    """The layers at one place of a stack's networks, or a single fit's layer. Their tensors get a member axis."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.first, self._layers = layers[0], layers

    def __len__(self) -> int:
        return len(self._layers)

    def split(self, x: torch.Tensor) -> torch.Tensor:
        """A buffer as `(members, batch, ...)`."""
        return x.view(len(self), len(x) // len(self), *x.shape[1:])

    def rows(self, x: torch.Tensor) -> torch.Tensor:
        """A buffer as `(members, all axes between, last axis)`."""
        return x.view(len(self), x.shape[:-1].numel() // len(self), x.shape[-1])

    def value(self, name: str) -> torch.Tensor:
        """The memory of a weight."""
        return _as_one([getattr(layer, name) for layer in self._layers])

    def grad(self, name: str) -> torch.Tensor | None:
        """Where a weight's gradient goes, or None if it is absent or frozen."""
        grads = [grad_of(getattr(layer, name)) for layer in self._layers]
        return None if grads[0] is None else _as_one(grads)

    def constant(self, name: str) -> torch.Tensor:
        """A buffer that training does not change."""
        tensors = [getattr(layer, name) for layer in self._layers]
        return torch.stack(tensors) if len(tensors) > 1 else _as_one(tensors)


def _as_one(tensors: Sequence[Any]) -> torch.Tensor:
    """A view with a member axis of tensors that lie at equal distances in one memory."""
    first: torch.Tensor = tensors[0].detach()
    if len(tensors) == 1 or not first.numel():
        return first.expand(len(tensors), *first.shape)
    distance = tensors[1].storage_offset() - tensors[0].storage_offset()
    if any(one.data_ptr() != first.data_ptr() + n * distance * first.itemsize for n, one in enumerate(tensors)):
        raise ValueError("the members' weights are laid out differently")
    return first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))


class Tape:
    """Calls to replay. Python then costs one call a kernel, and autograd nothing."""

    def __init__(self, masks: Masks) -> None:
        self.masks = masks
        self.centred: set[torch.Tensor] = set()  # gradients whose rows sum to zero
        self.calls: list[Callable[[], Any]] = []

    def record(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Add a call."""
        self.calls.append(partial(kernel, *args, **kwargs))

    def result(self, shape: Sequence[int], kernel: Callable[..., Any], *args: Any, to: str = "out") -> torch.Tensor:
        """Add a call that writes to a new buffer, which it takes under the keyword `to`."""
        buffer = new_buffer(shape)
        self.record(kernel, *args, **{to: buffer})
        return buffer

    def copies(self, targets: Sequence[torch.Tensor | None], kernel: Callable[..., Any], *args: Any) -> None:
        """Add a call of a kernel that returns new tensors, and copy those that have a target."""
        wanted = [(position, target) for position, target in enumerate(targets) if target is not None]

        def call() -> None:
            results = kernel(*args)
            for position, target in wanted:
                target.copy_(results[position])

        self.record(call)

    def product(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        """Add the matrix product `out = a @ b + bias`."""
        if prefers_onednn(*a.shape, b.shape[1]):
            self.copies([out], lambda *operands: [onednn_linear(*operands)], a, b.t(), bias)
        elif bias is None:
            self.record(torch.mm, a, b, out=out)
        else:
            self.record(torch.addmm, bias, a, b, out=out)

    def elementwise(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Add a call whose result has the shape to which its arguments broadcast."""
        shape = torch.broadcast_tensors(*(one for one in args if isinstance(one, torch.Tensor)))[0].shape
        return self.result(shape, partial(kernel, **kwargs), *args)

    def products(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Add the matrix products over the last two axes. `a` and `b` agree in the others."""
        return self.result((*a.shape[:-1], b.shape[-1]), torch.matmul, a, b)

    def copy_of(self, x: torch.Tensor) -> torch.Tensor:
        """Add a copy to a new, contiguous buffer."""
        buffer = new_buffer(x.shape)
        self.record(buffer.copy_, x)
        return buffer

    def total(self, terms: Sequence[torch.Tensor]) -> torch.Tensor:
        """Add the sum of several buffers."""
        total = terms[0]
        for term in terms[1:]:
            total = self.elementwise(torch.add, total, term)
        return total

    def cut(self) -> list[Callable[[], Any]]:
        """The calls since the last cut."""
        calls, self.calls = self.calls, []
        return calls


def new_buffer(shape: Sequence[int]) -> torch.Tensor:
    """Room for a value or a gradient."""
    return torch.empty(tuple(shape), dtype=torch.float32, device="cpu")


def value_of(weight: torch.Tensor | None) -> torch.Tensor | None:
    """A weight's memory, unknown to autograd."""
    return None if weight is None else weight.detach()


def grad_of(weight: torch.Tensor | None) -> torch.Tensor | None:
    """Where a weight's gradient goes, or None if it is absent or frozen."""
    return weight.grad if weight is not None and weight.requires_grad else None
