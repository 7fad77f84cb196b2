"""Faster methods for runs of image layers, which rest on what follows each layer in the network."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

# These compute the same in any memory layout, and pass it on.
ANY_LAYOUT: set[type] = {
    *(nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, nn.Identity),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid),
}


def image_methods(network: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Convolutions in channels-last order where no later layer can tell, and a ReLU after its pooling, not before."""
    if not isinstance(network, GraphModule) or not any(type(layer) is nn.Conv2d for layer in network.modules()):
        return {}
    called = {node: network.get_submodule(node.target) for node in network.graph.nodes if node.op == "call_module"}
    uses = Counter(called.values())
    layers = {node: one for node, one in called.items() if uses[one] == 1 and "forward" not in vars(one)}
    methods: dict[nn.Module, Callable[..., Tensor]] = {}
    takes_any: set[Node] = set()
    for node, layer in reversed(layers.items()):
        is_end = type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)
        if is_end or (type(layer) in ANY_LAYOUT and takes_any.issuperset(node.users)):
            takes_any.add(node)
        if node not in takes_any:
            continue
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
            methods[layer] = partial(_convolved, layer)
        following = [layers[user] for user in node.users if user in layers]
        if type(layer) is nn.ReLU and len(following) == 1 and type(pool := following[0]) is nn.MaxPool2d:
            methods[layer], methods[pool] = _unchanged, partial(_pooled_and_rectified, pool)
    return methods


def _convolved(layer: nn.Conv2d, input: Tensor) -> Tensor:
    """oneDNN computes in this order anyway, and pooling is vectorised only in it."""
    weight = layer.weight.to(memory_format=torch.channels_last)
    return F.conv2d(input, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _unchanged(input: Tensor) -> Tensor:
    return input


def _pooled_and_rectified(layer: nn.MaxPool2d, input: Tensor) -> Tensor:
    return F.relu(nn.MaxPool2d.forward(layer, input))
