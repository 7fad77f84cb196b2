"""Networks whose output is `(batch, k, outputs)`: one for each member of an ensemble."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskMultilabel
from torchpipes.outputs.losses import LossFunction, Takes, TorchLoss


def pooled(output: torch.Tensor, task: Task, takes: str | None) -> torch.Tensor:
    """The one output that stands for the mean of the members' probabilities, rates or values."""
    if isinstance(task, TaskClassif) and not task.is_binary:
        return output.log_softmax(2).logsumexp(1) - math.log(output.shape[1])
    if isinstance(task, TaskClassif | TaskMultilabel):
        return F.logsigmoid(output).logsumexp(1) - F.logsigmoid(-output).logsumexp(1)
    return output.logsumexp(1) - math.log(output.shape[1]) if takes == "log_rates" else output.mean(1)


class MemberLoss(TorchLoss):
    """A loss as the mean over `k` members. A learner puts it around the loss of such a network."""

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
        return _OverMembers(self.inner.generate(task, per_row), task.schema(), self.takes, self.sums_rows)

    def _default_id(self) -> str:
        return self.inner.id


class _OverMembers(torch.nn.Module):
    """Without gradients, as in validation, it is the loss of the joint prediction: members overfit long before that."""

    def __init__(self, function: LossFunction, task: Task, takes: Takes | None, sums_rows: bool) -> None:
        super().__init__()
        self.function, self._task, self._takes, self._sums_rows = function, task, takes, sums_rows

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.function(pooled(output, self._task, self._takes), target)
        k = output.shape[1]
        loss = self.function(output.flatten(0, 1), target.repeat_interleave(k, dim=0))
        if not isinstance(loss, torch.Tensor):  # the trial pass reports it
            return loss
        if loss.ndim:
            return loss.unflatten(0, (len(output), k)).mean(1)
        return loss / k if self._sums_rows else loss
