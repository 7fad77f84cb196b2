"""A forward and a backward pass as two lists of kernel calls on buffers that are allocated once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from torchpipes.training.hardware import prefers_onednn
from torchpipes.training.internals import onednn_linear
from torchpipes.training.steps.masks import Masks

# Given the output's gradient and which inputs need theirs, records the calls that compute them.
Backward = Callable[[torch.Tensor, Sequence[bool]], Sequence[torch.Tensor | None]]
Rule = Callable[..., tuple[torch.Tensor, Backward]]
R = TypeVar("R", bound=Rule)

_RULES: dict[type, tuple[Rule, Callable[[Any], bool]]] = {}


def rule(*kinds: type, applies: Callable[[Any], bool] = lambda layer: True) -> Callable[[R], R]:
    """Declare how to record layers of exactly these classes.

    A rule takes the tape, the layer and its inputs' buffers. It records the forward calls, and returns
    the output's buffer and a `Backward`. No call may write to a buffer that it was given.
    """

    def declare(function: R) -> R:
        _RULES.update(dict.fromkeys(kinds, (function, applies)))
        return function

    return declare


def rule_for(layer: torch.nn.Module) -> Rule | None:
    """The rule that records this layer, if there is one."""
    function, applies = _RULES.get(type(layer), (None, lambda layer: False))
    return function if applies(layer) else None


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

    def total(self, terms: Sequence[torch.Tensor]) -> torch.Tensor:
        """Add the sum of several buffers."""
        total = terms[0]
        for term in terms[1:]:
            total = self.result(torch.broadcast_tensors(total, term)[0].shape, torch.add, total, term)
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
