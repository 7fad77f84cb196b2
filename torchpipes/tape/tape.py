"""A forward and a backward pass as two lists of kernel calls on buffers that are allocated once."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchpipes.tape.masks import Masks


class Tape:
    """Calls to replay. Python then costs one call a kernel, and autograd nothing.

    It records for one fit or for a stack, whose batches lie one after another along axis 0. `masks` has one
    source of dropout masks for each fit.
    """

    def __init__(self, masks: Sequence[Masks]) -> None:
        self.masks = masks
        self.zero_sum_grads: set[Tensor] = set()  # their rows sum to zero, as after a batch norm
        self._calls: list[Callable[[], Any]] = []

    @property
    def n_fits(self) -> int:
        return len(self.masks)

    def of_fit(self, position: int) -> Tape:
        """The same tape, to record the calls of one of the stack's fits."""
        twin = copy.copy(self)
        twin.masks = [self.masks[position]]
        return twin

    def by_fit(self, x: Tensor) -> Tensor:
        """A buffer as `(fits, batch, ...)`."""
        return x.view(self.n_fits, len(x) // self.n_fits, *x.shape[1:])

    def rows(self, x: Tensor) -> Tensor:
        """A buffer as `(fits, all axes between, last axis)`."""
        return x.view(self.n_fits, x.shape[:-1].numel() // self.n_fits, x.shape[-1])

    def call(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Add a call. Nothing runs until the tape is replayed."""
        self._calls.append(partial(kernel, *args, **kwargs))

    def result(self, shape: Sequence[int], kernel: Callable[..., Any], *args: Any, to: str = "out") -> Tensor:
        """Add a call that writes to a new buffer, which it takes under the keyword `to`."""
        buffer = new_buffer(shape)
        self.call(kernel, *args, **{to: buffer})
        return buffer

    def elementwise(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        """Add a call whose result has the shape to which its arguments broadcast."""
        shape = torch.broadcast_tensors(*(one for one in args if isinstance(one, Tensor)))[0].shape
        return self.result(shape, partial(kernel, **kwargs), *args)

    def copies(self, targets: Sequence[Tensor | None], kernel: Callable[..., Any], *args: Any) -> None:
        """Add a call of a kernel that returns new tensors, and copy those that have a target."""
        wanted = [(position, target) for position, target in enumerate(targets) if target is not None]

        def run() -> None:
            results = kernel(*args)
            for position, target in wanted:
                target.copy_(results[position])

        self.call(run)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Add the matrix products over the last two axes. `a` and `b` agree in the others."""
        return self.result((*a.shape[:-1], b.shape[-1]), torch.matmul, a, b)

    def matmul_into(self, out: Tensor | None, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
        """Add `out = a @ b + bias` for tensors whose axis 0 is the fits. Nothing, if `out` is None."""
        if out is None:
            return
        if self.n_fits == 1:
            kernel: Any = torch.mm if bias is None else partial(torch.addmm, bias[0])
            self.call(kernel, a[0], b[0], out=out[0])
            return
        kernel = torch.bmm if bias is None else partial(torch.baddbmm, bias.unsqueeze(1))
        if out.is_contiguous():
            self.call(kernel, a, b, out=out)
        else:  # the batched kernel is fast only with a contiguous result
            self.call(out.copy_, self.result(out.shape, kernel, a, b))

    def sum_into(self, out: Tensor | None, axis: int, x: Tensor, times: Tensor | None = None) -> None:
        """Add `out = (x * times).sum(axis)`. Nothing, if `out` is None, as a frozen weight's gradient is."""
        if out is not None:
            self.call(torch.sum, x if times is None else self.elementwise(torch.mul, x, times), axis, out=out)

    def copy_of(self, x: Tensor) -> Tensor:
        """Add a copy to a new, contiguous buffer."""
        buffer = new_buffer(x.shape)
        self.call(buffer.copy_, x)
        return buffer

    def total(self, terms: Sequence[Tensor]) -> Tensor:
        """Add the sum of several buffers."""
        total = terms[0]
        for term in terms[1:]:
            total = self.elementwise(torch.add, total, term)
        return total

    def cut(self) -> list[Callable[[], Any]]:
        """The calls since the last cut."""
        calls = self._calls.copy()
        self._calls.clear()
        return calls


def new_buffer(shape: Sequence[int]) -> Tensor:
    """Memory for a value or a gradient."""
    return torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
