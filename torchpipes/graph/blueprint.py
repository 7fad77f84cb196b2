"""Immutable snapshots of ops and their links, which make `>>` take constant time however large the graphs are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchpipes.errors import GraphError, listing
from torchpipes.graph.channel import VARARG, Channel, check_connection
from torchpipes.graph.ids import duplicate_id
from torchpipes.graph.pipeop import PipeOp


class Port(NamedTuple):
    """A channel of the op at a position among a blueprint's ops."""

    position: int
    op_id: str
    channel: Channel

    def shifted(self, offset: int) -> Port:
        return Port(self.position + offset, self.op_id, self.channel)


Link = tuple[Port, Port]


@dataclass(eq=False, slots=True, repr=False)
class Blueprint:
    """Ops and smaller blueprints in a row, the links among them, and the channels left free."""

    parts: Sequence[PipeOp | Blueprint]
    links: Sequence[Link]
    size: int
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    _explicit_ids: set[str] | None = None

    @classmethod
    def of(cls, op: PipeOp) -> Blueprint:
        """A snapshot of one op."""
        inputs, outputs = ([Port(0, op.id, channel) for channel in side] for side in (op.input, op.output))
        return cls([op.clone()], (), 1, inputs, outputs)

    @classmethod
    def beside(cls, parts: Sequence[Blueprint]) -> Blueprint:
        """Blueprints side by side, with no new link."""
        inputs: list[Port] = []
        outputs: list[Port] = []
        size = 0
        for part in parts:
            inputs += [port.shifted(size) for port in part.inputs]
            outputs += [port.shifted(size) for port in part.outputs]
            size += part.size
        return cls(parts, (), size, inputs, outputs, _distinct_ids(parts))

    def then(self, following: Blueprint) -> Blueprint:
        """Our free outputs linked to the free inputs of `following`: n to n, 1 to n, or n to a vararg."""
        if not self.size or not following.size:
            return self if self.size else following
        sources, targets = list(self.outputs), [port.shifted(self.size) for port in following.inputs]
        if len(sources) == 1:
            sources *= len(targets)
        elif len(targets) == 1 and targets[0].channel.name == VARARG:
            targets *= len(sources)
        elif len(sources) != len(targets):
            raise GraphError(
                f"The {_named(sources, 'output')} cannot feed the {_named(targets, 'input')}; ops count from the left. "
                'Join branches with an op such as nn("merge_sum") or nn("merge_cat"), or with nn("module", ...) '
                "of a module whose forward takes several tensors."
            )
        links = list(zip(sources, targets, strict=True))
        for source, target in links:
            check_connection(source.op_id, source.channel, target.op_id, target.channel)
        outputs = [port.shifted(self.size) for port in following.outputs]
        parts = (self, following)
        return Blueprint(parts, links, self.size + following.size, self.inputs, outputs, _distinct_ids(parts))

    def unfold(self) -> tuple[list[PipeOp], list[Link]]:
        """All ops from left to right, and all links. The ops are shared: clone one before changing it."""
        ops: list[PipeOp] = []
        links: list[Link] = []
        pending: list[tuple[Iterator[PipeOp | Blueprint], Sequence[Link], int]] = [(iter(self.parts), self.links, 0)]
        while pending:
            parts, own_links, offset = pending[-1]
            part = next(parts, None)
            if part is None:
                links += [(source.shifted(offset), target.shifted(offset)) for source, target in own_links]
                pending.pop()
            elif isinstance(part, Blueprint):
                pending.append((iter(part.parts), part.links, len(ops)))
            else:
                ops.append(part)
        return ops, links

    def _take_explicit_ids(self) -> set[str]:
        """The ids that the user chose.

        The set is moved and not copied, so that building a chain takes linear time. A second call recomputes it.
        """
        ids, self._explicit_ids = self._explicit_ids, None
        return {op.id for op in self.unfold()[0] if op.id_is_explicit} if ids is None else ids


def _distinct_ids(parts: Sequence[Blueprint]) -> set[str]:
    *smaller, largest = sorted([set(), *(part._take_explicit_ids() for part in parts)], key=len)
    for ids in smaller:
        if repeated := ids & largest:
            raise duplicate_id(min(repeated))
        largest |= ids
    return largest


def _named(ports: Sequence[Port], side: str) -> str:
    """The ports for an error message, with their ops' positions, as repeated ids are not numbered yet."""
    names = listing(f"{port.op_id}.{port.channel.name} of op {port.position + 1}" for port in ports)
    return f"{side} {names}" if len(ports) == 1 else f"{len(ports)} {side}s ({names})"
