"""Recording one layer of several networks at once. Their batches lie one after another along axis 0."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.training.steps.masks import Masks, mask_stream
from torchpipes.training.steps.rules import Recorded, record_masking
from torchpipes.training.steps.tape import Tape, grad_of, rule_for


def record_stacked(tape: Tape, masks: Sequence[Masks], layers: Sequence[Any], *xs: Tensor) -> Recorded:
    """The rule for all members' layers at one place of the network."""
    first = layers[0]
    if type(first) is nn.Linear and xs[0].ndim > 1:
        return _linear(tape, layers, xs[0])
    if type(first) is nn.Dropout and any(layer.p for layer in layers):
        shape = xs[0].chunk(len(layers))[0].shape
        return record_masking(tape, xs[0], _StackedMasks(masks, [layer.p for layer in layers], shape))
    rule = rule_for(first)
    assert rule is not None
    return rule(tape, first, *xs) if _keeps_rows_apart(first, xs) else _each_member(tape, rule, layers, xs)


def _keeps_rows_apart(layer: nn.Module, xs: Sequence[Tensor]) -> bool:
    """Whether one member's layer can stand for all: it has no state, and does not work along axis 0."""
    axis = getattr(layer, "dim", getattr(layer, "start_dim", 1))
    has_rows = xs[0].ndim > 1 and all(len(x) == len(xs[0]) for x in xs)
    return has_rows and axis % xs[0].ndim > 0 and not layer.state_dict() and not isinstance(layer, nn.LayerNorm)


class _StackedMasks:
    """Each member's mask at its own rate and from its own generator, drawn anew from each epoch's start."""

    def __init__(self, masks: Sequence[Masks], rates: Sequence[float], shape: torch.Size) -> None:
        self._members = list(zip(masks, rates, strict=True))
        self._shape, self._key = shape, (id(self), shape)

    def __call__(self) -> Tensor:
        streams = self._members[0][0].streams
        if self._key not in streams:
            streams[self._key] = mask_stream(self._draw, self._shape.numel())
        return next(streams[self._key])

    def _draw(self, count: int) -> Tensor:
        return torch.cat([masks.draw(p, self._shape, count) for masks, p in self._members], dim=1)


def _as_one(tensors: Sequence[Any]) -> Tensor:
    """A view with a member axis of tensors that lie at equal distances in one memory."""
    first, distance = tensors[0].detach(), tensors[1].storage_offset() - tensors[0].storage_offset()
    if any(one.data_ptr() != first.data_ptr() + n * distance * first.itemsize for n, one in enumerate(tensors)):
        raise ValueError("the members' weights are laid out differently")
    view: Tensor = first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))
    return view


def _linear(tape: Tape, layers: Sequence[nn.Linear], x: Tensor) -> Recorded:
    first, n_rows = layers[0], x.shape[:-1].numel() // len(layers)
    if not all(weight.requires_grad for weight in first.parameters()):  # frozen ones are not in the flat buffer
        return _each_member(tape, rule_for(first), layers, [x])
    weight, rows = _as_one([layer.weight for layer in layers]), x.view(len(layers), n_rows, first.in_features)
    product: Any = torch.bmm
    if first.bias is not None:
        product = partial(torch.baddbmm, _as_one([layer.bias for layer in layers]).unsqueeze(1))
    y = tape.result((len(layers), n_rows, first.out_features), product, rows, weight.mT)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        is_centred, dy = dy in tape.centred, dy.view(y.shape)
        # The batched kernel is fast only with a contiguous result.
        by_weight = tape.result(weight.shape, torch.bmm, dy.mT, rows)
        tape.record(_as_one([grad_of(layer.weight) for layer in layers]).copy_, by_weight)
        if first.bias is not None and not is_centred:
            tape.record(torch.sum, dy, 1, out=_as_one([grad_of(layer.bias) for layer in layers]))
        return [tape.result(rows.shape, torch.bmm, dy, weight).view(x.shape) if wanted[0] else None]

    return y.view(*x.shape[:-1], first.out_features), backward


def _each_member(tape: Tape, rule: Any, layers: Sequence[nn.Module], xs: Sequence[Tensor]) -> Recorded:
    def joined(parts: Sequence[Tensor]) -> Tensor:
        whole = tape.result(torch.cat(list(parts)).shape, torch.cat, parts)
        if parts[0] in tape.centred:
            tape.centred.add(whole)
        return whole

    own_inputs = zip(*(x.chunk(len(layers)) for x in xs), strict=True)
    ys, backwards = zip(*(rule(tape, layer, *own) for layer, own in zip(layers, own_inputs, strict=True)), strict=True)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        grads = [own(part, wanted) for own, part in zip(backwards, dy.chunk(len(layers)), strict=True)]
        return [joined(parts) if is_wanted else None for *parts, is_wanted in zip(*grads, wanted, strict=True)]

    return joined(ys), backward
