"""The default step on a CPU. It is the plain step with the shortcuts that the network allows."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torchpipes.outputs.shape import aligned
from torchpipes.runtime.internals import change_count
from torchpipes.tape.masks import Masks
from torchpipes.training.batches import Update
from torchpipes.training.context import Context
from torchpipes.training.job import Batch
from torchpipes.training.steps.adam import step_together
from torchpipes.training.steps.plain import PlainStep
from torchpipes.training.steps.shortcuts import Shortcuts

_MAX_STEPS_AT_ONCE = 128  # whose rows are gathered, and whose loss is computed, in one call
_MAX_VALUES_AT_ONCE = 2**18
_MAX_STALE = 3  # steps in a row; recording anew for each costs more than autograd


class FastStep(PlainStep):
    """Takes the shortcuts at the start of an epoch.

    A user's callback may change anything. So with one, they are given up after each epoch, and checked
    after its calls within a step. A callback that only looks changes no bit of the result.
    """

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.description = "fast"
        self.masks = Masks()
        self._shortcuts: Shortcuts | None = None
        self._stale_in_a_row = 0
        settings, data = ctx.settings, ctx.plan.train
        is_simple = settings.accumulate == 1 and not settings.batch_sampler and settings.precision == "float32"
        self._gradient = ctx.plan.gradient if is_simple and not self._needs_closure else None
        per_row = sum(tensor.shape[1:].numel() for tensor in data.inputs) + ctx.plan.outputs_per_row
        per_batch = ctx.batches.batch_size * per_row
        self.steps_at_once = min(_MAX_VALUES_AT_ONCE // max(per_batch, 1) + 1, _MAX_STEPS_AT_ONCE)

    def begin_epoch(self, updates: Sequence[Update], keeps_outputs: bool) -> None:
        super().begin_epoch(updates, keeps_outputs)
        self.masks.restart([self.ctx.plan.job.seed, self.ctx.epoch])
        self._pending: list[tuple[Tensor, Tensor, Tensor | None]] = []  # outputs, targets and weights without a loss
        if self.ctx.loss_fn is not self.ctx.plan.loss_fn:
            self._stop_replaying()
        shortcuts = self._shortcuts or self.take_shortcuts()
        can_gather = shortcuts.replays and not self._is_watched and self.ctx.plan.train.stream is None
        self._feed = self._gathered(updates) if can_gather else None

    def __call__(self, update: Update) -> None:
        if self._feed is None:
            super().__call__(update)
            return
        self._last_rows = update[0]
        self._replay(*next(self._feed))
        self._update(update)
        self.ctx.fire("on_batch_end")

    def end_epoch(self) -> tuple[float, list[Tensor]]:
        if self._feed is not None and self._watched:
            self._show(self.ctx.plan.train.batch(self._last_rows))
        self._settle_losses()
        if self._watched:
            self.release()
        return super().end_epoch()

    def note(self, loss: Tensor, outputs: Tensor) -> None:
        """Count steps that a stack has taken towards the epoch. `outputs` has one batch for each."""
        self._losses.append((loss, outputs.shape[:2].numel()))
        if self._keeps_outputs:
            self._outputs.append(outputs.flatten(0, 1))

    def release(self) -> None:
        if self._shortcuts is not None:
            self._shortcuts.release()
        self._shortcuts = None

    def take_shortcuts(self, weight_buffer: Tensor | None = None) -> Shortcuts:
        """Look at the network anew. `weight_buffer` is where its weights go if it is in a stack."""
        self.release()
        self._shortcuts = Shortcuts(self.ctx, self.masks, self._gradient, weight_buffer)
        self.description = f"fast: {self._shortcuts.description}"
        return self._shortcuts

    def _batch(self, rows: Tensor) -> Batch:
        self._drawn = super()._batch(rows)
        return self._drawn

    def _learn_from(self, update: Update) -> None:
        batch = self._drawn
        if self._is_watched:
            self._follow_callbacks(batch)
        shortcuts = self._shortcuts or self.take_shortcuts()
        if self._gradient is None or not shortcuts.replays:
            self._settle_losses()
            super()._learn_from(update)
            return
        self._replay(batch.x, batch.y, self._gradient.encode(batch.y), batch.weights)
        self._show(batch)

    def _follow_callbacks(self, batch: Batch) -> None:
        is_stale = self._shortcuts is not None and self._shortcuts.are_stale()
        self._stale_in_a_row = (self._stale_in_a_row + 1) * is_stale
        has_other_targets = self.ctx.batch is not batch or change_count(batch.y) > 0
        if has_other_targets or self.ctx.loss_fn is not self.ctx.plan.loss_fn or self._stale_in_a_row > _MAX_STALE:
            self._stop_replaying()
        if is_stale:
            self.release()

    def _stop_replaying(self) -> None:
        if self._gradient is not None:
            self._gradient = None
            self.release()

    def _forward(self, batch: Batch) -> Any:
        with self._shortcuts.substitutes if self._shortcuts else nullcontext():
            return super()._forward(batch)

    def _update(self, update: Update) -> None:
        if "on_after_backward" in self._watched and self._shortcuts is not None and self._shortcuts.are_stale():
            self.release()
        super()._update(update)

    def _optimize(self) -> None:
        if self._shortcuts is None or self._shortcuts.adam is None:
            super()._optimize()
        else:
            step_together([self._shortcuts.adam])

    def _gathered(self, updates: Sequence[Update]) -> Iterator[tuple[Sequence[Tensor], Tensor, Tensor, Tensor | None]]:
        """The arguments of `_replay` for each update."""
        assert self._gradient is not None
        for start in range(0, len(updates), self.steps_at_once):
            parts = [update[0] for update in updates[start : start + self.steps_at_once]]
            batch, sizes = self.ctx.plan.train.batch(torch.cat(parts)), [rows.shape[0] for rows in parts]
            inputs = zip(*(tensor.split(sizes) for tensor in batch.x), strict=True)
            weights = repeat(None) if batch.weights is None else batch.weights.split(sizes)
            yield from zip(
                inputs, batch.y.split(sizes), self._gradient.encode(batch.y).split(sizes), weights, strict=False
            )

    def _replay(self, inputs: Sequence[Tensor], target: Tensor, encoded_target: Tensor, weights: Tensor | None) -> None:
        assert self._shortcuts is not None
        if len(self._pending) == self.steps_at_once:
            self._settle_losses()
        self._pending.append((self._shortcuts.replay(inputs, encoded_target, weights), target, weights))

    def _show(self, batch: Batch) -> None:
        """Let callbacks read the latest step, as under the plain one."""
        ctx = self.ctx
        ctx.batch, ctx.y_hats = batch, aligned(self._pending[-1][0], ctx.task_train)
        ctx.loss = ctx.plan.loss_of(ctx.loss_fn, ctx.y_hats, batch)

    def _settle_losses(self) -> None:
        """The gradients need no loss, so it is computed for many steps at once."""
        if not self._pending:
            return
        outputs, targets, weights = zip(*self._pending, strict=True)
        output, target = torch.cat(outputs), torch.cat(targets)
        batch = Batch((), target, None if weights[0] is None else torch.cat(weights), target[:0])
        self._losses.append((self.ctx.plan.loss_of(self.ctx.plan.loss_fn, output, batch), len(output)))
        self._outputs += [output] if self._keeps_outputs else []
        self._pending.clear()
