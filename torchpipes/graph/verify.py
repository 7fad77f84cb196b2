"""A forward pass that checks each layer against what its op declared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpipes.errors import Error, GraphError, TrainingError, advice
from torchpipes.graph.layer import Layer, Source
from torchpipes.graph.pipeop import name_the_op
from torchpipes.runtime.internals import base_of, change_count, is_saved_for_backward
from torchpipes.runtime.modules import tensors_in
from torchpipes.shapes import Dim, Shape, is_known
from torchpipes.shapes.dim import substitute

if TYPE_CHECKING:
    from torchpipes.graph.recipe import Recipe


def checked_forward(
    recipe: Recipe, network: torch.nn.Module, inputs: Sequence[torch.Tensor]
) -> dict[Source, torch.Tensor]:
    """The network's outputs. Raises, naming the op, for a false shape or a harmful change in place."""
    sizes: dict[Any, int] = {}
    live = {Source(layer, "output"): tensor for layer, tensor in zip(recipe.inputs, inputs, strict=True)}
    for source, tensor in live.items():
        _fits(source.shape, tensor, sizes)
    # The inputs belong to the caller, so they count as needed to the end, like the outputs.
    uses = Counter([*live, *recipe.outputs.values(), *(source for one in recipe.layers for source in one.sources)])
    read: set[torch.Tensor] = set()  # by earlier layers, which may need them for their gradients
    for layer in recipe.layers:
        arguments = [live[source] for source in layer.sources]
        uses.subtract(layer.sources)
        live = {source: tensor for source, tensor in live.items() if uses[source]}
        module = network.get_submodule(layer.id)
        for_gradients = [one for one in map(base_of, arguments) if one in read or is_saved_for_backward(one)]
        outputs = layer.by_channel(checked_call(layer, module, arguments, needed=[*live.values(), *for_gradients]))
        read |= set(map(base_of, arguments)) - set(map(base_of, outputs.values()))
        for channel, tensor in outputs.items():
            _check_declaration(layer, channel, tensor, sizes)
            live[Source(layer, channel)] = tensor
    return live


def checked_call(
    layer: Layer, module: torch.nn.Module, arguments: Sequence[torch.Tensor], needed: Collection[torch.Tensor]
) -> Any:
    """Run a module. Raises if it fails, changes a needed tensor in place, or uses a weight that it does not own."""
    versions = list(map(change_count, needed))
    input_nodes = _grad_fns(arguments)
    try:
        result = layer.call(module, arguments)
    except Error as error:
        name_the_op(error, layer.id)
        raise
    except Exception as error:
        given = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in arguments)
        hint = "" if layer.precision == torch.float32 else '. Training is in float32: put nn("cast") before this op.'
        raise TrainingError(f"{layer.id} fails on {given}: {type(error).__name__}: {error}{hint}") from error
    if versions != list(map(change_count, needed)):
        raise GraphError(
            f"{layer.id} changes its input in place, which corrupts the data, another path or the gradients. "
            "Write x = x + y for x += y, and leave out inplace=True and methods that end in an underscore."
        )
    # A tensor that the layer makes anew in each pass is not a weight.
    if unowned := _trainable_leaves(result, input_nodes) - {*module.parameters(), *map(base_of, arguments)}:
        input_nodes |= _grad_fns(arguments)
        if unowned & _trainable_leaves(layer.call(module, arguments), input_nodes):
            owner = advice(graph='a module in nn("module", ...)', preset="your module")
            raise GraphError(
                f"{layer.id} uses a trainable tensor that the network does not own, so it would never be trained. "
                f"Make it a Parameter or a submodule of {owner}, or freeze it with requires_grad_(False)."
            )
    return result


def _grad_fns(tensors: Sequence[torch.Tensor]) -> set[Any]:
    return {one.grad_fn for tensor in tensors for one in (tensor, base_of(tensor))}


def _trainable_leaves(result: Any, known_nodes: set[Any]) -> set[torch.Tensor]:
    """The leaf tensors that a backward pass from `result` reaches without going through the known autograd nodes."""
    tensors = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    leaves = {tensor for tensor in tensors if tensor.is_leaf}
    seen, pending = set(known_nodes), [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves


def _check_declaration(layer: Layer, channel: str, tensor: torch.Tensor, sizes: dict[Any, int]) -> None:
    declared = layer.shapes_out[channel]
    if not _fits(declared, tensor, sizes) and not layer.is_traced:
        raise layer.refusal(
            f"The shape rule declares {declared} for {channel!r}, which is {declared.substitute(sizes)} here, "
            f"but the module returned {tuple(tensor.shape)}."
        )
    is_passed_on = any(declared.dtype == shape.dtype for shape in layer.shapes_in)
    if declared.dtype not in (None, tensor.dtype) and not is_passed_on:
        raise layer.refusal(f"The shape rule declares {declared.dtype}, but the module returned {tensor.dtype}.")


def _fits(shape: Shape, tensor: torch.Tensor, sizes: dict[Any, int]) -> bool:
    """Whether a tensor has a shape, given the `sizes` of its unknowns. Notes those met for the first time."""
    if len(shape) != tensor.ndim:
        return False
    for declared, actual in zip(shape, tensor.shape, strict=True):
        size = substitute(declared, sizes)
        if isinstance(size, Dim) and size.expr.is_Symbol:
            sizes[size.expr] = actual
        elif is_known(size) and size != actual:
            return False
    return True
