"""What the picture of a graph shows: a box for each op, and shapes on the edges."""

import textwrap
from collections.abc import Mapping
from typing import Any

from torchpipes.data.task import Task
from torchpipes.figures import Figure
from torchpipes.graph.channel import NO_OP, VARARG
from torchpipes.graph.descriptor import ModelDescriptor
from torchpipes.graph.drawing import Arrow, Box, draw
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.wiring import Wiring
from torchpipes.params.schema import format_values

_PREPROCESSING, _INGRESS, _LAYER, _MODEL, _OTHER = "#e3f1df", "#fdf0cf", "#dde9f7", "#f6dfdc", "#efefef"
_WIDTH, _MAX_LINES = 36, 4


def draw_ops(wiring: Wiring, given: Mapping[str, list[Any]], made: Mapping[str, list[Any]]) -> Figure:
    """The graph's ops. `given` and `made` have what entered and left each op, if the graph was run."""

    def leaving(id: str, channel: str) -> str:
        names = [one.name for one in wiring.ops[id].output]
        text = _describe(made[id][names.index(channel)]) if id in made else ""
        return f"{channel} {text}".strip() if len(names) > 1 else text

    arrows = [Arrow(edge.src_id, edge.dst_id, leaving(edge.src_id, edge.src_channel)) for edge in wiring.edges]
    for id, channel in wiring.schedule.inputs:
        position = wiring.ops[id].input.index(channel)
        items = given.get(id, [])[position : None if channel.name == VARARG else position + 1]
        arrows += [Arrow(None, id, _describe(item)) for item in items or [None]]
    arrows += [Arrow(id, None, leaving(id, channel.name)) for id, channel in wiring.schedule.outputs]
    return draw({id: Box(id, _detail_lines(op), _colour(op)) for id, op in wiring.ops.items()}, arrows)


def draw_layers(recipe: Recipe) -> Figure:
    """The network's layers, with the blocks unrolled."""
    boxes = {layer.id: Box(layer.label, (), _INGRESS) for layer in recipe.inputs}
    boxes |= {layer.id: Box(layer.id, _detail_lines(layer.op), _LAYER) for layer in recipe.layers if layer.op}
    arrows = [Arrow(one.layer.id, layer.id, str(one.shape)) for layer in recipe.layers for one in layer.sources]
    return draw(boxes, [*arrows, *(Arrow(one.layer.id, None, str(one.shape)) for one in recipe.outputs.values())])


def _describe(item: Any) -> str:
    if isinstance(item, ModelDescriptor):
        return str(item.pointer_shape)
    return f"{item.n_features} features" if isinstance(item, Task) else "(not chosen)" if item is NO_OP else ""


def _detail_lines(op: PipeOp) -> list[str]:
    text = ", ".join(filter(None, [*op.part_names(), format_values(op.param_set.values)]))
    return textwrap.wrap(text, _WIDTH, max_lines=_MAX_LINES, placeholder=" ...")


def _colour(op: PipeOp) -> str:
    takes, gives = op.input[0].train, op.output[0].train
    if issubclass(takes, Task):
        return _INGRESS if gives is ModelDescriptor else _PREPROCESSING
    if takes is ModelDescriptor:
        return _LAYER if hasattr(op, "shapes_out") else _MODEL
    return _OTHER
