"""A whole network before it has weights, and building it as a plain torch module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from torchpipes.errors import ignoring_warnings
from torchpipes.graph.bulk import collector_paused
from torchpipes.graph.ids import Numbering, duplicate_id
from torchpipes.graph.layer import Layer, Source, upstream
from torchpipes.graph.network import Network
from torchpipes.graph.verify import checked_forward
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import Configurable

_GLOBALS = ("getattr", "torch")  # the generated forward uses these, so no argument may shadow them


class Recipe:
    """The layers that some outputs need, each after its sources."""

    def __init__(
        self, outputs: Mapping[str, Source], inputs: Sequence[Layer] | None = None, as_dict: bool = False
    ) -> None:
        needed = upstream(source.layer for source in outputs.values())
        require_distinct_ids(needed)
        # Layers come first, so that pickling meets each one's sources before it and does not recurse.
        self.layers = [layer for layer in needed if layer.op is not None]
        self.inputs = list(inputs or (layer for layer in needed if layer.op is None))
        self.outputs = dict(outputs)
        self.as_dict = as_dict or len(outputs) > 1

    @property
    def input_ids(self) -> list[str]:
        return [layer.id for layer in self.inputs]

    @property
    def wiring(self) -> dict[str, Configurable | None]:
        """Each layer's op under a line such as "merge_sum(linear, tanh)", and then a line for the outputs."""
        ops = {_as_call(layer.id, layer.sources): layer.op for layer in self.layers}
        return {**ops, _as_call("output", self.outputs.values()): None}

    @property
    def gives(self) -> Gives | None:
        """The range of the first output's values, or None if it comes from a user's code."""
        found: dict[Layer, Gives | None] = dict.fromkeys(self.inputs, "other")
        for layer in self.layers:
            assert layer.op is not None
            found[layer] = layer.op._gives([found[source.layer] for source in layer.sources], layer.param_vals)
        return found[next(iter(self.outputs.values())).layer]

    @collector_paused()
    def build(self) -> torch.fx.GraphModule:
        """A straight-line module of fresh layers, which are named after the ops."""
        root, graph = torch.nn.Module(), torch.fx.Graph()
        tracer = torch.fx.proxy.GraphAppendingTracer(graph)
        values: dict[Source, Any] = {}
        for layer, name in zip(self.inputs, self._argument_names(), strict=True):
            values[Source(layer, "output")] = torch.fx.Proxy(graph.placeholder(name), tracer)
        with ignoring_warnings("Initializing zero-element"):  # an ingress op without columns
            for layer in self.layers:
                _attach(root, layer.id, layer.build())
        for layer in self.layers:
            result = layer.call(partial(_record_call, tracer, layer.id), [values[one] for one in layer.sources])
            for position, channel in enumerate(layer.shapes_out):
                is_only = len(layer.shapes_out) == 1
                values[Source(layer, channel)] = result if is_only else output_of(result, position, channel)
        graph.output(tracer.create_arg(self.packed(values)))
        return Network(root, graph)

    def checked_forward(self, network: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Any:
        """A slow forward pass that raises if a layer does not behave as it declared."""
        return self.packed(checked_forward(self, network, inputs))

    def packed(self, values: Mapping[Source, Any]) -> Any:
        """What the network returns: the only output, or a dict."""
        named = {name: values[source] for name, source in self.outputs.items()}
        return named if self.as_dict else next(iter(named.values()))

    def _argument_names(self) -> list[str]:
        names: list[str] = []
        numbering = Numbering()
        for layer in self.inputs:
            wanted = layer.label.replace(".", "_") or "input"
            names.append(numbering.free_name(wanted, [*names, *_GLOBALS]))
        return names


def _as_call(id: str, sources: Iterable[Source]) -> str:
    return f"{id}({', '.join(source.name.strip('.').removesuffix('.output') for source in sources)})"


def _record_call(tracer: torch.fx.proxy.TracerBase, id: str, /, *args: Any, **kwargs: Any) -> torch.fx.Proxy:
    node = tracer.graph.create_node("call_module", id, tuple(map(tracer.create_arg, args)), tracer.create_arg(kwargs))  # type: ignore[arg-type]
    return torch.fx.Proxy(node, tracer)


def output_of(result: Any, position: int, channel: str) -> Any:
    """One of a module's several outputs, which come in order or as a dict by channel."""
    if has_torch_function((result,)):  # fx is recording, as it does again when the network is unpickled
        return handle_torch_function(output_of, (result,), result, position, channel)
    return result[channel if isinstance(result, Mapping) else position]


def require_distinct_ids(layers: Sequence[Layer]) -> None:
    """Raise if two layers have one id, as ops from separate graphs may."""
    seen: set[str] = set()
    for layer in layers:
        if layer.id in seen:
            raise duplicate_id(layer.id)
        seen.add(layer.id)


def _attach(root: torch.nn.Module, id: str, module: torch.nn.Module) -> None:
    """Put a module at a path such as `block.0.linear`."""
    *containers, name = id.split(".")
    for block, number in zip(containers[::2], containers[1::2], strict=True):
        if not hasattr(root, block):
            root.add_module(block, torch.nn.ModuleList())
        copies = getattr(root, block)
        copies.extend(torch.nn.Module() for _ in range(len(copies), int(number) + 1))
        root = copies[int(number)]
    root.add_module(name, module)
