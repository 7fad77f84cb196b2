"""Faster methods for runs of image layers, which rest on what follows each layer in the network."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

# These compute the same in any memory layout, and pass it on. Our own modules say so with `takes_any_layout`.
_ANY_LAYOUT = {
    *(nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, nn.Identity),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid),
}


def image_methods(network: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Convolutions in channels-last order where no later layer can tell, and a bias and a ReLU after their pooling."""
    if not isinstance(network, GraphModule) or not any(type(layer) is nn.Conv2d for layer in network.modules()):
        return {}
    called = {node: network.get_submodule(node.target) for node in network.graph.nodes if node.op == "call_module"}
    uses = Counter(called.values())
    layers = {node: one for node, one in called.items() if uses[one] == 1 and "forward" not in vars(one)}
    methods: dict[nn.Module, Callable[..., Tensor]] = {}
    takes_any: set[Node] = set()
    poolings: dict[nn.Module | None, _Pooling] = {}  # by their layers, and by the ReLUs that they take over
    for node, layer in reversed(layers.items()):
        is_end = type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)
        if is_end or (_takes_any_layout(layer) and takes_any.issuperset(node.users)):
            takes_any.add(node)
        if node not in takes_any:
            continue
        following = layers.get(next(iter(node.users))) if len(node.users) == 1 else None
        if type(layer) is nn.MaxPool2d:
            poolings[layer] = _Pooling(layer)
        elif type(layer) is nn.ReLU and following in poolings:
            methods[layer], poolings[layer] = _unchanged, poolings[following]
            poolings[layer].rectifies = True
        elif type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
            methods[layer] = partial(_convolved, layer, following not in poolings)
            if following in poolings:
                poolings[following].adds_bias_of = layer
    return methods | {one.layer: one for one in poolings.values() if one.rectifies or one.adds_bias_of is not None}


def _takes_any_layout(layer: nn.Module) -> bool:
    return type(layer) in _ANY_LAYOUT or bool(vars(type(layer)).get("takes_any_layout"))


def _convolved(layer: nn.Conv2d, adds_bias: bool, input: Tensor) -> Tensor:
    """oneDNN computes in this order anyway, and pooling is vectorised only in it."""
    weight, bias = layer.weight.to(memory_format=torch.channels_last), layer.bias if adds_bias else None
    return F.conv2d(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _unchanged(input: Tensor) -> Tensor:
    return input


@dataclass
class _Pooling:
    """A max pooling, and after it the preceding bias and ReLU, which are monotone and then get fewer values."""

    layer: nn.MaxPool2d
    adds_bias_of: nn.Conv2d | None = None
    rectifies: bool = False

    def __call__(self, input: Tensor) -> Tensor:
        pooled: Tensor = nn.MaxPool2d.forward(self.layer, input)
        if self.adds_bias_of is not None and (bias := self.adds_bias_of.bias) is not None:
            pooled = pooled.add_(bias.view(-1, 1, 1))
        return pooled.relu_() if self.rectifies else pooled
