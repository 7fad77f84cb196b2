"""The derivatives of the built-in losses by the network's output, before weighting and averaging."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.outputs import losses
from torchpipes.outputs.losses import TorchLoss
from torchpipes.outputs.members import MemberLoss

_MAX_CLASSES = 1024  # beyond, a row of probabilities for each target costs more than autograd


class Derivative(NamedTuple):
    """`slope(output, goal(target))`, which returns a new tensor. `goal` can be applied to many batches at once."""

    slope: Callable[[Tensor, Tensor], Tensor]
    goal: Callable[[Tensor], Tensor] = lambda target: target
    has_one_term_a_row: bool = False
    k: int = 1  # members along axis 1 of the output


def derivative_of(loss: TorchLoss, task: Task) -> Derivative | None:
    """None for a loss that needs autograd."""
    if isinstance(loss, MemberLoss):
        return _over_members(derivative_of(loss.inner, task), loss.config.k)
    values, kind = loss.param_vals, type(loss)
    if kind is losses.SquaredError:
        return Derivative(lambda output, goal: output.sub(goal).mul_(2))
    if kind is losses.AbsoluteError:
        return Derivative(lambda output, goal: output.sub(goal).sign_())
    if kind is losses.Huber:
        return Derivative(lambda output, goal: output.sub(goal).clamp_(-values.delta, values.delta))
    if kind is losses.Quantile:
        return Derivative(lambda output, goal: output.sub(goal).sign_().mul_(0.5).add_(0.5 - values.quantile))
    if kind in (losses.CrossEntropy, losses.BinaryCrossEntropy) and task.output_dim <= _MAX_CLASSES:
        return _cross_entropy(task, values.label_smoothing)
    return None


def _over_members(one: Derivative | None, k: int) -> Derivative | None:
    return one and one._replace(slope=lambda output, goal: one.slope(output, goal.unsqueeze(1)), k=k)


def _cross_entropy(task: Task, smoothing: float) -> Derivative:
    """The probabilities less the target's."""
    is_multiclass = isinstance(task, TaskClassif) and not task.is_binary

    def probabilities(target: Tensor) -> Tensor:
        shares = target if target.is_floating_point() else torch.nn.functional.one_hot(target, task.output_dim).float()
        return shares * (1 - smoothing) + smoothing / (task.output_dim if is_multiclass else 2) if smoothing else shares

    if is_multiclass:
        return Derivative(lambda output, goal: output.softmax(-1).sub_(goal), probabilities, has_one_term_a_row=True)
    return Derivative(lambda output, goal: output.sigmoid().sub_(goal), probabilities)
