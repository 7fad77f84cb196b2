"""Faster forward methods for layers that run under autograd."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.origins import is_users_code
from torchpipes.runtime.internals import is_watched
from torchpipes.tape.masks import Masks, can_draw
from torchpipes.training.steps.convolutions import image_methods

_MANY_CHANNELS = 8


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
