"""Faster forward methods for layers that run under autograd."""

from collections.abc import Callable, Container
from functools import partial

from torch import Tensor, nn

from torchpipes.origins import is_users_code
from torchpipes.runtime.internals import is_watched
from torchpipes.tape.masks import Masks, can_draw
from torchpipes.training.steps.convolutions import image_methods


class Substitutes:
    """Inside a `with` block, the layers have their faster methods.

    Layers inside a user's module keep theirs: it may run them again for a gradient, or under `torch.func`.
    """

    def __init__(self, network: nn.Module, masks: Masks, but: Container[nn.Module] = ()) -> None:
        self._methods: dict[nn.Module, Callable[..., Tensor]] = {
            layer: partial(_dropout, layer, masks)
            for layer in _outside_users_code(network)
            if type(layer) is nn.Dropout and not (layer in but or layer.inplace or "forward" in vars(layer))
        }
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
