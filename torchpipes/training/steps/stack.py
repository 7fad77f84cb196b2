"""The steps of several fits as those of one model with an axis for the fits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipes.tape.program import Program
from torchpipes.training.batches import Update
from torchpipes.training.job import Examples
from torchpipes.training.steps.adam import flat_size, step_together
from torchpipes.training.steps.fast import FastStep


class Stack:
    """The fits' tails run as one. Their fronts run one by one, so any layer works.

    Each fit's weights are one row of a common buffer. So it stays an ordinary fit, which can validate
    by itself, and take alone those last steps of an epoch that the others lack.
    """

    def __init__(self, fits: Sequence[FastStep]) -> None:
        self.fits = list(fits)
        rows = torch.zeros(len(fits), flat_size(fits[0].ctx.plan.parameters.values()), dtype=torch.float32)
        self._shortcuts = [fit.take_shortcuts(row) for fit, row in zip(fits, rows, strict=True)]
        self._programs: dict[Any, tuple[Program, Tensor]] = {}
        ctx, parts = fits[0].ctx, [fit.ctx.plan.train for fit in fits]
        self._row_losses = ctx.plan.job.loss.generate(ctx.task_train, per_row=True)
        self._first_rows = torch.tensor([0, *map(len, parts[:-1])]).cumsum(0).unsqueeze(1)
        self._examples = Examples(
            ctx.task_train,
            tuple(map(torch.cat, zip(*(part.inputs for part in parts), strict=True))),
            torch.cat([part.target for part in parts]),
            None if parts[0].weights is None else torch.cat([part.weights for part in parts]),  # type: ignore[misc]
        )

    def train(self, updates: Sequence[Sequence[Update]]) -> None:
        """Take these steps, as many for each fit and with batches of equal sizes."""
        sizes = [update[0].shape[0] for update in updates[0]]
        at_once, start = max(self.fits[0].steps_at_once // 4, 1), 0
        while start < len(sizes):
            ends = range(start + 1, min(start + at_once, len(sizes)))
            stop = next((end for end in ends if sizes[end] != sizes[start]), ends.stop)
            self._train_on(torch.stack([own[step][0] for step in range(start, stop) for own in updates]))
            start = stop

    def _train_on(self, rows: Tensor) -> None:
        """`rows` has a batch for each fit of the first step, then for each of the second, and so on."""
        n_fits, batch_size = len(self.fits), rows.shape[1]
        by_fit = (-1, n_fits, batch_size)
        batch = self._examples.batch((rows.view(by_fit) + self._first_rows).flatten())

        def by_step(tensor: Tensor) -> Sequence[Tensor]:
            return torch.split(tensor, n_fits * batch_size)

        inputs = zip(*map(by_step, batch.x), strict=True)
        encoded_targets = by_step(self._shortcuts[0].gradient.encode(batch.y))
        weights = [None] * len(encoded_targets) if batch.weights is None else by_step(batch.weights)
        output = torch.cat([self._step(*given) for given in zip(inputs, encoded_targets, weights, strict=True)])
        terms = self._row_losses(output, batch.y).view(len(output), -1)
        terms = (terms if batch.weights is None else terms * batch.weights).unflatten(0, by_fit)
        losses = terms.sum((0, 2, 3)) * self.fits[0].ctx.plan.share_of(1, terms.numel() // n_fits)
        for fit, loss, own in zip(self.fits, losses, output.unflatten(0, by_fit).unbind(1), strict=True):
            fit.note(loss, own)

    def _step(self, inputs: Sequence[Tensor], encoded_target: Tensor, weights: Tensor | None) -> Tensor:
        first = self._shortcuts[0]
        tail_inputs = self._fronts(inputs) if first.split.has_front else first.split.front(*inputs)
        key = tuple([(tensor.shape, tensor.requires_grad) for tensor in tail_inputs])
        if key not in self._programs:
            self._programs[key] = first.program_for(tail_inputs, self._shortcuts[1:])
        output = first.run(*self._programs[key], tail_inputs, encoded_target, weights)
        for fit in self.fits:
            fit.clip()
        step_together([shortcuts.adam for shortcuts in self._shortcuts if shortcuts.adam])
        for fit in self.fits:
            fit.ctx.count_step()
            fit.ctx.fire("on_batch_end")
        return output

    def _fronts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        own_inputs = zip(*(tensor.chunk(len(self.fits)) for tensor in inputs), strict=True)
        by_fit = []
        for shortcuts, own in zip(self._shortcuts, own_inputs, strict=True):
            with shortcuts.ctx.draws:
                by_fit.append(shortcuts.run_front(own))
        if any([part.shape for part in tail_inputs] != [part.shape for part in by_fit[0]] for tail_inputs in by_fit):
            raise ValueError("a layer's output size differs among the fits")
        return [torch.cat(parts) for parts in zip(*by_fit, strict=True)]


def shared_steps(updates: Sequence[Sequence[Update]]) -> int:
    """How many of an epoch's first steps have the same batch size for all fits."""
    n_shared = min(map(len, updates))
    # Only a fit's last batch can differ from its others.
    return n_shared - (len({own[n_shared - 1][0].shape for own in updates}) > 1)
