"""A network as a front that runs under autograd and a tail that is replayed from a tape."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchpipes.runtime.internals import is_watched
from torchpipes.tape.masks import Masks
from torchpipes.tape.recording import record_stack, rule_for
from torchpipes.tape.rule import Backward
from torchpipes.tape.tape import Tape, new_buffer


class SplitNetwork:
    """The tail is every layer that has a rule and feeds only the tail. The front is the rest."""

    def __init__(self, network: GraphModule) -> None:
        self.network = network
        *nodes, end = network.graph.nodes
        arguments = [node for node in nodes if node.op == "placeholder"]
        uses = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))
        self.calls = calls = Counter(node.target for node in nodes if node.op == "call_module")
        tail: dict[Node, torch.nn.Module] = {}
        for node in reversed(nodes if isinstance(end.args[0], Node) and not is_watched(network) else []):
            is_plain_call = node.op == "call_module" and calls[node.target] == 1 and not node.kwargs
            if is_plain_call and node.users and all(user is end or user in tail for user in node.users):
                layer = network.get_submodule(node.target)
                has_own_weights = all(uses[id(weight)] == 1 for weight in layer.parameters())
                is_customised = any(is_watched(part) or "forward" in vars(part) for part in layer.modules())
                if rule_for(layer) and has_own_weights and not is_customised:
                    tail[node] = layer
        self.tail = dict(reversed(tail.items()))
        self.inputs = list(dict.fromkeys(source for node in self.tail for source in node.args if source not in tail))
        self._front_nodes = [node for node in nodes if node not in tail]
        self._arguments = arguments
        self.has_front = self._front_nodes != arguments

    @cached_property
    def front(self) -> Callable[..., Sequence[torch.Tensor]]:
        """From the network's inputs to the tail's. It shares the network's layers."""
        if not self.has_front:
            positions = [self._arguments.index(node) for node in self.inputs]
            return lambda *tensors: [tensors[position] for position in positions]
        graph = torch.fx.Graph()
        copies: dict[Any, Node] = {}
        for node in self._front_nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.inputs))
        return GraphModule(self.network, graph).forward


class Program:
    """The tail's passes for inputs of one size. `splits` and `masks` have an entry for each fit of a stack.

    Call `run_forward`, fill `output_grad`, and replay `backward`. The weights'
    gradients are then in their `grad`, which must exist, and those of the inputs are in `input_grads`.
    """

    def __init__(
        self, splits: Sequence[SplitNetwork], like: Sequence[torch.Tensor], masks: Sequence[Masks], learns: bool = True
    ) -> None:
        tape, split = Tape(masks), splits[0]
        self._inputs = [new_buffer(tensor.shape) for tensor in like]
        values: dict[Any, torch.Tensor] = dict(zip(split.inputs, self._inputs, strict=True))
        needs_grad = {node: tensor.requires_grad for node, tensor in zip(split.inputs, like, strict=True)}
        backwards: dict[Node, Backward] = {}
        for node, layers in zip(split.tail, zip(*(one.tail.values() for one in splits), strict=True), strict=True):
            values[node], backwards[node] = record_stack(tape, layers, *(values[source] for source in node.args))
            is_trainable = learns and any(weight.requires_grad for weight in layers[0].parameters())
            needs_grad[node] = is_trainable or any(needs_grad[source] for source in node.args)
        self._forward = tape.cut()
        self.output = values[node]
        self.output_grad = new_buffer(self.output.shape)

        terms: dict[Any, list[torch.Tensor]] = {source: [] for source in values} | {node: [self.output_grad]}
        for node in filter(needs_grad.__getitem__, reversed(split.tail)):
            grads = backwards[node](tape.total(terms[node]), [needs_grad[source] for source in node.args])
            for source, grad in zip(node.args, grads, strict=True):
                terms[source] += [] if grad is None else [grad]
        self.input_grads = {
            position: tape.total(terms[source]) for position, source in enumerate(split.inputs) if needs_grad[source]
        }
        self.backward = tape.cut()

    def run_forward(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The output, in a buffer that the next pass overwrites."""
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor.detach() if tensor.requires_grad else tensor)
        for call in self._forward:
            call()
        return self.output
