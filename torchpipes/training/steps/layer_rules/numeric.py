"""How to record the layers that clip, scale and embed a table's features.

Embeddings work on `(members, features, entries, batch)`: kernels are vectorised along the last axis only,
and a feature has few entries.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipes.tape.rules import Recorded
from torchpipes.tape.tape import Members, Tape, new_buffer

_TURN = 2 * math.pi


def record_smooth_clip(tape: Tape, layer: Any, x: Tensor) -> Recorded:
    """The rule for `x / sqrt(1 + (x / limit)^2)`."""
    y = tape.elementwise(torch.clamp, x, -1e4 * layer.limit, 1e4 * layer.limit)
    factor = tape.elementwise(torch.addcmul, x.new_ones(()), y, y, value=layer.limit**-2)
    tape.record(factor.rsqrt_)
    tape.record(y.mul_, factor)
    return y, lambda dy, _: [tape.elementwise(torch.mul, dy, tape.elementwise(torch.pow, factor, 3))]


def record_feature_scale(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a learned factor along the last axis."""
    rows, weight = layers.rows(x), layers.value("weight").unsqueeze(1)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = layers.rows(dy)
        if (grad := layers.grad("weight")) is not None:
            tape.record(torch.sum, tape.elementwise(torch.mul, dy, rows), 1, out=grad)
        return [tape.elementwise(torch.mul, dy, weight).view(x.shape) if wanted[0] else None]

    return tape.elementwise(torch.mul, rows, weight).view(x.shape), backward


def record_tokenizer(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a vector that each feature scales."""
    numbers, weight = layers.split(x).unsqueeze(-1), layers.value("weight").unsqueeze(1)
    y = tape.elementwise(torch.mul, numbers, weight)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = layers.split(dy)
        if (grad := layers.grad("weight")) is not None:
            tape.record(torch.sum, tape.elementwise(torch.mul, dy, numbers), 1, out=grad)
        if (grad := layers.grad("bias")) is not None:
            tape.record(torch.sum, dy, 1, out=grad)
        if not wanted[0]:
            return [None]
        return [tape.result(numbers.shape[:-1], torch.sum, tape.elementwise(torch.mul, dy, weight), -1).view(x.shape)]

    return _with_bias(tape, layers, y), backward


def record_lookup(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a table with a vector for each level. The buffer holds the codes as floats."""
    codes, table = layers.split(x), layers.value("weight")
    counts, offsets = (layers.constant(name).unsqueeze(1).float() for name in ("cardinalities", "offsets"))
    n_levels, width = table.shape[1:]
    padded = torch.zeros(len(layers), n_levels + 1, width)  # the last vector is for codes that are no level
    firsts = torch.arange(len(layers)).view(-1, 1, 1) * (n_levels + 1)
    places, y = torch.empty(codes.shape, dtype=torch.int64), new_buffer((*codes.shape, width))
    flat_places, flat_padded = places.view(-1), padded.view(-1, width)

    def locate() -> None:
        places.copy_((codes + offsets).where((codes >= 0) & (codes < counts), n_levels)).add_(firsts)

    tape.record(locate)
    tape.record(padded[:, :-1].copy_, table)
    tape.record(torch.index_select, flat_padded, 0, flat_places, out=y.view(-1, width))

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        if (grad := layers.grad("weight")) is not None:
            totals = new_buffer(flat_padded.shape)
            tape.record(totals.zero_)
            tape.record(totals.scatter_add_, 0, flat_places.unsqueeze(1).expand(-1, width), dy.view(-1, width))
            tape.record(grad.copy_, totals.view(padded.shape)[:, :-1])
        if (grad := layers.grad("bias")) is not None:
            tape.record(torch.sum, layers.split(dy), 1, out=grad)
        return [None]

    return _with_bias(tape, layers, y), backward


def record_periodic(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a linear map of cosines and sines."""
    numbers, frequencies = _batch_last(tape, layers, x.unsqueeze(-1)), layers.value("frequencies").unsqueeze(-1)
    angles = tape.elementwise(torch.mul, numbers, tape.elementwise(torch.mul, frequencies, _TURN))
    cosines, sines = tape.elementwise(torch.cos, angles), tape.elementwise(torch.sin, angles)
    waves = tape.result((*angles.shape[:2], 2 * angles.shape[2], angles.shape[3]), torch.cat, [cosines, sines], 2)
    mapped, map_backward = _linear_map(tape, layers, waves)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        by_cosine, by_sine = map_backward(_batch_last(tape, layers, dy), True).chunk(2, 2)
        by_angle = tape.elementwise(torch.mul, by_sine, cosines)
        tape.record(by_angle.addcmul_, by_cosine, sines, value=-1)
        dx = _angles_backward(tape, layers, by_angle, numbers, wanted[0])
        return [None if dx is None else _batch_first(tape, dx).view(x.shape)]

    return _batch_first(tape, mapped), backward


def record_pbld(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a linear map of shifted cosines, followed by the input."""
    numbers = _batch_last(tape, layers, x.unsqueeze(-1))
    rates = tape.elementwise(torch.mul, layers.value("frequencies").unsqueeze(-1), _TURN)
    angles = tape.elementwise(torch.mul, numbers, rates)
    tape.record(angles.add_, layers.value("phases").unsqueeze(-1))
    mapped, map_backward = _linear_map(tape, layers, tape.elementwise(torch.cos, angles))
    joined = tape.result((*mapped.shape[:2], mapped.shape[2] + 1, mapped.shape[3]), torch.cat, [mapped, numbers], 2)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = _batch_last(tape, layers, dy)
        by_angle = map_backward(tape.copy_of(dy[:, :, :-1]), True)
        tape.record(by_angle.mul_, tape.elementwise(torch.sin, angles))
        tape.record(by_angle.neg_)
        if (grad := layers.grad("phases")) is not None:
            tape.record(torch.sum, by_angle, -1, out=grad)
        dx = _angles_backward(tape, layers, by_angle, numbers, wanted[0])
        return [None if dx is None else _batch_first(tape, tape.total([dx, dy[:, :, -1:]])).view(x.shape)]

    return _batch_first(tape, joined), backward


def record_encoding(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for the piecewise-linear encoding."""
    edges, slopes = layers.constant("edges")[:, None, :, :-1], layers.constant("slopes").unsqueeze(1)
    y, shares_backward = _shares(tape, layers.split(x).unsqueeze(-1), edges, slopes)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        return [tape.result(x.shape, torch.sum, shares_backward(layers.split(dy)).flatten(0, 1), -1)]

    return y.flatten(0, 1), backward


def record_piecewise(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a linear embedding plus a linear map of the piecewise-linear encoding."""
    numbers, direction = _batch_last(tape, layers, x.unsqueeze(-1)), layers.value("direction").unsqueeze(-1)
    edges, slopes = layers.constant("edges")[..., :-1, None], layers.constant("slopes").unsqueeze(-1)
    shares, shares_backward = _shares(tape, numbers, edges, slopes)
    mapped, map_backward = _linear_map(tape, layers, shares)
    tape.record(mapped.addcmul_, direction, numbers)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = _batch_last(tape, layers, dy)
        by_share = map_backward(dy, wanted[0])
        if (grad := layers.grad("direction")) is not None:
            tape.record(torch.sum, tape.elementwise(torch.mul, dy, numbers), -1, out=grad)
        if not wanted[0]:
            return [None]
        through_bins = tape.result(numbers.shape, torch.sum, shares_backward(by_share), 2, True)
        return [_batch_first(tape, tape.total([through_bins, tape.products(direction.mT, dy)])).view(x.shape)]

    return _batch_first(tape, mapped), backward


def _with_bias(tape: Tape, layers: Members, tokens: Tensor) -> Tensor:
    if layers.first.bias is not None:
        tape.record(tokens.add_, layers.value("bias").unsqueeze(1))
    return tokens.flatten(0, 1)


def _batch_last(tape: Tape, layers: Members, x: Tensor) -> Tensor:
    by_member = layers.split(x)
    return tape.copy_of(by_member.flatten(2).mT).view(len(layers), *x.shape[1:], by_member.shape[1])


def _batch_first(tape: Tape, x: Tensor) -> Tensor:
    return tape.copy_of(x.flatten(1, 2).mT).view(len(x) * x.shape[3], *x.shape[1:3])


def _linear_map(tape: Tape, layers: Members, entries: Tensor) -> tuple[Tensor, Callable[..., Any]]:
    """Each feature's `weight @ entries + bias`. One weight may serve all features."""
    weight = layers.value("weight")
    weight = tape.copy_of(weight.expand(*entries.shape[:2], *weight.shape[2:]))
    mapped = tape.products(weight, entries)
    tape.record(mapped.add_, layers.value("bias").unsqueeze(-1))

    def backward(dy: Tensor, wants_entries: bool) -> Tensor | None:
        if (grad := layers.grad("weight")) is not None:
            tape.record(grad.copy_, _summed_to(tape, tape.products(dy, entries.mT), grad))
        if (grad := layers.grad("bias")) is not None:
            tape.record(grad.copy_, _summed_to(tape, tape.result(dy.shape[:3], torch.sum, dy, -1), grad))
        return tape.products(weight.mT, dy) if wants_entries else None

    return mapped, backward


def _summed_to(tape: Tape, by_feature: Tensor, grad: Tensor) -> Tensor:
    return by_feature if by_feature.shape == grad.shape else tape.result(grad.shape, torch.sum, by_feature, 1, True)


def _angles_backward(tape: Tape, layers: Members, by_angle: Tensor, numbers: Tensor, wanted: bool) -> Tensor | None:
    if (grad := layers.grad("frequencies")) is not None:
        totals = tape.result(grad.shape, torch.sum, tape.elementwise(torch.mul, by_angle, numbers), -1)
        tape.record(torch.mul, totals, _TURN, out=grad)
    if not wanted:
        return None
    return tape.products(tape.elementwise(torch.mul, layers.value("frequencies").unsqueeze(2), _TURN), by_angle)


def _shares(tape: Tape, numbers: Tensor, edges: Tensor, slopes: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    shares = tape.elementwise(torch.sub, numbers, edges)
    tape.record(shares.mul_, slopes)
    tape.record(shares.clamp_, 0, 1)

    def by_number(dy: Tensor, out: Tensor) -> None:
        unclamped = (numbers - edges) * slopes
        torch.mul(dy * slopes, (unclamped >= 0) & (unclamped <= 1), out=out)

    return shares, lambda dy: tape.result(shares.shape, by_number, dy)
