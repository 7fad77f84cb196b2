"""Graphs of ops, and the ways to compose them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from torchpipes.data.task import Task
from torchpipes.errors import GraphError, listing, suggestion
from torchpipes.graph.blueprint import Blueprint
from torchpipes.graph.bulk import collector_paused
from torchpipes.graph.channel import NO_OP, VARARG, channel_names
from torchpipes.graph.descriptor import ModelDescriptor, input_descriptors, require_features_taken
from torchpipes.graph.pipeop import Chainable, PipeOp
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.summary import Summary
from torchpipes.graph.wiring import Edge, End, Wiring
from torchpipes.params import ParamSet
from torchpipes.params.param_set import Slot
from torchpipes.params.schema import format_values
from torchpipes.registry.lookups import po
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.randomness import seeded
from torchpipes.shapes import Shape
from torchpipes.shapes.shape import shapes_by_name

if TYPE_CHECKING:
    import networkx as nx
    import torch

    from torchpipes.figures import Figure

type GraphLike = Chainable | Sequence[GraphLike] | Mapping[str, GraphLike] | None


class Graph(Chainable):
    """Ops connected by edges. Make one with `>>` and `gunion`, or with `add_pipeop` and `add_edge`.

    A channel without an edge is a free input or output of the graph, named `<op id>.<channel>`.

    Example:
        >>> graph = tp.Graph().add_pipeop(tp.nn("linear", out_features=8)).add_pipeop(tp.nn("relu"))
        >>> graph.add_edge("linear", "relu").shapes_out((None, 4))
        {'relu.output': (None, 8)}
    """

    def __init__(self) -> None:
        # A result of `>>` stays a blueprint until it is first used.
        self._content: Blueprint | Wiring = Wiring()

    @property
    def pipeops(self) -> Mapping[str, PipeOp]:
        """The graph's own ops by id. Changing their parameters changes the graph's."""
        return MappingProxyType(self._wiring.ops)

    @property
    def numbered_ids(self) -> dict[str, str]:
        """The default id of each op that got a number, such as `relu` for `relu_1`. Saving keeps and restores it."""
        return self._wiring.numbered_ids

    @property
    def edges(self) -> list[Edge]:
        return list(self._wiring.edges)

    @property
    def input(self) -> list[End]:
        """The free inputs."""
        return list(self._wiring.schedule.inputs)

    @property
    def output(self) -> list[End]:
        """The free outputs."""
        return list(self._wiring.schedule.outputs)

    @property
    def param_set(self) -> ParamSet:
        """A live view of all ops' parameters, as `<op id>.<name>`."""
        return ParamSet("graph", self._slots)

    @property
    def state(self) -> dict[str, Any]:
        """What each op learned, by id."""
        return {id: op.state for id, op in self.pipeops.items()}

    @property
    def is_trained(self) -> bool:
        return bool(self.pipeops) and all(op.is_trained for op in self.pipeops.values())

    def ids(self, sorted: bool = False) -> list[str]:
        """The ops' ids, in the order in which they were added, or in which they run."""
        return list(self._wiring.schedule.order if sorted else self._wiring.ops)

    def add_pipeop(self, op: GraphLike) -> Self:
        """Add a copy of an op, unconnected. A repeated default id is numbered."""
        self._wiring.add(_blueprint(op))
        return self

    def add_edge(
        self, src_id: str, dst_id: str, src_channel: str | int | None = None, dst_channel: str | int | None = None
    ) -> Self:
        """Connect two ops. A channel is a name or a position, and optional if the op has only one."""
        wiring = self._wiring
        wiring.link(wiring.end(src_id, src_channel, "output"), wiring.end(dst_id, dst_channel, "input"))
        return self

    def insert_before(self, id: str, op: PipeOp) -> Self:
        """Put a copy of `op` on the edge that feeds the op `id`. Both have one input, and `op` one output."""
        follower = self._wiring.end(id, None, "input")
        if len(op.input) != 1 or len(op.output) != 1 or follower.channel.name == VARARG:
            raise GraphError(f"Inserting needs one edge into {id}, and one into and out of {op.id}.")
        self._wiring.splice(self._wiring.add(Blueprint.of(op))[0], before=id)
        return self

    def set_names(self, old: str | Sequence[str], new: str | Sequence[str]) -> Self:
        """Rename one or several ops."""
        old, new = ([ids] if isinstance(ids, str) else ids for ids in (old, new))
        if len(old) != len(new):
            raise GraphError(f"Renaming takes one new id for each old one, got {len(new)} for {len(old)}.")
        renamed = dict(zip(old, new, strict=True))
        for id in renamed:
            if id not in self.pipeops:
                raise GraphError(f"The graph has no op {id!r}. {suggestion(id, self.pipeops)}")
        wiring = Wiring()
        wiring.add(self._wiring.snapshot(lambda id: renamed.get(id, id)))
        self._content = wiring
        return self

    def update_ids(self, prefix: str = "", postfix: str = "") -> Self:
        """Rename all ops."""
        return self.set_names(self.ids(), [prefix + id + postfix for id in self.ids()])

    def clone(self) -> Graph:
        """An independent copy."""
        return _graph(self._wiring.clone())

    __copy__ = clone

    def to_networkx(self) -> nx.DiGraph[str]:
        """A copy of the structure, with the ids as nodes."""
        return self._wiring.dag.copy()

    @torch_defaults()
    def train(self, input: Any, single_input: bool | None = None) -> list[Any]:
        """Train the ops in order, and return one item for each free output.

        `input` goes to every free input, unless it is a list or a dict by name with one item for
        each. `single_input=True` passes a list or dict on as one item.
        """
        outputs = self.flow(input, lambda op, items: op.train(items), single_input)
        require_features_taken([item for item in outputs if isinstance(item, ModelDescriptor)])
        return outputs

    @torch_defaults()
    def predict(self, input: Any, single_input: bool | None = None) -> list[Any]:
        """Apply the trained ops in order. The arguments and the result are as for `train`."""
        return self.flow(input, lambda op, items: op.predict(items), single_input)

    def flow(
        self, input: Any, visit: Callable[[PipeOp, list[Any]], list[Any]], single_input: bool | None = None
    ) -> list[Any]:
        """Pass `input` through the graph, with `visit(op, inputs)` giving each op's outputs."""
        ends = self._free_inputs()
        if single_input or (single_input is None and not isinstance(input, list | tuple | Mapping)):
            return self._wiring.run([[input]] * len(ends), visit)
        names = [end.name for end in ends]
        if isinstance(input, Mapping) and set(input) == set(names):
            return self._wiring.run([[input[name]] for name in names], visit)
        if isinstance(input, list | tuple) and len(input) == len(ends):
            return self._wiring.run([[item] for item in input], visit)
        if isinstance(input, list | tuple) and [end.channel.name for end in ends] == [VARARG]:
            return self._wiring.run([input], visit)
        got = (
            f"{len(input)} items"
            if isinstance(input, list | tuple)
            else listing(input if isinstance(input, Mapping) else [input])
        )
        raise GraphError(f"The graph takes one item for each of its free inputs, {listing(names)}, got {got}.")

    def shapes_out(self, shapes_in: Any = None, task: Task | None = None) -> dict[str, Shape]:
        """The shape of each free output, by `<op id>.<channel>`. No weight is allocated.

        `shapes_in` has one shape for each free input, or one for all. A graph that starts with
        preprocessing or ingress ops takes only the task.
        """
        return {name: source.shape for name, source in self.recipe(shapes_in, task).outputs.items()}

    def to_module(self, shapes_in: Any = None, task: Task | None = None) -> torch.fx.GraphModule:
        """A plain PyTorch module with fresh weights. The arguments are those of `shapes_out`.

        It takes one tensor for each shape, and returns a tensor, or a dict if there are several outputs.
        """
        return self.recipe(shapes_in, task).build()

    @torch_defaults()
    def summary(self, shapes_in: Any = None, task: Task | None = None) -> Summary:
        """A table of the layers with their shapes, weights and memory layout. Takes what `shapes_out` takes."""
        return Summary(self.recipe(shapes_in, task))

    def plot(
        self, shapes_in: Any = None, task: Task | None = None, *, path: str | Path | None = None, unroll: bool = False
    ) -> Figure:
        """A picture of the ops, with shapes on the edges if it is given what `shapes_out` takes.

        It shows in a notebook, and is saved to `path`, as SVG or PNG by its ending. With `unroll`,
        it shows the network's layers, those of each copy of a block included.
        """
        from torchpipes.graph.picture import draw_layers, draw_ops

        given: dict[str, list[Any]] = {}
        made: dict[str, list[Any]] = {}

        def watch(op: PipeOp, items: list[Any]) -> list[Any]:
            given[op.id], made[op.id] = items, _describe(op, items)
            return made[op.id]

        if not unroll and (shapes_in is not None or task is not None):
            self._dry_run(shapes_in, task, watch)
        self._free_inputs()
        figure = draw_layers(self.recipe(shapes_in, task)) if unroll else draw_ops(self._wiring, given, made)
        if path is not None:
            figure.savefig(path)
        return figure

    def recipe(self, shapes_in: Any = None, task: Task | None = None) -> Recipe:
        """The layers of the network with their shapes. The graph stays as it is."""
        starts, results = self._dry_run(shapes_in, task, _describe)
        outputs = {end.name: item for end, item in zip(self.output, results, strict=True) if item is not NO_OP}
        for name, item in outputs.items():
            if not isinstance(item, ModelDescriptor):
                raise GraphError(f"The output {name} is not part of a network: no ingress op comes before it.")
        require_features_taken(list(outputs.values()))
        sources = {name: item.source for name, item in outputs.items()}
        return Recipe(sources, [start.source.layer for start in starts] or None)

    def __len__(self) -> int:
        return self._content.size if isinstance(self._content, Blueprint) else len(self._content.ops)

    def __repr__(self) -> str:
        dag, shown = self._wiring.dag, self.ids(sorted=True)[:200]
        lines = [f"Graph with {len(self)} ops ({'trained' if self.is_trained else 'not trained'})"]
        for id in shown:
            followers = f" -> {', '.join(dag.successors(id))}" if dag.out_degree(id) else ""
            lines.append(f"  {id}({format_values(self.pipeops[id].param_set.values)}){followers}")
        return "\n".join(lines + ["  ..."] * (len(self) > len(shown)))

    def __getstate__(self) -> dict[str, Any]:
        return {"_content": self._wiring}  # a blueprint is nested as deeply as its chain is long

    @property
    def _wiring(self) -> Wiring:
        if isinstance(self._content, Blueprint):
            wiring = Wiring()
            wiring.add(self._content)
            self._content = wiring
        return self._content

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        for id, op in self.pipeops.items():
            for name, slot in op._slots():
                yield f"{id}.{name}", slot

    def _free_inputs(self) -> list[End]:
        if not len(self):
            raise GraphError("The graph has no ops.")
        return self._wiring.schedule.inputs

    @torch_defaults()
    def _dry_run(
        self, shapes_in: Any, task: Task | None, visit: Callable[[PipeOp, list[Any]], list[Any]]
    ) -> tuple[list[ModelDescriptor], list[Any]]:
        """The descriptors that stand for the shapes, and what a copy of the graph makes of them or of the task."""
        if isinstance(shapes_in, Task):
            shapes_in, task = None, shapes_in
        if shapes_in is not None:
            starts = self._start_descriptors(shapes_in, task)
            with collector_paused():
                return starts, self.clone().flow(starts if len(starts) > 1 else starts[0], visit)
        if task is None:
            raise GraphError("Pass the shapes of the inputs, such as [(None, 4)], or a task.")
        with seeded(0, borrowing=needed_by(self, task)):  # a dry run must not change the random state
            return [], self.clone().flow(task, visit)

    def _start_descriptors(self, shapes_in: Any, task: Task | None) -> list[ModelDescriptor]:
        ends = self._free_inputs()
        names = [end.name for end in ends]
        shapes = shapes_by_name(shapes_in, names)
        if len(shapes) == len(ends) > 1:
            return input_descriptors(names, shapes, task)
        if len(shapes) == 1 or [end.channel.name for end in ends] == [VARARG]:
            return input_descriptors([f".{name}" for name in channel_names("input", len(shapes))], shapes, task)
        raise GraphError(f"The graph takes one shape for each of its free inputs, {listing(names)}, got {len(shapes)}.")


def _describe(op: PipeOp, items: list[Any]) -> list[Any]:
    """Train an op, but skip a model op, so that the descriptor reaches the graph's output."""
    ends_network = op.input[0].train is ModelDescriptor and not issubclass(ModelDescriptor, op.output[0].train)
    return items if ends_network else op.train(items)


def as_graph(graph: GraphLike) -> Graph:
    """Convert an op, a graph or a list of them to a graph.

    Args:
        graph: An op or a graph; a list or dict of them, as for `gunion`; or None for an empty graph.

    Returns:
        A new graph, with its own copies of the ops.

    Example:
        >>> tp.as_graph(tp.nn("relu")).ids()
        ['relu']
    """
    return graph.clone() if isinstance(graph, Graph) else _graph(_blueprint(graph))


def gunion(graphs: Iterable[GraphLike] | Mapping[str, GraphLike]) -> Graph:
    """Put graphs side by side, with no edges between them.

    Args:
        graphs: Ops and graphs. None stands for a `nop`. A dict's keys prefix the ids.

    Returns:
        A new graph, with its own copies of the ops.

    Example:
        >>> residual = tp.gunion([tp.nn("linear", out_features=4), None]) >> tp.nn("merge_sum")
        >>> residual.ids()
        ['linear', 'nop', 'merge_sum']
    """
    is_row = isinstance(graphs, Iterable) and not isinstance(graphs, Mapping | str)
    return _graph(_blueprint(list(graphs) if is_row else graphs))  # type: ignore[arg-type]


def chain_graphs(graphs: Iterable[GraphLike]) -> Graph:
    """Join graphs in a row, as `>>` does.

    Args:
        graphs: Ops, graphs, and lists of parallel paths. None is skipped.

    Returns:
        A new graph, with its own copies of the ops.

    Example:
        >>> tp.chain_graphs(tp.nn("linear", out_features=width) >> tp.nn("relu") for width in (16, 8)).ids()
        ['linear', 'relu', 'linear_1', 'relu_1']
    """
    return _graph(reduce(Blueprint.then, map(_blueprint, graphs), _EMPTY))


_EMPTY = Blueprint((), (), 0, (), ())


def _graph(content: Blueprint | Wiring) -> Graph:
    graph = object.__new__(Graph)
    graph._content = content
    return graph


def _blueprint(graph: GraphLike) -> Blueprint:
    if isinstance(graph, PipeOp):
        return Blueprint.of(graph)
    if isinstance(graph, Graph):
        return graph._content if isinstance(graph._content, Blueprint) else graph._content.snapshot()
    if graph is None:
        return _EMPTY
    if isinstance(graph, list | tuple) and graph:
        return Blueprint.beside([_blueprint(po("nop") if part is None else part) for part in graph])
    if isinstance(graph, Mapping):
        return _blueprint([gunion([part]).update_ids(f"{prefix}_") for prefix, part in graph.items()])
    if isinstance(graph, type) and issubclass(graph, PipeOp):
        hint = f"Call the class to get an op: {graph.__name__}(...)."
    elif hasattr(graph, "forward"):
        hint = 'Make an op of a torch module with nn("module", ModuleClass, ...) or pipeop_torch.'
    else:
        hint = "Ops come from po(key) and nn(key)."
    raise GraphError(f"A graph is made of ops, graphs and non-empty lists of them, got {graph!r}. {hint}")
