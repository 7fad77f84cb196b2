"""A graph's own ops and edges, on networkx."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import networkx as nx

from torchpipes.errors import GraphError, suggestion
from torchpipes.graph.blueprint import Blueprint, Port
from torchpipes.graph.bulk import collector_paused
from torchpipes.graph.channel import VARARG, Channel, check_connection
from torchpipes.graph.ids import Numbering, duplicate_id
from torchpipes.graph.pipeop import PipeOp


class Edge(NamedTuple):
    """A connection from an op's output channel to another's input channel."""

    src_id: str
    src_channel: str
    dst_id: str
    dst_channel: str


class End(NamedTuple):
    """A channel of one op of a graph."""

    id: str
    channel: Channel

    @property
    def name(self) -> str:
        return f"{self.id}.{self.channel.name}"


class Schedule(NamedTuple):
    """What running a graph needs, worked out once."""

    order: list[str]
    sources: dict[tuple[str, str], list[tuple[str, str]]]  # by input channel, in the order of the edges
    inputs: list[End]
    outputs: list[End]


class Wiring:
    """Ops by id, in the order in which they were added, and the edges between them."""

    def __init__(self) -> None:
        self.ops: dict[str, PipeOp] = {}
        self.edges: list[Edge] = []
        self.dag: nx.DiGraph[str] = nx.DiGraph()
        self.numbered_ids: dict[str, str] = {}  # what each numbered op was called before
        self._numbering = Numbering()
        self._fed: set[tuple[str, str]] = set()

    @collector_paused()
    def add(self, blueprint: Blueprint) -> list[str]:
        """Add copies of a blueprint's ops, with repeated default ids numbered. Returns their ids."""
        ops, links = blueprint.unfold()
        ids: dict[str, PipeOp] = {}
        taken = ChainMap(ids, self.ops) if self.ops else ids
        for op in ops:
            if op.id_is_explicit and op.id in taken:
                self._numbering = Numbering()
                if taken[op.id].id_is_explicit:
                    raise duplicate_id(op.id)
                raise GraphError(
                    f"You chose the id {op.id!r}, which an earlier op has by default. Choose another, "
                    "or give the earlier op an id."
                )
            ids[op.id if op.id_is_explicit else self._numbering.free_name(op.id, taken)] = op
        for id, op in ids.items():
            self.ops[id] = op.clone()
            if id != op.id:
                self.ops[id].suggest_id(id)
                self.numbered_ids[id] = op.id
        self.dag.add_nodes_from(ids)
        names = list(ids)
        self._connect([Edge(names[a.position], a.channel.name, names[b.position], b.channel.name) for a, b in links])
        return names

    def link(self, source: End, target: End) -> None:
        """Add an edge, if the types match, the input is free and no cycle results."""
        check_connection(source.id, source.channel, target.id, target.channel)
        if target.channel.name != VARARG and (target.id, target.channel.name) in self._fed:
            raise GraphError(f"The input {target.name} is fed already. Join several edges with a merge op.")
        if nx.has_path(self.dag, target.id, source.id):
            cycle = [source.id, *nx.shortest_path(self.dag, target.id, source.id)]
            raise GraphError(f"This edge would close the cycle {' -> '.join(cycle)}.")
        self._connect([Edge(source.id, source.channel.name, target.id, target.channel.name)])

    def splice(self, id: str, before: str) -> None:
        """Put an unconnected op of one input and one output in front of an op of one input."""
        op, follower = self.ops[id], self.ops[before]
        for position, edge in enumerate(self.edges):
            if edge.dst_id == before:
                self.dag.remove_edge(edge.src_id, before)
                self._connect([edge._replace(dst_id=id, dst_channel=op.input[0].name)])
                del self.edges[position]
                break
        self._connect([Edge(id, op.output[0].name, before, follower.input[0].name)])
        order = [other for other in self.ops if other != id]
        order.insert(order.index(before), id)
        self.ops = {other: self.ops[other] for other in order}
        self.numbered_ids.pop(id, None)  # numbering it afresh at its new place would rename other ops

    def end(self, id: str, channel: str | int | None, side: str) -> End:
        """An op's input or output channel, by name or position. None stands for the only one."""
        if id not in self.ops:
            raise GraphError(f"The graph has no op {id!r}. {suggestion(id, self.ops)}")
        channels: Sequence[Channel] = getattr(self.ops[id], side)
        for position, one in enumerate(channels):
            if channel in (one.name, position) or (channel is None and len(channels) == 1):
                return End(id, one)
        raise GraphError(
            f"Choose one of the {side} channels of {id}, {[one.name for one in channels]}, not {channel!r}."
        )

    def snapshot(self, new_id: Callable[[str], str | None] = lambda id: None) -> Blueprint:
        """The present state as a blueprint. Numbered ops get their default ids back, unless renamed."""
        positions = {id: position for position, id in enumerate(self.ops)}
        ops = [op.clone(id=new_id(id)) for id, op in self.ops.items()]
        for id, default in self.numbered_ids.items():
            ops[positions[id]].suggest_id(default)

        def port(end: End) -> Port:
            return Port(positions[end.id], end.id, end.channel)

        links = [
            (port(self.end(e.src_id, e.src_channel, "output")), port(self.end(e.dst_id, e.dst_channel, "input")))
            for e in self.edges
        ]
        inputs, outputs = (list(map(port, ends)) for ends in (self.schedule.inputs, self.schedule.outputs))
        return Blueprint(ops, links, len(ops), inputs, outputs)

    def clone(self) -> Wiring:
        """A copy with the same ids and its own ops."""
        twin = Wiring()
        twin.ops = {id: op.clone() for id, op in self.ops.items()}
        twin.numbered_ids = dict(self.numbered_ids)
        twin.dag.add_nodes_from(self.ops)
        twin._connect(self.edges)
        twin.schedule = self.schedule
        return twin

    @cached_property
    def schedule(self) -> Schedule:
        positions = {id: position for position, id in enumerate(self.ops)}
        sources: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for edge in self.edges:
            sources.setdefault(edge[2:], []).append(edge[:2])
        used = {edge[:2] for edge in self.edges}
        return Schedule(
            list(nx.lexicographical_topological_sort(self.dag, positions.__getitem__)),
            sources,
            [End(id, c) for id, op in self.ops.items() for c in op.input if (id, c.name) not in sources],
            [End(id, c) for id, op in self.ops.items() for c in op.output if (id, c.name) not in used],
        )

    def run(self, inputs: Sequence[Sequence[Any]], visit: Callable[[PipeOp, list[Any]], list[Any]]) -> list[Any]:
        """Call `visit` on each op in order. `inputs` has the items for each free input."""
        order, sources, free_inputs, free_outputs = self.schedule
        given = {(end.id, end.channel.name): items for end, items in zip(free_inputs, inputs, strict=True)}
        results: dict[tuple[str, str], Any] = {}
        for id in order:
            op = self.ops[id]
            items: list[Any] = []
            for channel in op.input:
                key = (id, channel.name)
                items += given[key] if key in given else [results[source] for source in sources[key]]
            for channel, result in zip(op.output, visit(op, items), strict=True):
                results[id, channel.name] = result
        return [results[end.id, end.channel.name] for end in free_outputs]

    def _connect(self, edges: Sequence[Edge]) -> None:
        self.edges += edges
        self.dag.add_edges_from((edge.src_id, edge.dst_id) for edge in edges)
        self._fed.update(edge[2:] for edge in edges)
        vars(self).pop("schedule", None)
