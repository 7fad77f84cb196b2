"""A rule: how to record one class of layer."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Grads = Sequence[Tensor | None]
# Given the output's gradient and which inputs need theirs, records the calls that compute those and the weights'.
Backward = Callable[[Tensor, Sequence[bool]], Grads]
Recorded = tuple[Tensor, Backward]  # the output's buffer, and how to record the backward pass


class Rule(NamedTuple):
    """See `rule`."""

    record: Callable[..., Recorded]
    stacked: bool = False
    applies: Callable[[Any], bool] = lambda layer: True


def rule(
    stacked: bool = False, applies: Callable[[Any], bool] = lambda layer: True
) -> Callable[[Callable[..., Recorded]], Rule]:
    """Decorates a module's method `record(self, tape, *inputs)`. A subclass does not inherit the rule.

    The method records the forward calls. No call may write to a buffer that the method was given. Its `self` is
    `detached`: a weight's gradient goes to its `grad`, which is None if the weight is frozen.

    Args:
        stacked: The weights, gradients and buffers of `self` have the fits as a new axis 0, so one call serves a whole
            stack, and the buffers must not change. Otherwise, a layer with weights is recorded once for each fit.
        applies: Whether a layer's settings allow the rule. If not, it runs under autograd.
    """
    return lambda record: Rule(record, stacked, applies)


def detached[Layer: nn.Module](layers: Sequence[Layer], stacked: bool = False) -> Layer:
    """A stand-in for one layer, or for a stack's, whose own weights share their memory but are unknown to autograd."""
    first, tensors = layers[0], {}
    join: Callable[[list[Any]], Tensor] = _as_one if stacked else lambda only: only[0].detach()
    for name, weight in first.named_parameters(recurse=False, remove_duplicate=False):
        weights = [layer.get_parameter(name) for layer in layers]
        tensors[name] = join(weights)
        if weight.requires_grad and weight.grad is not None:
            tensors[name].grad = join([one.grad for one in weights])
    for name, _ in first.named_buffers(recurse=False, remove_duplicate=False):
        buffers = [layer.get_buffer(name) for layer in layers]
        with torch.inference_mode(len(layers) > 1):  # a stack has copies, so writing to them must fail
            tensors[name] = torch.stack(buffers) if len(layers) > 1 else join(buffers)
    if not tensors:  # the layer itself, so that a dropout's rule sees later changes of its rate
        return first
    twin = copy.copy(first)
    vars(twin).update(tensors)
    return twin


def grad_of(weight: Tensor | None) -> Tensor | None:
    """Where the gradient of an optional weight goes."""
    return None if weight is None else weight.grad


def _as_one(tensors: Sequence[Tensor]) -> Tensor:
    """A view, with a new axis 0, of tensors that lie at equal distances in one memory."""
    first = tensors[0].detach()
    if len(tensors) == 1 or not first.numel():
        return first.expand(len(tensors), *first.shape)
    distance = tensors[1].storage_offset() - tensors[0].storage_offset()
    if any(one.data_ptr() != first.data_ptr() + n * distance * first.itemsize for n, one in enumerate(tensors)):
        raise ValueError("the fits' weights are laid out differently")
    return first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))
