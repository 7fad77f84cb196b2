"""Networks whose output is `(batch, k, outputs)`: one for each member of an ensemble."""

from typing import Any

import torch

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.outputs.loss import Gradient, LossFunction, Takes, TorchLoss
from torchpipes.outputs.output import Output


class MemberLoss(TorchLoss):
    """A loss as the mean over `k` members. The model op puts it around the loss of such a network."""

    class Config(params.Params):
        loss: TorchLoss
        k: int

    @property
    def param_vals(self) -> params.ParamVals:
        return self.inner.param_vals

    @property
    def inner(self) -> TorchLoss:
        loss: TorchLoss = self.config.loss
        return loss

    @property
    def sums_rows(self) -> bool:
        return self.inner.sums_rows

    @property
    def takes(self) -> Takes | None:
        return self.inner.takes

    def row_weights(self, task: Task, training_task: Task) -> Array | None:
        return self.inner.row_weights(task, training_task)

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        return _OverMembers(self.inner.generate(task, per_row), task.output, self.sums_rows)

    def gradient(self, task: Task) -> Gradient | None:
        if (one := self.inner.gradient(task)) is None:
            return None
        return one._replace(of=lambda output, target: one.of(output, target.unsqueeze(1)), n_members=self.config.k)

    def output_for(self, task: Task) -> Output | None:
        return self.inner.output_for(task)

    def _default_id(self) -> str:
        return self.inner.id


class _OverMembers(torch.nn.Module):
    """Without gradients, as in validation, it is the loss of the joint prediction: members overfit long before that."""

    def __init__(self, function: LossFunction, output: Output, sums_rows: bool) -> None:
        super().__init__()
        self.function, self._output, self._sums_rows = function, output, sums_rows

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.function(self._output.pooled(output), target)
        k = output.shape[1]
        loss = self.function(output.flatten(0, 1), target.repeat_interleave(k, dim=0))
        if not isinstance(loss, torch.Tensor):  # the trial pass reports it
            return loss
        if loss.ndim:
            return loss.unflatten(0, (len(output), k)).mean(1)
        return loss / k if self._sums_rows else loss


def of_one_member(loss: TorchLoss) -> TorchLoss:
    """The loss without any `MemberLoss` around it."""
    return loss.inner if isinstance(loss, MemberLoss) else loss
