"""One update of the weights."""

import inspect

import torch

from torchpipes.training.batches import Update
from torchpipes.training.context import Context
from torchpipes.training.outputs import aligned


class PlainStep:
    """Forward, backward and the optimizer's step, as one would write them by hand."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._parameters = list(ctx.parameters.values())
        closure = inspect.signature(ctx.optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty  # as L-BFGS does

    def __call__(self, update: Update, outputs: list[torch.Tensor] | None) -> torch.Tensor:
        """Train on the rows of `update` and return their loss. Their outputs are added to `outputs`."""
        ctx = self._ctx
        ctx.batch = ctx.train.batch(update[0])
        ctx.fire("on_batch_begin")
        loss = ctx.loss = self._backward(update, outputs)
        ctx.fire("on_after_backward")
        self._clip()
        if self._needs_closure:
            ctx.optimizer.step(lambda: self._again(update))  # type: ignore[arg-type, return-value]
        else:
            ctx.optimizer.step()
        ctx.fire("on_batch_end")
        return loss

    def _backward(self, update: Update, outputs: list[torch.Tensor] | None) -> torch.Tensor:
        ctx = self._ctx
        for parameter in self._parameters:
            parameter.grad = None
        losses = []
        for number, rows in enumerate(update):
            # The first batch is the one that callbacks saw, and may have replaced.
            batch = ctx.batch = ctx.train.batch(rows) if number or ctx.batch is None else ctx.batch
            ctx.y_hats = aligned(ctx.network(*batch.x), ctx.task_train)
            loss = ctx.loss_of(ctx.y_hats, batch)
            if len(update) > 1:
                loss = loss * ctx.share_of(len(rows), sum(map(len, update)))
            if loss.requires_grad:  # not so while all weights are frozen
                loss.backward()
            losses.append(loss.detach())
            if outputs is not None:
                outputs.append(ctx.y_hat.detach())
        return losses[0] if len(losses) == 1 else torch.stack(losses).sum()

    def _again(self, update: Update) -> torch.Tensor:
        if len(update) > 1:
            self._ctx.batch = None
        loss = self._backward(update, None)
        self._clip()
        return loss

    def _clip(self) -> None:
        settings = self._ctx.settings
        if settings.clip_value is not None:
            torch.nn.utils.clip_grad_value_(self._parameters, settings.clip_value)
        if settings.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, settings.clip_norm)
