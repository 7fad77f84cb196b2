"""How to record the layers that tabular networks are mostly made of. All others run under autograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.errors import TrainingError
from torchpipes.tape.masks import BULK, can_draw
from torchpipes.tape.tape import Backward, Members, Tape, grad_of, new_buffer, rule, rule_for, value_of

aten = torch.ops.aten
Recorded = tuple[Tensor, Backward]
_WORTH_MORE_CALLS = 2**13  # values


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.view(tensor.shape[:-1].numel(), tensor.shape[-1])


@rule(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)
def _linear(tape: Tape, layer: nn.Linear, x: Tensor) -> Recorded:
    return record_affine(
        tape, x, layer.weight.detach(), value_of(layer.bias), grad_of(layer.weight), grad_of(layer.bias)
    )


def record_affine(
    tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None, weight_grad: Tensor | None, bias_grad: Tensor | None
) -> Recorded:
    """The rule for `x @ weight.T + bias`."""
    y = new_buffer((*x.shape[:-1], len(weight)))
    tape.product(_as_matrix(x), weight.t(), _as_matrix(y), bias)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        # Before a batch norm, the bias's gradient is zero. Computed, it is rounding noise that Adam would follow.
        is_centred, dy = dy in tape.centred, _as_matrix(dy)
        if weight_grad is not None:
            tape.product(dy.t(), _as_matrix(x), weight_grad)
        if bias_grad is not None and not is_centred:
            tape.record(torch.mv, dy.t(), dy.new_ones(len(dy)), out=bias_grad)  # faster than a sum over the rows
        if not wanted[0]:
            return [None]
        dx = new_buffer(x.shape)
        tape.product(dy, weight, _as_matrix(dx))
        return [dx]

    return y, backward


def _selu(layer: Any) -> tuple[float, ...]:
    return 1.6732632423543772, 1.0507009873554805, 1.0


# For each activation: its kernel, that kernel's further arguments, and the gradient's kernel with its
# arguments after the output's gradient.
_ACTIVATIONS: dict[type, Callable[[Any, Tensor, Tensor], tuple[Any, tuple[Any, ...], Any, tuple[Any, ...]]]] = {
    nn.ReLU: lambda _, x, y: (torch.threshold, (0, 0), aten.threshold_backward, (y, 0)),
    nn.Tanh: lambda _, x, y: (torch.tanh, (), aten.tanh_backward, (y,)),
    nn.Sigmoid: lambda _, x, y: (torch.sigmoid, (), aten.sigmoid_backward, (y,)),
    nn.SiLU: lambda _, x, y: (aten.silu.out, (), aten.silu_backward, (x,)),
    nn.GELU: lambda _, x, y: (aten.gelu.out, (), aten.gelu_backward, (x,)),
    nn.ELU: lambda layer, x, y: (aten.elu.out, (layer.alpha,), aten.elu_backward, (layer.alpha, 1, 1, False, x)),
    nn.SELU: lambda layer, x, y: (aten.elu.out, _selu(layer), aten.elu_backward, (*_selu(layer), True, y)),
    nn.LeakyReLU: lambda layer, x, y: (
        aten.leaky_relu.out,
        (layer.negative_slope,),
        aten.leaky_relu_backward,
        (x, layer.negative_slope, False),
    ),
}


@rule(*_ACTIVATIONS, applies=lambda layer: getattr(layer, "approximate", "none") == "none")
def _activation(tape: Tape, layer: nn.Module, x: Tensor) -> Recorded:
    y = new_buffer(x.shape)
    kernel, arguments, gradient, saved = _ACTIVATIONS[type(layer)](layer, x, y)
    if isinstance(layer, nn.SELU) and x.numel() >= _WORTH_MORE_CALLS:
        _record_selu(tape, x, y, *arguments[:2])
    else:
        tape.record(kernel, x, *arguments, out=y)
    return y, lambda dy, _: [tape.result(x.shape, gradient.grad_input, dy, *saved, to="grad_input")]


def _record_selu(tape: Tape, x: Tensor, y: Tensor, alpha: float, scale: float) -> None:
    """torch's kernel takes twice as long as these, for the sake of digits that training does not need."""
    below = tape.elementwise(torch.clamp_max, x, 0)
    tape.record(torch.sub, x, below, out=y)
    tape.record(below.mul_, math.log2(math.e))
    tape.record(below.exp2_)
    tape.record(y.add_, below, alpha=alpha)
    tape.record(torch.add, x.new_tensor(-alpha * scale), y, alpha=scale, out=y)


@rule(nn.Mish)
def _mish(tape: Tape, layer: nn.Module, x: Tensor) -> Recorded:
    """With `s = sigmoid(-x)`, `tanh(softplus(x))` is `2 / (1 + s^2) - 1`. torch's kernels take five times as long."""
    one = x.new_ones(())
    s = tape.elementwise(torch.neg, x)
    tape.record(s.sigmoid_)
    gate = tape.elementwise(torch.addcmul, one / 2, s, s, value=0.5)
    tape.record(gate.reciprocal_)
    tape.record(gate.sub_, one)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dx = tape.elementwise(torch.addcmul, x, x, s, value=-1)
        tape.record(aten.tanh_backward.grad_input, dx, gate, grad_input=dx)
        tape.record(dx.add_, gate)
        tape.record(dx.mul_, dy)
        return [dx]

    return tape.elementwise(torch.mul, x, gate), backward


def record_blend(tape: Tape, layers: Members, x: Tensor) -> Recorded:
    """The rule for `x + weight * (activation(x) - x)`."""
    activation = layers.first.activation
    record = rule_for(activation)
    assert record is not None
    rows, weight = layers.rows(x), layers.value("weight").unsqueeze(1)
    activated, activation_backward = record(tape, activation, rows)
    change = tape.elementwise(torch.sub, activated, rows)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = layers.rows(dy)
        if (grad := layers.grad("weight")) is not None:
            tape.record(change.mul_, dy)
            tape.record(torch.sum, change, 1, out=grad)
        if not wanted[0]:
            return [None]
        [dx] = activation_backward(dy, wanted)
        tape.record(torch.lerp, dy, dx, weight, out=dx)
        return [dx.view(x.shape) if dx is not None else None]

    return tape.elementwise(torch.addcmul, rows, change, weight).view(x.shape), backward


@rule(nn.Identity)
def _identity(tape: Tape, layer: nn.Module, x: Tensor) -> Recorded:
    return x, lambda dy, _: [dy]


@rule(nn.Flatten)
def _flatten(tape: Tape, layer: nn.Flatten, x: Tensor) -> Recorded:
    return layer(x), lambda dy, _: [dy.view(x.shape)]


@rule(nn.Dropout, applies=lambda layer: not layer.p or can_draw(layer.p))
def _dropout(tape: Tape, layer: nn.Dropout, x: Tensor) -> Recorded:
    return record_dropout(tape, lambda: layer.p * layer.training, x)


def record_dropout(tape: Tape, rate: Callable[[], float], x: Tensor) -> Recorded:
    """The rule for dropout. A schedule may lower the rate between passes."""
    masks = tape.masks
    if not rate():
        return x, lambda dy, _: [dy]
    if x.numel() <= BULK:
        return record_masking(tape, x, lambda: masks.next(rate(), x.shape))
    # A large mask is drawn in pieces that stay in the cache, and kept as bytes.
    kept: list[Tensor] = []
    mask, zero = new_buffer([BULK]), x.new_zeros(())

    def masked(given: Tensor, draws: bool) -> Tensor:
        out = new_buffer(x.shape)
        pieces = [
            (own, mask[: len(own)], to)
            for own, to in zip(*(one.view(-1).split(BULK) for one in (given, out)), strict=True)
        ]

        def call() -> None:
            if draws:
                kept[:] = [masks.kept(rate(), len(own)) for own, _, _ in pieces]
            for (own, room, to), flags in zip(pieces, kept, strict=True):
                torch.addcmul(zero, own, room.copy_(flags), value=1 / (1 - rate()), out=to)

        tape.record(call)
        return out

    return masked(x, draws=True), lambda dy, _: [masked(dy, draws=False)]


def record_masking(tape: Tape, x: Tensor, draw: Callable[[], Tensor]) -> Recorded:
    """The rule for multiplying by a mask that is drawn anew in each pass."""
    mask = x

    def drop(out: Tensor) -> None:
        nonlocal mask
        mask = draw()
        torch.mul(x, mask, out=out)

    return tape.result(x.shape, drop), lambda dy, _: [tape.result(x.shape, lambda out: torch.mul(dy, mask, out=out))]


def _is_usual_batch_norm(layer: nn.BatchNorm1d) -> bool:
    return layer.training and layer.track_running_stats and layer.momentum is not None


@rule(nn.BatchNorm1d, applies=_is_usual_batch_norm)
def _batch_norm(tape: Tape, layer: Any, x: Tensor) -> Recorded:
    if x.numel() == x.shape[1]:
        raise TrainingError("Batch norm needs more than one row in a batch. Raise batch_size.")
    weight, running = value_of(layer.weight), (layer.running_mean, layer.running_var)
    y, mean, spread = new_buffer(x.shape), new_buffer(x.shape[1:2]), new_buffer(x.shape[1:2])
    arguments = (x, weight, value_of(layer.bias), *running, True, layer.momentum, layer.eps)
    tape.record(torch.native_batch_norm, *arguments, out=(y, mean, spread))
    tape.record(layer.num_batches_tracked.add_, torch.ones_like(layer.num_batches_tracked))
    saved = (x, weight, *running, mean, spread, True, layer.eps)
    return y, _norm_backward(tape, layer, aten.native_batch_norm_backward.default, saved)


@rule(nn.LayerNorm)
def _layer_norm(tape: Tape, layer: nn.LayerNorm, x: Tensor) -> Recorded:
    axes, affine = layer.normalized_shape, (value_of(layer.weight), value_of(layer.bias))
    by_row = (*x.shape[: -len(axes)], *[1] * len(axes))
    y, mean, spread = new_buffer(x.shape), new_buffer(by_row), new_buffer(by_row)
    tape.copies([y, mean, spread], torch.native_layer_norm, x, axes, *affine, layer.eps)
    return y, _norm_backward(tape, layer, aten.native_layer_norm_backward.default, (x, axes, mean, spread, *affine))


def _norm_backward(tape: Tape, layer: Any, kernel: Any, saved: tuple[Any, ...]) -> Backward:
    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        targets = [new_buffer(dy.shape) if wanted[0] else None, grad_of(layer.weight), grad_of(layer.bias)]
        tape.copies(targets, kernel, dy, *saved, [target is not None for target in targets])
        if targets[0] is not None and isinstance(layer, nn.BatchNorm1d) and dy.ndim == 2:
            tape.centred.add(targets[0])
        return targets[:1]

    return backward


def record_sum(tape: Tape, layer: nn.Module, *xs: Tensor) -> Recorded:
    """The rule for a layer that adds its inputs."""

    def share(dy: Tensor, x: Tensor) -> Tensor:
        if x.shape == dy.shape:
            return dy
        return tape.result(x.shape, lambda out: out.copy_(dy.sum_to_size(x.shape)))

    return tape.total(xs), lambda dy, wanted: [share(dy, x) if w else None for x, w in zip(xs, wanted, strict=True)]


def record_cat(tape: Tape, layer: Any, *xs: Tensor) -> Recorded:
    """The rule for a layer that joins its inputs along the axis `layer.dim`."""

    def backward(dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        parts = zip(dy.split([x.shape[layer.dim] for x in xs], layer.dim), wanted, strict=True)
        return [tape.result(part.shape, torch.cat, [part]) if is_wanted else None for part, is_wanted in parts]

    return tape.result(torch.cat(xs, layer.dim).shape, torch.cat, xs, layer.dim), backward
