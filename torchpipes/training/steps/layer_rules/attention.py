"""How to record a block of the FT-Transformer, from the rules for its parts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.tape.masks import can_draw
from torchpipes.tape.rules import Recorded, aten, record_affine, record_dropout
from torchpipes.tape.tape import Members, Tape, grad_of, new_buffer, rule_for, value_of


def record_reglu(tape: Tape, layer: nn.Module, x: Tensor) -> Recorded:
    """The rule for the first half of the last axis times the ReLU of the second."""
    value, gate = x.chunk(2, -1)
    opened = tape.elementwise(torch.threshold, gate, 0, 0)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dx = new_buffer(x.shape)
        by_value, by_gate = dx.chunk(2, -1)
        tape.record(torch.mul, dy, opened, out=by_value)
        tape.record(torch.mul, dy, value, out=by_gate)
        tape.record(aten.threshold_backward.grad_input, by_gate, opened, 0, grad_input=by_gate)
        return [dx]

    return tape.elementwise(torch.mul, value, opened), backward


def record_appended_token(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for a learned token after each sequence."""
    given = layers.split(x)
    token = layers.value("weight")[:, None, None].expand(-1, given.shape[1], 1, -1)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        if (grad := layers.grad("weight")) is not None:
            tape.record(torch.sum, layers.split(dy)[:, :, -1], 1, out=grad)
        return [tape.copy_of(dy[:, :-1]) if wanted[0] else None]

    shape = (*given.shape[:2], x.shape[1] + 1, x.shape[2])
    return tape.result(shape, torch.cat, [given, token], 2).flatten(0, 1), backward


def can_record_block(block: Any) -> bool:
    """Whether the block normalizes first, and all its parts have rules."""
    attention, parts = block.attention, (block.attention_norm, block.ffn_norm, *block.ffn, block.residual_dropout)
    is_usual = type(attention) is nn.MultiheadAttention and (not attention.dropout or can_draw(attention.dropout))
    return block.prenormalization and is_usual and all(map(rule_for, parts))


def record_block(tape: Tape, block: Any, x: Tensor, mask: Tensor | None = None) -> Recorded:
    """The rule for attention and a feed-forward network, each after a norm and added to its input."""
    keys, norm_backward = _chain(tape, [block.attention_norm], x)
    places = block.query_idx and torch.tensor(block.query_idx) % x.shape[1]

    def chosen(tokens: Tensor) -> Tensor:
        if places is None:
            return tokens
        return tape.result((len(x), len(places), x.shape[2]), torch.index_select, tokens, 1, places)

    def add_chosen(total: Tensor, part: Tensor) -> None:
        tape.record(*((total.add_, part) if places is None else (total.index_add_, 1, places, part)))

    attended, attention_backward = _attention(tape, block.attention, chosen(keys), keys, mask)
    update, update_backward = _chain(tape, [block.attention.out_proj, block.residual_dropout], attended)
    middle = tape.total([chosen(x), update])
    fed, fed_backward = _chain(tape, [block.ffn_norm, *block.ffn, block.residual_dropout], middle)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        by_middle = fed_backward(dy)
        tape.record(by_middle.add_, dy)
        by_queries, by_keys = attention_backward(update_backward(by_middle))
        add_chosen(by_keys, by_queries)
        dx = norm_backward(by_keys)
        add_chosen(dx, by_middle)
        return [dx, None][: len(wanted)]

    return tape.total([middle, fed]), backward


def _chain(tape: Tape, layers: Iterable[nn.Module], x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    backwards = []
    for layer in layers:
        record: Any = rule_for(layer)
        x, backward = record(tape, layer, x)
        backwards.append(backward)

    def through(dy: Tensor) -> Tensor:
        for backward in reversed(backwards):
            [dy] = backward(dy, [True])
        return dy

    return x, through


def _attention(
    tape: Tape, layer: nn.MultiheadAttention, queries: Tensor, keys: Tensor, mask: Tensor | None
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Up to the output's projection. The backward pass gives the gradients of the queries and of the keys."""

    def by_head(tokens: Tensor) -> Tensor:
        return tape.copy_of(tokens.unflatten(2, (layer.num_heads, layer.head_dim)).transpose(1, 2))

    def by_token(heads: Tensor) -> Tensor:
        return tape.copy_of(heads.transpose(1, 2)).flatten(2)

    weights = (layer.in_proj_weight, layer.in_proj_bias)
    thirds = [[None] * 3 if one is None else one.chunk(3) for one in (*map(value_of, weights), *map(grad_of, weights))]
    projections = [record_affine(tape, *given) for given in zip((queries, keys, keys), *thirds, strict=True)]
    q, k, v = (by_head(projected) for projected, _ in projections)
    scores, scale = tape.products(q, k.mT), layer.head_dim**-0.5
    tape.record(scores.mul_, scale)
    if mask is not None:
        tape.record(scores.add_, tape.elementwise(torch.log, mask)[:, None, None])
    shares = tape.elementwise(torch.softmax, scores, -1)
    kept, dropout_backward = record_dropout(tape, lambda: layer.dropout * layer.training, shares)

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        dy = by_head(dy)
        by_share: Any = dropout_backward(tape.products(dy, v.mT), [True])[0]
        tape.record(by_share.mul_, shares)
        tape.record(
            by_share.addcmul_, shares, tape.result((*shares.shape[:-1], 1), torch.sum, by_share, -1, True), value=-1
        )
        tape.record(by_share.mul_, scale)
        grads = (tape.products(by_share, k), tape.products(by_share.mT, q), tape.products(kept.mT, dy))
        by_input: list[Any] = [
            own(by_token(grad), [True])[0] for (_, own), grad in zip(projections, grads, strict=True)
        ]
        tape.record(by_input[1].add_, by_input[2])
        return by_input[0], by_input[1]

    return by_token(tape.products(kept, v)), backward
