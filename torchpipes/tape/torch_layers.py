"""The rules of torch's own layers that tabular networks are mostly made of. All others run under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.errors import TrainingError
from torchpipes.tape.masks import can_draw
from torchpipes.tape.rule import Backward, Grads, Recorded, Rule, grad_of
from torchpipes.tape.tape import Tape, new_buffer

aten = torch.ops.aten


def _linear(layer: nn.Linear, tape: Tape, x: Tensor) -> Recorded:
    return record_linear(tape, x, layer.weight, layer.bias)


def record_linear(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Recorded:
    """`x @ weight.T + bias`, for weights whose axis 0 is the fits."""
    rows = tape.rows(x)
    y = new_buffer((*rows.shape[:2], weight.shape[1]))
    tape.matmul_into(y, rows, weight.mT, bias)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
        # Before a batch norm, the bias's gradient is zero. Computed, it is rounding noise that Adam would follow.
        bias_grad, dy = None if dy in tape.zero_sum_grads else grad_of(bias), dy.view(y.shape)
        tape.matmul_into(weight.grad, dy.mT, rows)
        if bias_grad is not None and tape.n_fits == 1:  # faster than a sum over the rows
            tape.call(torch.mv, dy[0].t(), dy.new_ones(dy.shape[1]), out=bias_grad[0])
        else:
            tape.sum_into(bias_grad, 1, dy)
        if not wanted[0]:
            return [None]
        dx = new_buffer(x.shape)
        tape.matmul_into(tape.rows(dx), dy, weight)
        return [dx]

    return y.view(*x.shape[:-1], weight.shape[1]), backward


_SELU = 1.6732632423543772, 1.0507009873554805, 1.0  # alpha, and the scales of the output and of the input


# For each activation: its kernel, that kernel's further arguments, and the gradient's kernel with its
# arguments after the output's gradient.
_ACTIVATIONS: dict[type, Callable[[Any, Tensor, Tensor], tuple[Any, tuple[Any, ...], Any, tuple[Any, ...]]]] = {
    nn.ReLU: lambda _, x, y: (torch.threshold, (0, 0), aten.threshold_backward, (y, 0)),
    nn.Tanh: lambda _, x, y: (torch.tanh, (), aten.tanh_backward, (y,)),
    nn.Sigmoid: lambda _, x, y: (torch.sigmoid, (), aten.sigmoid_backward, (y,)),
    nn.SiLU: lambda _, x, y: (aten.silu.out, (), aten.silu_backward, (x,)),
    nn.GELU: lambda _, x, y: (aten.gelu.out, (), aten.gelu_backward, (x,)),
    nn.ELU: lambda layer, x, y: (aten.elu.out, (layer.alpha,), aten.elu_backward, (layer.alpha, 1, 1, False, x)),
    nn.SELU: lambda _, x, y: (aten.elu.out, _SELU, aten.elu_backward, (*_SELU, True, y)),
    nn.LeakyReLU: lambda layer, x, y: (
        aten.leaky_relu.out,
        (layer.negative_slope,),
        aten.leaky_relu_backward,
        (x, layer.negative_slope, False),
    ),
}


def _activation(layer: nn.Module, tape: Tape, x: Tensor) -> Recorded:
    y = new_buffer(x.shape)
    kernel, arguments, gradient, saved = _ACTIVATIONS[type(layer)](layer, x, y)
    tape.call(kernel, x, *arguments, out=y)
    return y, lambda dy, _: [tape.result(x.shape, gradient.grad_input, dy, *saved, to="grad_input")]


def _mish(layer: nn.Module, tape: Tape, x: Tensor) -> Recorded:
    """With `s = sigmoid(-x)`, `tanh(softplus(x))` is `2 / (1 + s^2) - 1`. torch's kernels take five times as long."""
    one = x.new_ones(())
    s = tape.elementwise(torch.neg, x)
    tape.call(s.sigmoid_)
    gate = tape.elementwise(torch.addcmul, one / 2, s, s, value=0.5)
    tape.call(gate.reciprocal_)
    tape.call(gate.sub_, one)

    def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
        dx = tape.elementwise(torch.addcmul, x, x, s, value=-1)
        tape.call(aten.tanh_backward.grad_input, dx, gate, grad_input=dx)
        tape.call(dx.add_, gate)
        tape.call(dx.mul_, dy)
        return [dx]

    return tape.elementwise(torch.mul, x, gate), backward


def _identity(layer: nn.Module, tape: Tape, x: Tensor) -> Recorded:
    return x, lambda dy, _: [dy]


def _flatten(layer: nn.Flatten, tape: Tape, x: Tensor) -> Recorded:
    return layer(x), lambda dy, _: [dy.view(x.shape)]


def _dropout(layer: nn.Dropout, tape: Tape, x: Tensor) -> Recorded:
    return record_dropout(tape, lambda: layer.p * layer.training, x)


def record_dropout(tape: Tape, rate: Callable[[], float], x: Tensor) -> Recorded:
    """The rule for dropout. A schedule may lower the rate between passes."""
    if not rate():
        return x, lambda dy, _: [dy]
    return record_masking(tape, x, lambda: tape.masks[0].next(rate(), x.shape))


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


def _batch_norm(layer: Any, tape: Tape, x: Tensor) -> Recorded:
    if x.numel() == x.shape[1]:
        raise TrainingError("Batch norm needs more than one row in a batch. Raise batch_size.")
    weight, running = layer.weight, (layer.running_mean, layer.running_var)
    y, mean, spread = new_buffer(x.shape), new_buffer(x.shape[1:2]), new_buffer(x.shape[1:2])
    arguments = (x, weight, layer.bias, *running, True, layer.momentum, layer.eps)
    tape.call(torch.native_batch_norm, *arguments, out=(y, mean, spread))
    tape.call(layer.num_batches_tracked.add_, torch.ones_like(layer.num_batches_tracked))
    saved = (x, weight, *running, mean, spread, True, layer.eps)
    return y, _norm_backward(tape, layer, aten.native_batch_norm_backward.default, saved)


def _layer_norm(layer: nn.LayerNorm, tape: Tape, x: Tensor) -> Recorded:
    axes, affine = layer.normalized_shape, (layer.weight, layer.bias)
    by_row = (*x.shape[: -len(axes)], *[1] * len(axes))
    y, mean, spread = new_buffer(x.shape), new_buffer(by_row), new_buffer(by_row)
    tape.copies([y, mean, spread], torch.native_layer_norm, x, axes, *affine, layer.eps)
    return y, _norm_backward(tape, layer, aten.native_layer_norm_backward.default, (x, axes, mean, spread, *affine))


def _norm_backward(tape: Tape, layer: Any, kernel: Any, saved: tuple[Any, ...]) -> Backward:
    def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
        targets = [new_buffer(dy.shape) if wanted[0] else None, grad_of(layer.weight), grad_of(layer.bias)]
        tape.copies(targets, kernel, dy, *saved, [target is not None for target in targets])
        if targets[0] is not None and isinstance(layer, nn.BatchNorm1d) and dy.ndim == 2:
            tape.zero_sum_grads.add(targets[0])
        return targets[:1]

    return backward


RULES: dict[type, Rule] = {
    **dict.fromkeys([nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear], Rule(_linear, stacked=True)),
    **dict.fromkeys(_ACTIVATIONS, Rule(_activation)),
    nn.GELU: Rule(_activation, applies=lambda layer: layer.approximate == "none"),
    nn.Mish: Rule(_mish),
    nn.Identity: Rule(_identity),
    nn.Flatten: Rule(_flatten),
    nn.Dropout: Rule(_dropout, applies=lambda layer: not layer.p or can_draw(layer.p)),
    nn.BatchNorm1d: Rule(_batch_norm, applies=_is_usual_batch_norm),
    nn.LayerNorm: Rule(_layer_norm),
}
