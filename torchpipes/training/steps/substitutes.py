"""Faster forward methods for layers that run under autograd."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.origins import is_users_code
from torchpipes.runtime.hardware import prefers_onednn
from torchpipes.runtime.internals import is_watched, onednn_linear
from torchpipes.tape.masks import Masks, can_draw
from torchpipes.training.steps.convolutions import image_methods

_MANY_ROWS, _MANY_CHANNELS = 2**20, 8


class Substitutes:
    """Inside a `with` block, the layers have their faster methods.

    Layers inside a user's module keep theirs: it may run them again for a gradient, or under `torch.func`.
    """

    def __init__(self, network: nn.Module, masks: Masks, but: Container[nn.Module] = ()) -> None:
        self._methods: dict[nn.Module, Callable[..., Tensor]] = {}
        for layer in _outside_users_code(network):
            if layer in but or "forward" in vars(layer):
                continue
            if type(layer) is nn.Dropout and can_draw(layer.p) and not layer.inplace:
                self._methods[layer] = partial(_dropout, layer, masks)
            elif type(layer) is nn.Linear and prefers_onednn(_MANY_ROWS, *layer.weight.shape):
                self._methods[layer] = partial(_linear, layer)
            elif type(layer) is nn.MaxPool2d and not layer.return_indices:
                self._methods[layer] = partial(_max_pool, layer)
        self._for_images = image_methods(network)
        self._around_images = list(network.modules()) if self._for_images else []

    def __enter__(self) -> None:
        is_unseen = self._for_images and not any(map(is_watched, self._around_images))  # a hook can come at any step
        self._in_use = self._methods | self._for_images if is_unseen else self._methods
        for layer, method in self._in_use.items():
            vars(layer)["forward"] = method

    def __exit__(self, *error: object) -> None:
        for layer in self._in_use:
            vars(layer).pop("forward", None)


def _outside_users_code(network: nn.Module) -> list[nn.Module]:
    inside = {layer for module in network.modules() if is_users_code(module) for layer in module.modules()}
    return [layer for layer in network.modules() if layer not in inside]


def _dropout(layer: nn.Dropout, masks: Masks, input: Tensor) -> Tensor:
    if not layer.training or not can_draw(layer.p):
        return nn.Dropout.forward(layer, input)
    return input * masks.next(layer.p, input.shape).to(input.dtype)


def _max_pool(layer: nn.MaxPool2d, input: Tensor) -> Any:
    """torch's kernel is vectorised only over channels that lie side by side."""
    if input.ndim != 4 or input.shape[1] < _MANY_CHANNELS or not input.is_contiguous():
        return nn.MaxPool2d.forward(layer, input)
    relay: Callable[..., Tensor] = _Relaid.apply
    pooled: Any = nn.MaxPool2d.forward(layer, relay(input))
    return pooled.contiguous()


class _Relaid(torch.autograd.Function):
    """To channels-last order, with the gradient back in the usual one, which the layers before work in."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return input.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.contiguous()


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    is_float32 = input.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_float32 and prefers_onednn(input.shape[:-1].numel(), *layer.weight.shape)):
        return nn.Linear.forward(layer, input)
    product: Callable[..., Tensor] = _OneDnnLinear.apply
    rows = product(input.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.view(*input.shape[:-1], layer.out_features)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        # A gradient that is differentiated again, as for a penalty on it, has to pass through autograd.
        product: Any = nn.functional.linear if torch.is_grad_enabled() else onednn_linear
        return (
            product(grad, weight.t(), None) if wanted[0] else None,
            product(grad.t(), input.t(), None) if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        )
