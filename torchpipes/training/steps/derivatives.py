"""The derivatives of the built-in losses by the network's output, before weighting and averaging."""

import torch
from torch import Tensor

from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.training import losses
from torchpipes.training.losses import LossFunction, TorchLoss

_MAX_CLASSES = 2048  # of the table that has each class's target


def derivative_of(loss: TorchLoss, task: Task) -> LossFunction | None:
    """A function of output and target that returns a new tensor, or None for a loss that needs autograd."""
    values, kind = loss.param_vals, type(loss)
    if kind is losses.SquaredError:
        return lambda output, target: output.sub(target).mul_(2)
    if kind is losses.AbsoluteError:
        return lambda output, target: output.sub(target).sign_()
    if kind is losses.Huber:
        return lambda output, target: output.sub(target).clamp_(-values.delta, values.delta)
    if kind is losses.Quantile:
        return lambda output, target: output.sub(target).sign_().mul_(0.5).add_(0.5 - values.quantile)
    if kind in (losses.CrossEntropy, losses.BinaryCrossEntropy):
        return _cross_entropy(task, values.label_smoothing)
    return None


def _cross_entropy(task: Task, smoothing: float) -> LossFunction | None:
    """The probabilities less the target's."""
    is_multiclass = isinstance(task, TaskClassif) and not task.is_binary

    def smoothed(shares: Tensor) -> Tensor:
        return shares * (1 - smoothing) + smoothing / (task.output_dim if is_multiclass else 2) if smoothing else shares

    if not is_multiclass:
        return lambda output, target: output.sigmoid().sub_(smoothed(target))
    if len(task.target_names) > 1:
        return lambda output, target: output.softmax(1).sub_(smoothed(target))
    if task.output_dim > _MAX_CLASSES:
        return None
    by_class = smoothed(torch.eye(task.output_dim, dtype=torch.float32, device="cpu"))
    return lambda output, target: output.softmax(1).sub_(by_class.index_select(0, target))
