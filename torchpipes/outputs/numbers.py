"""Outputs that predict numbers, and the losses on them."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor

from torchpipes import params
from torchpipes.data.prediction import Prediction, PredictionRegr
from torchpipes.data.task import Task
from torchpipes.outputs.loss import BuiltinLoss, Gradient, LossFunction, ReducedParams
from torchpipes.outputs.onnx import OnnxGraph, Ports
from torchpipes.outputs.output import Output
from torchpipes.registry.lookups import mlr3torch_losses, output_kinds


@output_kinds.builtin
class Numbers(Output):
    """One value for each target. The target may be standardised for training."""

    default_id, default_loss = "numbers", "mse"

    def width(self, task: Task) -> int:
        return len(task.target_names)

    def prediction(self, task: Task, output: Tensor) -> Prediction:
        return PredictionRegr(task, output.double().numpy())

    def to_onnx(self, graph: OnnxGraph, task: Task, values: str, threshold: float | None) -> Ports:
        graph.node("Identity", values, name="response")
        is_usual = task.output_dim == len(task.target_names)  # a wider output may keep any number of its values
        return {"response": (np.float64, [task.output_dim if is_usual else None])}


@output_kinds.builtin
class LogRates(Numbers):
    """The logarithm of each target's mean."""

    default_id = "log_rates"

    def pooled(self, outputs: Tensor) -> Tensor:
        return outputs.logsumexp(1) - math.log(outputs.shape[1])

    def decoded(self, output: Tensor) -> Tensor:
        return output.double().exp()


class _OnErrors(BuiltinLoss):
    """A loss that depends only on `output - target`, and so suits a standardised target too."""

    task_types = ("regr",)
    takes = "any_units"
    function: ClassVar[Callable[..., Tensor]]

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        return partial(type(self).function, **{**self.param_vals, "reduction": self.reduction(per_row)})

    def gradient(self, task: Task) -> Gradient | None:
        if not {"function", "_derivative"} <= vars(type(self)).keys():  # a subclass may have changed one of them
            return None
        return Gradient(lambda output, target: self._derivative(output.sub(target)), stacks=True)

    def _derivative(self, errors: Tensor) -> Tensor:
        """It may overwrite `errors`."""
        raise NotImplementedError


@mlr3torch_losses.builtin
class SquaredError(_OnErrors):
    """The squared error."""

    default_id = "mse"
    function = F.mse_loss

    def _derivative(self, errors: Tensor) -> Tensor:
        return errors.mul_(2)


@mlr3torch_losses.builtin
class AbsoluteError(_OnErrors):
    """The absolute error."""

    default_id = "l1"
    function = F.l1_loss

    def _derivative(self, errors: Tensor) -> Tensor:
        return errors.sign_()


@mlr3torch_losses.builtin
class Huber(_OnErrors):
    """Squared up to `delta` and absolute beyond, in the units of the scaled target."""

    default_id = "huber"
    function = F.huber_loss

    class Params(ReducedParams):
        delta: pydantic.PositiveFloat = 1.0

    def _derivative(self, errors: Tensor) -> Tensor:
        return errors.clamp_(-self.param_vals.delta, self.param_vals.delta)


def _pinball(output: Tensor, target: Tensor, quantile: float, reduction: str) -> Tensor:
    shortfall = target - output
    losses = torch.maximum(quantile * shortfall, (quantile - 1) * shortfall)
    return {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](losses)  # type: ignore[operator, no-any-return]


@mlr3torch_losses.builtin
class Quantile(_OnErrors):
    """The pinball loss, under which the network predicts a quantile of the target."""

    default_id = "quantile"
    function = _pinball

    class Params(ReducedParams):
        quantile: params.Fraction = 0.5

    def _derivative(self, errors: Tensor) -> Tensor:
        return errors.sign_().mul_(0.5).add_(0.5 - self.param_vals.quantile)
