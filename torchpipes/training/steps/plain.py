"""The plain step, which the others build on."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from torchpipes.origins import is_users_code
from torchpipes.outputs.shape import aligned
from torchpipes.params.signature import signature_of
from torchpipes.runtime.internals import is_step_customised, without_function_modes
from torchpipes.training.batches import Update
from torchpipes.training.callback import STEP_STAGES
from torchpipes.training.context import Context
from torchpipes.training.job import Batch


class PlainStep:
    """Forward, backward and the optimizer's step, as one would write them by hand."""

    def __init__(self, ctx: Context, reason: str = "") -> None:
        self.description = f"plain: {reason}" if reason else "plain"
        self.ctx = ctx
        self._network: Callable[..., Any] = torch.compile(ctx.network) if ctx.settings.compile else ctx.network
        self._watched = ctx.watched_stages()
        self._is_watched = bool(self._watched & STEP_STAGES)
        self._weights = ctx.weights()
        self._clips = ctx.settings.clip_value is not None or ctx.settings.clip_norm is not None
        self._needs_closure = needs_closure(ctx.optimizer)

    def begin_epoch(self, updates: Sequence[Update], keeps_outputs: bool) -> None:
        """Prepare for an epoch's updates."""
        if self._watched:
            self._weights = self.ctx.weights()
        self.ctx.plan.train.announce((self._own(rows) for update in updates for rows in update), self.ctx.epoch)
        self._losses: list[tuple[torch.Tensor, int]] = []
        self._outputs: list[torch.Tensor] = []
        self._keeps_outputs = keeps_outputs

    def __call__(self, update: Update) -> None:
        """Train on the rows of one update."""
        ctx = self.ctx
        ctx.batch = self._batch(update[0])
        ctx.fire("on_batch_begin")
        if self._is_watched:
            self._weights = ctx.weights()
        self._learn_from(update)
        ctx.fire("on_after_backward")
        self._update(update)
        ctx.fire("on_batch_end")

    def end_epoch(self) -> tuple[float, list[torch.Tensor]]:
        """The epoch's loss, and the outputs for its rows if they were to be kept."""
        return self.ctx.plan.overall_loss(self._losses), self._outputs

    def release(self) -> None:
        """Leave the network and the optimizer as ordinary ones."""

    def _own(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows of a batch that this process trains on."""
        return rows

    def _batch(self, rows: torch.Tensor) -> Batch:
        return self.ctx.plan.train.batch(rows)

    def _learn_from(self, update: Update) -> None:
        self.ctx.loss = self._backward(update, self._keeps_outputs)
        self._losses.append((self.ctx.loss, sum([rows.shape[0] for rows in update])))

    def _backward(self, update: Update, keeps_outputs: bool) -> torch.Tensor:
        ctx = self.ctx
        for weight in self._weights:
            weight.grad = None
        losses = []
        for number, rows in enumerate(update):
            # The first batch is the one that callbacks saw, and may have replaced.
            batch = ctx.batch = self._batch(rows) if number or ctx.batch is None else ctx.batch
            ctx.y_hats = aligned(self._forward(batch), ctx.task_train)
            loss = self._scaled(ctx.plan.loss_of(ctx.loss_fn, ctx.y_hats, batch), rows, update)
            if loss.requires_grad:  # not so while all weights are frozen
                loss.backward()
            losses.append(loss.detach())
            if keeps_outputs:
                self._outputs.append(ctx.y_hat.detach())
        return losses[0] if len(losses) == 1 else torch.stack(losses).sum()

    def _forward(self, batch: Batch) -> Any:
        if self.ctx.settings.precision == "float32":
            return self._network(*batch.x)
        with torch.autocast(self.ctx.device.type, torch.bfloat16):
            output = self._network(*batch.x)
        return output.float() if isinstance(output, torch.Tensor) else output

    def _scaled(self, loss: torch.Tensor, rows: torch.Tensor, update: Update) -> torch.Tensor:
        """A batch's loss as its part of the update's."""
        return loss if len(update) == 1 else loss * self.ctx.plan.share_of(len(rows), sum(map(len, update)))

    def _update(self, update: Update) -> None:
        self.clip()
        if self._needs_closure:
            self.ctx.optimizer.step(lambda: self._again(update))  # type: ignore[arg-type, return-value]
        else:
            self._optimize()

    def _optimize(self) -> None:
        optimizer = self.ctx.optimizer
        may_draw = is_users_code(optimizer) or is_step_customised(optimizer)
        with nullcontext() if may_draw else without_function_modes():
            optimizer.step()

    def _again(self, update: Update) -> torch.Tensor:
        if len(update) > 1:
            self.ctx.batch = None
        loss = self._backward(update, keeps_outputs=False)
        self.clip()
        return loss

    def clip(self) -> None:
        """Limit the gradients, if that is asked for."""
        if not self._clips:
            return
        settings = self.ctx.settings
        if settings.clip_value is not None:
            torch.nn.utils.clip_grad_value_(self._weights, settings.clip_value)
        if settings.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._weights, settings.clip_norm)


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer evaluates the loss itself, as L-BFGS does."""
    closure = signature_of(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
