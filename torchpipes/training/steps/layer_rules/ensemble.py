"""How to record the layers whose tensors are `(batch, k, features)`.

Those are large, so a backward pass works in the buffers that its forward pass no longer needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipes.tape.rules import Recorded
from torchpipes.tape.tape import Members, Tape, grad_of, new_buffer


def record_scale(tape: Tape, layers: Members, *xs: Tensor) -> Recorded:
    """The rule for joining the inputs, and multiplying them by `k` rows of factors."""
    parts, weight = [x.flatten(1) for x in xs], layers.value("weight").unsqueeze(1)
    joined = layers.split(tape.result((len(parts[0]), weight.shape[-1]), torch.cat, parts, 1)).unsqueeze(2)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy, terms = layers.split(dy), layers.split(new_buffer(dy.shape))
        if (grad := layers.grad("weight")) is not None:
            tape.record(torch.mul, dy, joined, out=terms)
            tape.record(torch.sum, terms, 1, out=grad)
        if not any(wanted):
            return [None] * len(xs)
        tape.record(torch.mul, dy, weight, out=terms)
        by_part = terms.flatten(0, 1).split([part.shape[1] for part in parts], -1)
        return [
            tape.result(part.shape, torch.sum, own, 1).view(x.shape) if is_wanted else None
            for x, part, own, is_wanted in zip(xs, parts, by_part, wanted, strict=True)
        ]

    return tape.elementwise(torch.mul, joined, weight).flatten(0, 1), backward


def record_shared_linear(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for `(x * input_scale) @ weight.T * output_scale + bias`."""
    given, weight = layers.split(x), layers.value("weight")
    before = None if layers.first.input_scale is None else layers.value("input_scale").unsqueeze(1)
    after, bias = layers.value("output_scale").unsqueeze(1), layers.value("bias").unsqueeze(1)
    scaled = given if before is None else tape.elementwise(torch.mul, given, before)
    mapped = new_buffer((*given.shape[:-1], weight.shape[1]))
    _product(tape, layers.rows(scaled), weight.mT, layers.rows(mapped))

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = layers.split(dy)
        if (grad := layers.grad("bias")) is not None:
            tape.record(torch.sum, dy, 1, out=grad)
        _record_factor_grad(tape, mapped, dy, layers.grad("output_scale"))
        tape.record(torch.mul, dy, after, out=mapped)
        if (grad := layers.grad("weight")) is not None:
            _product(tape, layers.rows(mapped).mT, layers.rows(scaled), grad)
        if before is None and not wanted[0]:
            return [None]
        by_scaled = new_buffer(given.shape) if before is None else scaled
        _product(tape, layers.rows(mapped), weight, layers.rows(by_scaled))
        if before is None:
            return [by_scaled.view(x.shape)]
        dx = tape.elementwise(torch.mul, by_scaled, before).view(x.shape) if wanted[0] else None
        _record_factor_grad(tape, by_scaled, given, layers.grad("input_scale"))
        return [dx]

    return tape.elementwise(torch.addcmul, bias, mapped, after).flatten(0, 1), backward


def record_own_linears(tape: Tape, layer: Any, x: Tensor) -> Recorded:
    """The rule for a linear map for each of the `k`."""
    weight, by_member = layer.weight.detach(), x.transpose(0, 1)
    mapped = tape.products(weight, by_member.mT)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        own = tape.copy_of(dy.transpose(0, 1))
        if (grad := grad_of(layer.weight)) is not None:
            tape.record(torch.bmm, own.mT, by_member, out=grad)
        if (grad := grad_of(layer.bias)) is not None:
            tape.record(torch.sum, dy, 0, out=grad)
        if not wanted[0]:
            return [None]
        dx = new_buffer(x.shape)
        tape.record(torch.bmm, own, weight, out=dx.transpose(0, 1))
        return [dx]

    return tape.elementwise(torch.add, mapped.permute(2, 0, 1), layer.bias.detach()), backward


def _record_factor_grad(tape: Tape, spare: Tensor, other: Tensor, grad: Tensor | None) -> None:
    """The sum over the batch of `spare * other`, which overwrites `spare`."""
    if grad is not None:
        tape.record(spare.mul_, other)
        tape.record(torch.sum, spare, 1, out=grad)


def _product(tape: Tape, a: Tensor, b: Tensor, out: Tensor) -> None:
    if len(a) == 1:
        tape.product(a[0], b[0], out[0])
    else:
        tape.record(torch.bmm, a, b, out=out)
