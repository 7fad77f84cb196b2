"""Finding a layer's rule, and applying it to one layer or to those at one place of a stack's networks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.tape.masks import Masks, mask_stream
from torchpipes.tape.rule import Grads, Recorded, Rule, detached
from torchpipes.tape.tape import Tape
from torchpipes.tape.torch_layers import RULES, record_masking


def rule_for(layer: nn.Module) -> Rule | None:
    """The rule that records this layer, if there is one."""
    found = RULES.get(type(layer)) or vars(type(layer)).get("record")
    return found if isinstance(found, Rule) and found.applies(layer) else None


def record_layer(tape: Tape, layer: nn.Module, *xs: Tensor) -> Recorded:
    """Record one fit's layer, or a layer without weights for a whole stack."""
    rule = rule_for(layer)
    assert rule is not None
    return rule.record(detached([layer], rule.stacked), tape, *xs)


def record_stack(tape: Tape, layers: Sequence[Any], *xs: Tensor) -> Recorded:
    """Record one layer of each of the tape's fits, in as few calls as their rule allows."""
    first, rule = layers[0], rule_for(layers[0])
    assert rule is not None
    if len(layers) == 1:
        return record_layer(tape, first, *xs)
    # Frozen weights are not in the stack's common buffer.
    if rule.stacked and xs[0].ndim > 1 and all(weight.requires_grad for weight in first.parameters()):
        return rule.record(detached(layers, stacked=True), tape, *xs)
    if type(first) is nn.Dropout and any(layer.p for layer in layers):
        return record_masking(tape, xs[0], _StackedMasks(tape.masks, layers, xs[0].chunk(len(layers))[0].shape))
    return record_layer(tape, first, *xs) if _keeps_rows_apart(first, xs) else _record_each(tape, layers, xs)


def _record_each(tape: Tape, layers: Sequence[nn.Module], xs: Sequence[Tensor]) -> Recorded:
    def joined(parts: Sequence[Tensor]) -> Tensor:
        whole = tape.result(torch.cat(list(parts)).shape, torch.cat, parts)
        if parts[0] in tape.zero_sum_grads:
            tape.zero_sum_grads.add(whole)
        return whole

    by_fit = enumerate(zip(layers, *(x.chunk(len(layers)) for x in xs), strict=True))
    ys, backwards = zip(*(record_layer(tape.of_fit(position), *own) for position, own in by_fit), strict=True)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
        grads = [own(part, wanted) for own, part in zip(backwards, dy.chunk(len(layers)), strict=True)]
        return [joined(parts) if is_wanted else None for *parts, is_wanted in zip(*grads, wanted, strict=True)]

    return joined(ys), backward


def _keeps_rows_apart(layer: nn.Module, xs: Sequence[Tensor]) -> bool:
    """Whether one fit's layer can stand for all: it has no state, and does not work along axis 0."""
    axis = getattr(layer, "dim", getattr(layer, "start_dim", 1))
    has_state = bool([*layer.parameters(), *layer.buffers()])
    has_rows = xs[0].ndim > 1 and all(len(x) == len(xs[0]) for x in xs)
    return has_rows and axis % xs[0].ndim > 0 and not has_state and not isinstance(layer, nn.LayerNorm)


class _StackedMasks:
    """Each fit's mask at its own rate and from its own generator, drawn anew from each epoch's start."""

    def __init__(self, masks: Sequence[Masks], layers: Sequence[nn.Dropout], shape: torch.Size) -> None:
        self._fits = list(zip(masks, layers, strict=True))
        self._shape, self._key = shape, (id(self), shape)

    def __call__(self) -> Tensor:
        streams = self._fits[0][0].streams
        if self._key not in streams:
            streams[self._key] = mask_stream(self._draw, self._shape.numel())
        return next(streams[self._key])

    def _draw(self, count: int) -> Tensor:
        return torch.cat([masks.draw(layer.p, self._shape, count) for masks, layer in self._fits], dim=1)
