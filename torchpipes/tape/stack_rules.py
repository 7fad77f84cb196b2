"""Recording one layer of several networks at once. Their batches lie one after another along axis 0."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.tape.masks import Masks, mask_stream
from torchpipes.tape.rules import Recorded, record_masking
from torchpipes.tape.tape import MEMBER_RULES, Members, Tape, rule_for


def record_stacked(tape: Tape, masks: Sequence[Masks], layers: Sequence[Any], *xs: Tensor) -> Recorded:
    """The rule for all members' layers at one place of the network."""
    first = layers[0]
    together = _linear if type(first) is nn.Linear else MEMBER_RULES.get(type(first))
    # Frozen weights are not in the flat buffer.
    if together and xs[0].ndim > 1 and all(weight.requires_grad for weight in first.parameters()):
        return together(tape, Members(layers), *xs)
    if type(first) is nn.Dropout and any(layer.p for layer in layers):
        shape = xs[0].chunk(len(layers))[0].shape
        return record_masking(tape, xs[0], _StackedMasks(masks, layers, shape))
    rule = rule_for(first)
    assert rule is not None
    return rule(tape, first, *xs) if _keeps_rows_apart(first, xs) else _each_member(tape, masks, rule, layers, xs)


def _keeps_rows_apart(layer: nn.Module, xs: Sequence[Tensor]) -> bool:
    """Whether one member's layer can stand for all: it has no state, and does not work along axis 0."""
    axis = getattr(layer, "dim", getattr(layer, "start_dim", 1))
    has_rows = xs[0].ndim > 1 and all(len(x) == len(xs[0]) for x in xs)
    return has_rows and axis % xs[0].ndim > 0 and not layer.state_dict() and not isinstance(layer, nn.LayerNorm)


class _StackedMasks:
    """Each member's mask at its own rate and from its own generator, drawn anew from each epoch's start."""

    def __init__(self, masks: Sequence[Masks], layers: Sequence[nn.Dropout], shape: torch.Size) -> None:
        self._members = list(zip(masks, layers, strict=True))
        self._shape, self._key = shape, (id(self), shape)

    def __call__(self) -> Tensor:
        streams = self._members[0][0].streams
        if self._key not in streams:
            streams[self._key] = mask_stream(self._draw, self._shape.numel())
        return next(streams[self._key])

    def _draw(self, count: int) -> Tensor:
        return torch.cat([masks.draw(layer.p, self._shape, count) for masks, layer in self._members], dim=1)


def _linear(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    first, weight, rows = layers.first, layers.value("weight"), layers.rows(x)
    product: Any = torch.bmm
    if first.bias is not None:
        product = partial(torch.baddbmm, layers.value("bias").unsqueeze(1))
    y = tape.result((*rows.shape[:2], first.out_features), product, rows, weight.mT)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        is_centred, dy = dy in tape.centred, dy.view(y.shape)
        if (grad := layers.grad("weight")) is not None:  # the batched kernel is fast only with a contiguous result
            tape.record(grad.copy_, tape.result(weight.shape, torch.bmm, dy.mT, rows))
        if (grad := layers.grad("bias")) is not None and not is_centred:
            tape.record(torch.sum, dy, 1, out=grad)
        return [tape.result(rows.shape, torch.bmm, dy, weight).view(x.shape) if wanted[0] else None]

    return y.view(*x.shape[:-1], first.out_features), backward


def _each_member(
    tape: Tape, masks: Sequence[Masks], rule: Any, layers: Sequence[nn.Module], xs: Sequence[Tensor]
) -> Recorded:
    def joined(parts: Sequence[Tensor]) -> Tensor:
        whole = tape.result(torch.cat(list(parts)).shape, torch.cat, parts)
        if parts[0] in tape.centred:
            tape.centred.add(whole)
        return whole

    recorded = []
    for tape.masks, layer, *own in zip(masks, layers, *(x.chunk(len(layers)) for x in xs), strict=True):
        recorded.append(rule(tape, layer, *own))
    ys, backwards = zip(*recorded, strict=True)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        grads = [own(part, wanted) for own, part in zip(backwards, dy.chunk(len(layers)), strict=True)]
        return [joined(parts) if is_wanted else None for *parts, is_wanted in zip(*grads, wanted, strict=True)]

    return joined(ys), backward
