"""The steps of several fits as those of one model with a member axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchpipes.training.batches import Update
from torchpipes.training.steps.adam import flat_size, step_together
from torchpipes.training.steps.fast import FastStep
from torchpipes.training.steps.program import Program
from torchpipes.training.steps.stack_rules import record_stacked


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

    def train(self, updates: Sequence[Sequence[Update]]) -> None:
        """Take these steps, as many for each member and with batches of equal sizes."""
        sizes = [update[0].shape[0] for update in updates[0]]
        at_once, start = max(self.members[0].steps_at_once // 4, 1), 0
        while start < len(sizes):
            ends = range(start + 1, min(start + at_once, len(sizes)))
            stop = next((end for end in ends if sizes[end] != sizes[start]), ends.stop)
            self._train_on([torch.cat([update[0] for update in own[start:stop]]) for own in updates], stop - start)
            start = stop

    def _train_on(self, rows: Sequence[Tensor], n_steps: int) -> None:
        batches = [member.ctx.train.batch(own) for member, own in zip(self.members, rows, strict=True)]

        def by_step(tensors: Sequence[Any]) -> Tensor:
            return torch.cat([tensor.unflatten(0, (n_steps, -1)) for tensor in tensors], dim=1)

        inputs = zip(*map(by_step, zip(*(batch.x for batch in batches), strict=True)), strict=True)
        targets = by_step([batch.y for batch in batches])
        goals = self._shortcuts[0].derivative.goal(targets)
        weights = [None] * n_steps if batches[0].weights is None else by_step([batch.weights for batch in batches])
        outputs = torch.stack([self._step(*given) for given in zip(inputs, goals, weights, strict=True)])
        for member, batch, output in zip(self.members, batches, outputs.chunk(len(self.members), dim=1), strict=True):
            member.note(output.flatten(0, 1), batch)

    def _step(self, inputs: Sequence[Tensor], goal: Tensor, weights: Tensor | None) -> Tensor:
        first = self._shortcuts[0]
        edge = self._fronts(inputs) if first.division.has_front else first.division.front(*inputs)
        key = tuple([(tensor.shape, tensor.requires_grad) for tensor in edge])
        if key not in self._programs:
            record = partial(self._record, [member.masks for member in self.members])
            self._programs[key] = first.plan(edge, record, n_members=len(self.members))
        output = first.run(*self._programs[key], edge, goal, weights)
        for member in self.members:
            member.clip()
        step_together([shortcuts.adam for shortcuts in self._shortcuts if shortcuts.adam])
        for member in self.members:
            member.ctx.count_step()
            member.ctx.fire("on_batch_end")
        return output

    def _fronts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        own_inputs = zip(*(tensor.chunk(len(self.members)) for tensor in inputs), strict=True)
        edges = [shortcuts.run_front(own) for shortcuts, own in zip(self._shortcuts, own_inputs, strict=True)]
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
