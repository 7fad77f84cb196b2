"""The steps of several fits as those of one model with a member axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchpipes.tape.program import Program
from torchpipes.tape.stack_rules import record_stacked
from torchpipes.training.batches import Update
from torchpipes.training.job import Examples
from torchpipes.training.steps.adam import flat_size, step_together
from torchpipes.training.steps.fast import FastStep


class Stack:
    """The members' tails run as one. Their fronts run one by one, so any layer works.

    Each member's weights are one row of a common buffer. So it stays an ordinary fit, which can validate
    by itself, and take alone those last steps of an epoch that the others lack.
    """

    def __init__(self, members: Sequence[FastStep]) -> None:
        self.members = list(members)
        rows = torch.zeros(len(members), flat_size(members[0].ctx.parameters.values()), dtype=torch.float32)
        self._shortcuts = [member.take_shortcuts(row) for member, row in zip(members, rows, strict=True)]
        self._programs: dict[Any, tuple[Program, Tensor]] = {}
        self._layers = {
            node: [shortcuts.ctx.network.get_submodule(str(node.target)) for shortcuts in self._shortcuts]
            for node in self._shortcuts[0].division.tail
        }
        ctx, parts = members[0].ctx, [member.ctx.train for member in members]
        self._row_losses = ctx.job.loss.generate(ctx.task_train, per_row=True)
        self._first_rows = torch.tensor([0, *map(len, parts[:-1])]).cumsum(0).unsqueeze(1)
        self._examples = Examples(
            ctx.task_train,
            tuple(map(torch.cat, zip(*(part.inputs for part in parts), strict=True))),
            torch.cat([part.target for part in parts]),
            None if parts[0].weights is None else torch.cat([part.weights for part in parts]),  # type: ignore[misc]
        )

    def train(self, updates: Sequence[Sequence[Update]]) -> None:
        """Take these steps, as many for each member and with batches of equal sizes."""
        sizes = [update[0].shape[0] for update in updates[0]]
        at_once, start = max(self.members[0].steps_at_once // 4, 1), 0
        while start < len(sizes):
            ends = range(start + 1, min(start + at_once, len(sizes)))
            stop = next((end for end in ends if sizes[end] != sizes[start]), ends.stop)
            self._train_on(torch.stack([own[step][0] for step in range(start, stop) for own in updates]))
            start = stop

    def _train_on(self, rows: Tensor) -> None:
        """`rows` has a batch for each member of the first step, then for each of the second, and so on."""
        n_members, batch_size = len(self.members), rows.shape[1]
        by_member = (-1, n_members, batch_size)
        batch = self._examples.batch((rows.view(by_member) + self._first_rows).flatten())

        def by_step(tensor: Tensor) -> Sequence[Tensor]:
            return torch.split(tensor, n_members * batch_size)

        inputs = zip(*map(by_step, batch.x), strict=True)
        encoded_targets = by_step(self._shortcuts[0].gradient.encode(batch.y))
        weights = [None] * len(encoded_targets) if batch.weights is None else by_step(batch.weights)
        output = torch.cat([self._step(*given) for given in zip(inputs, encoded_targets, weights, strict=True)])
        terms = self._row_losses(output, batch.y).view(len(output), -1)
        terms = (terms if batch.weights is None else terms * batch.weights).unflatten(0, by_member)
        losses = terms.sum((0, 2, 3)) * self.members[0].ctx.share_of(1, terms.numel() // n_members)
        for member, loss, own in zip(self.members, losses, output.unflatten(0, by_member).unbind(1), strict=True):
            member.note(loss, own)

    def _step(self, inputs: Sequence[Tensor], encoded_target: Tensor, weights: Tensor | None) -> Tensor:
        first = self._shortcuts[0]
        edge = self._fronts(inputs) if first.division.has_front else first.division.front(*inputs)
        key = tuple([(tensor.shape, tensor.requires_grad) for tensor in edge])
        if key not in self._programs:
            record = partial(self._record, [member.masks for member in self.members])
            self._programs[key] = first.plan(edge, record, n_members=len(self.members))
        output = first.run(*self._programs[key], edge, encoded_target, weights)
        for member in self.members:
            member.clip()
        step_together([shortcuts.adam for shortcuts in self._shortcuts if shortcuts.adam])
        for member in self.members:
            member.ctx.count_step()
            member.ctx.fire("on_batch_end")
        return output

    def _fronts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        own_inputs = zip(*(tensor.chunk(len(self.members)) for tensor in inputs), strict=True)
        edges = []
        for shortcuts, own in zip(self._shortcuts, own_inputs, strict=True):
            with shortcuts.ctx.draws:
                edges.append(shortcuts.run_front(own))
        if any([part.shape for part in edge] != [part.shape for part in edges[0]] for edge in edges):
            raise ValueError("a layer's output size differs among the members")
        return [torch.cat(parts) for parts in zip(*edges, strict=True)]

    def _record(self, masks: Any, tape: Any, node: torch.fx.Node, *xs: Tensor) -> Any:
        return record_stacked(tape, masks, self._layers[node], *xs)


def shared_steps(updates: Sequence[Sequence[Update]]) -> int:
    """How many of an epoch's first steps have the same batch size for all members."""
    n_shared = min(map(len, updates))
    # Only a member's last batch can differ from its others.
    return n_shared - (len({own[n_shared - 1][0].shape for own in updates}) > 1)
