"""What flows between the ops of a network in training: a description, with no weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

from torchpipes.data.column import CATEGORIES, Kind
from torchpipes.data.inputs import Input
from torchpipes.data.task import Task
from torchpipes.errors import DataError, GraphError, advice, listing, suggestion
from torchpipes.graph.layer import Layer, Source, upstream
from torchpipes.graph.recipe import Recipe, require_distinct_ids
from torchpipes.shapes import Shape, ShapeLike
from torchpipes.shapes.shape import share_batch

if TYPE_CHECKING:
    import torch

    from torchpipes.outputs.loss import TorchLoss
    from torchpipes.training.callback import TorchCallback
    from torchpipes.training.optimizers import TorchOptimizer


@dataclass(frozen=True, eq=False, repr=False)
class ModelDescriptor:
    """A network up to some output, its task, and the loss, optimizer and callbacks set so far.

    Layer ops pass it on in training. It has no weights. It is immutable: each op returns a new one, which shares
    the layers before it.

    Attributes:
        pointer, pointer_shape: The op id and channel of the output that the next op gets, and its shape.
        ingress: The shapes of the network's inputs by id.
        layers: The inputs and layers so far.
        task, loss, optimizer, callbacks: What earlier ops have set.

    Example:
        >>> graph = tp.po("torch_ingress_num") >> tp.nn("linear", out_features=8)
        >>> [descriptor] = graph.train(tp.tsk("penguins").select(["year"]))
        >>> isinstance(descriptor, tp.ModelDescriptor), descriptor.pointer, descriptor.pointer_shape
        (True, ('linear', 'output'), (None, 8))
    """

    sources: tuple[Source, ...]  # several after a union
    task: Task | None = None
    loss: TorchLoss | None = None
    optimizer: TorchOptimizer | None = None
    callbacks: tuple[TorchCallback, ...] = ()
    lengths: Mapping[Any, Source] = field(default_factory=dict)  # the row lengths, by a padded axis's symbol

    @property
    def source(self) -> Source:
        if len(self.sources) > 1:
            raise GraphError("A union of descriptors has several outputs, so no op can follow it.")
        return self.sources[0]

    @property
    def pointer(self) -> tuple[str, str] | None:
        """The id and the channel of the output that the next op gets, or None after a union."""
        return None if len(self.sources) > 1 else (self.source.layer.id, self.source.channel)

    @property
    def pointer_shape(self) -> Shape | None:
        """The shape of that output."""
        return None if len(self.sources) > 1 else self.source.shape

    @property
    def layers(self) -> list[Layer]:
        """The inputs and layers so far, each after its sources."""
        return upstream(source.layer for source in self.sources)

    @property
    def ingress(self) -> dict[str, Shape]:
        """The shapes of the network's inputs by id, in the order in which its module takes them."""
        return {layer.id: layer.shapes_out["output"] for layer in self.layers if layer.op is None}

    def at(self, source: Source) -> ModelDescriptor:
        """The descriptor that points at another output."""
        return ModelDescriptor((source,), self.task, self.loss, self.optimizer, self.callbacks, self.lengths)

    def __getstate__(self) -> tuple[list[Layer], dict[str, Any]]:
        return self.layers, vars(self)  # with the layers in order first, pickling does not recurse

    def __setstate__(self, state: tuple[list[Layer], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    def __repr__(self) -> str:
        facts = {
            "task": self.task and self.task.id,
            "ingress": ", ".join(f"{id} {shape}" for id, shape in self.ingress.items()),
            "pointer": ", ".join(f"{source.name} {source.shape}" for source in self.sources),
            "loss": self.loss and self.loss.id,
            "optimizer": self.optimizer and self.optimizer.id,
            "callbacks": ", ".join(callback.id for callback in self.callbacks),
        }
        n_layers = sum(layer.op is not None for layer in self.layers)
        lines = [f"  {name}: {fact}" for name, fact in facts.items() if fact]
        return "\n".join([f"<ModelDescriptor of {n_layers} layers>", *lines])


def input_descriptors(ids: Sequence[str], shapes: Iterable[ShapeLike], task: Task | None) -> list[ModelDescriptor]:
    """A descriptor for each input of a network. All share one batch size."""
    layers = [Layer(id, {"output": shape}, task=task) for id, shape in zip(ids, share_batch(shapes), strict=True)]
    return [ModelDescriptor((Source(layer, "output"),), task) for layer in layers]


def joined(descriptors: Sequence[ModelDescriptor]) -> ModelDescriptor:
    """The first descriptor with the settings of all. Unlike `model_descriptor_union`, it does not check layer ids."""
    union = descriptors[0]
    for other in descriptors[1:]:
        callbacks = {callback.id: callback for callback in union.callbacks}
        for callback in other.callbacks:
            callbacks[callback.id] = _only(f"callback {callback.id!r}", callbacks.get(callback.id), callback)
        union = ModelDescriptor(
            union.sources,
            union.task.join(other.task) if union.task and other.task else union.task or other.task,
            _only("loss", union.loss, other.loss),
            _only("optimizer", union.optimizer, other.optimizer),
            tuple(callbacks.values()),
            {**union.lengths, **other.lengths},
        )
    return union


def _only(what: str, first: Any, second: Any) -> Any:
    if first is not None and second is not None and first is not second:
        raise GraphError(f"Two branches each set a {what}. Set it once: before they split, or after they meet.")
    return second if first is None else first


def model_descriptor_union(*descriptors: ModelDescriptor) -> ModelDescriptor:
    """Combine several descriptors into one. Layers that they share stay shared.

    Args:
        descriptors: One or more, as `graph.train(task)` returns them.

    Returns:
        A descriptor with the layers, inputs and outputs of all.

    Example:
        >>> graph = tp.po("torch_ingress_num") >> [tp.nn("relu"), tp.nn("tanh")]
        >>> union = tp.model_descriptor_union(*graph.train(tp.tsk("penguins").select(["year"])))
        >>> [layer.id for layer in union.layers]
        ['torch_ingress_num', 'relu', 'tanh']
    """
    for descriptor in descriptors or [None]:
        if not isinstance(descriptor, ModelDescriptor):
            raise GraphError(f"Expected a ModelDescriptor, as graph.train(task) returns them, got {descriptor!r}.")
    sources = dict.fromkeys(source for descriptor in descriptors for source in descriptor.sources)
    union = replace(joined(descriptors), sources=tuple(sources))
    require_distinct_ids(union.layers)
    return union


def model_descriptor_to_module(
    model_descriptor: ModelDescriptor | Sequence[ModelDescriptor],
    output_pointers: Iterable[tuple[str, str] | str] | None = None,
    list_output: bool = False,
) -> torch.fx.GraphModule:
    """Build the network that a descriptor describes.

    Args:
        model_descriptor: A descriptor, or a list of them as `graph.train` returns it.
        output_pointers: The outputs, as `(id, channel)`, `"id.channel"` or `"id"`. By default the
            descriptors' own. Layers that they do not need are left out.
        list_output: Make the module return a dict even if it has one output.

    Returns:
        A plain PyTorch module with fresh weights, whose layers are named after the ops. It takes one tensor for
        each ingress op, by position or by id. It returns a tensor, or, with several outputs or `list_output`, a
        dict by `<op id>.<channel>`.

    Example:
        >>> graph = tp.po("torch_ingress_num") >> tp.nn("head")
        >>> tp.model_descriptor_to_module(graph.train(tp.tsk("penguins").select(["year"]))).head
        Linear(in_features=1, out_features=3, bias=True)
    """
    is_list = isinstance(model_descriptor, Sequence)
    union = model_descriptor_union(*(model_descriptor if is_list else [model_descriptor]))  # type: ignore[misc]
    layers = union.layers
    sources = union.sources if output_pointers is None else _find_sources(layers, output_pointers)
    inputs = [layer for layer in layers if layer.op is None]
    return Recipe({source.name: source for source in sources}, inputs, list_output).build()


def _find_sources(layers: list[Layer], pointers: Iterable[tuple[str, str] | str]) -> list[Source]:
    every = [Source(layer, channel) for layer in layers for channel in layer.shapes_out]
    by_name: Mapping[str, Source] = {
        **{source.layer.id: source for source in every if len(source.layer.shapes_out) == 1},
        **{source.name: source for source in every},
    }
    pointers = [pointers] if isinstance(pointers, str) else pointers
    names = [one if isinstance(one, str) else ".".join(one) for one in pointers]
    for name in names or [""]:
        if name not in by_name:
            raise GraphError(f"The network has no output {name!r}. {suggestion(name, by_name)}")
    return [by_name[name] for name in names]


def require_features_taken(descriptors: Sequence[ModelDescriptor]) -> None:
    """Raise if a feature reached an ingress op and none took it."""
    tasks = [one.task for one in descriptors if one.task is not None and one.task.inputs]
    if not tasks:
        return
    task = reduce(Task.join, tasks)
    if not (left := {name: task.columns[name].kind for name in task.unused_features()}):
        return
    described = [f"{name} ({kind})" for name, kind in left.items()]
    takes_numbers = any(isinstance(one, Input) and one.dtype.is_floating_point for one in task.inputs.values())
    message = advice(
        graph=f"No ingress op takes the features {listing(described)}. "
        f'{_ingress_advice(set(left.values()), takes_numbers)}, or drop them with po("select").',
        preset=f"This learner cannot take the features {listing(described)}. Leave them out with task.select.",
    )
    raise DataError(message)


def _ingress_advice(kinds: set[Kind], takes_numbers: bool) -> str:
    """Advice on the ops that take all features of these kinds, also those with missing values or many levels."""
    steps = []
    if kinds - {"lazy_tensor"} and takes_numbers:
        narrower = ' (for a few levels, po("encode") is enough)' if kinds <= {*CATEGORIES} else ""
        steps.append(f'ppl("robustify") before the ingress op{narrower}')
    elif kinds - {"lazy_tensor"}:
        steps.append('ppl("robustify") >> po("torch_ingress_num") beside the ingress op')
    if "lazy_tensor" in kinds:
        steps.append('po("torch_ingress_ltnsr") beside the ingress op')
    return f"Put {' and '.join(steps)}"
