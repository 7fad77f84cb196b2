"""How to record a linear layer on ramps. Its terms lie as `(members, terms, batch)`, so that each is one row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchpipes.tape.rules import Recorded
from torchpipes.tape.tape import Members, Tape, new_buffer


def record_ramp_linear(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The features' factors go on the weights, which saves the gradient by the terms."""
    columns, weight, sources = tape.copy_of(layers.split(x).mT), layers.value("weight"), layers.constant("sources")
    n_members, n_features, n_rows = columns.shape
    slopes, offsets, lows, highs = (
        layers.constant(name).unsqueeze(-1) for name in ("slopes", "offsets", "lows", "highs")
    )
    places = (sources + n_features * torch.arange(n_members).unsqueeze(1)).flatten()
    terms = new_buffer((*sources.shape, n_rows))
    tape.record(torch.index_select, columns.flatten(0, 1), 0, places, out=terms.flatten(0, 1))
    for kernel, operand in ((terms.mul_, slopes), (terms.add_, offsets), (terms.clamp_, lows)):
        tape.record(kernel, operand)
    tape.record(torch.minimum, terms, highs, out=terms)
    factors = tape.result(sources.shape, torch.gather, layers.value("scale"), 1, sources).unsqueeze(-1)
    scaled = tape.elementwise(torch.mul, weight, factors)
    y = tape.products(terms.mT, scaled)
    tape.record(y.add_, layers.value("bias").unsqueeze(1))

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = layers.split(dy)
        by_scaled = tape.products(terms, dy)
        if (grad := layers.grad("weight")) is not None:
            tape.record(torch.mul, by_scaled, factors, out=grad)
        if (grad := layers.grad("scale")) is not None:
            tape.record(by_scaled.mul_, weight)
            by_factor = tape.result(sources.shape, torch.sum, by_scaled, -1)
            tape.record(grad.zero_)
            tape.record(grad.scatter_add_, 1, sources, by_factor)
        if (grad := layers.grad("bias")) is not None:
            tape.record(torch.sum, dy, 1, out=grad)
        if not wanted[0]:
            return [None]
        by_term, dx = tape.products(scaled, dy.mT), new_buffer(columns.shape)
        tape.record(lambda: by_term.mul_(slopes * ((terms > lows) & (terms < highs))))
        tape.record(dx.zero_)
        tape.record(dx.flatten(0, 1).index_add_, 0, places, by_term.flatten(0, 1))
        return [tape.copy_of(dx.mT).view(x.shape)]

    return y.flatten(0, 1), backward
