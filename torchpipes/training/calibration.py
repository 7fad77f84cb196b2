"""Calibration: a factor and intercepts on the logits, fitted to predictions for held-out rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from torchpipes.data.column import Array
from torchpipes.data.prediction import Prediction, ProbabilisticPrediction
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.params import ParamVals
from torchpipes.training.losses import CrossEntropy, TorchLoss
from torchpipes.training.members import MemberLoss

_MAX_VALUES = 2**19
_SPREAD_OF_A_CLASS = 0.2  # the prior's, for a class's own intercept; with more, a few rows a class give noise


@dataclass(frozen=True, eq=False)
class Calibration:
    """`factor * logits + intercepts`, with an intercept for each output of the network."""

    factor: float
    intercepts: torch.Tensor

    @classmethod
    def fitted(cls, held_out: Prediction, task: Task, loss: TorchLoss, settings: ParamVals) -> Calibration:
        """The one with the least log loss, for a fit on `task`. It keeps any tilt that the user gave to the classes."""
        assert isinstance(held_out, ProbabilisticPrediction)
        loss = loss.inner if isinstance(loss, MemberLoss) else loss
        weights = loss.row_weights(held_out.task, task)
        weights = np.ones(len(held_out)) if weights is None or not weights.any() else weights / weights.mean()
        rows = at_most(_MAX_VALUES // held_out.values.shape[1], len(held_out))
        sample = held_out.with_values(held_out.task.take(rows), held_out.values[rows])
        may_shift = isinstance(loss, CrossEntropy) and settings.sampler is None and settings.batch_sampler is None
        factor, intercepts = _least_log_loss(sample, weights[rows], may_shift)
        return cls(factor, torch.tensor(intercepts, dtype=torch.float32))

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.add(self.intercepts, logits, alpha=self.factor)

    def applied_to(self, prediction: ProbabilisticPrediction) -> ProbabilisticPrediction:
        """What the prediction would have been with this calibration."""
        logits = torch.from_numpy(prediction.logits()).mul_(self.factor).add_(self.intercepts)
        return prediction.with_logits(logits.numpy())


def _least_log_loss(sample: ProbabilisticPrediction, weights: Array, may_shift: bool) -> tuple[float, Array]:
    """The factor works on the distance from the classes' base rates, and a second one on the base rates."""
    from scipy.optimize import minimize
    from scipy.special import expit, log_expit, log_softmax

    logits, target = np.nan_to_num(sample.logits()), sample.task.encode_target().numpy()
    has_rivals = isinstance(sample.task, TaskClassif) and not sample.task.is_binary
    if target.ndim == 1:
        target = target[:, None] == np.arange(logits.shape[1])
    totals = weights @ target + 0.5
    base = np.log(totals / (totals.mean() if has_rivals else weights.sum() + 1 - totals)) * may_shift
    logits -= base
    # Normal priors around no change, since a few rows that are all right would ask for certainty.
    spreads = np.array([1, 1, *[_SPREAD_OF_A_CLASS * may_shift] * len(base)])

    def loss_and_gradient(standardised: Array) -> tuple[float, Array]:
        log_factor, more_base, own = np.split(standardised * spreads, [1, 2])
        scaled = np.exp(log_factor) * logits
        output = scaled + (1 + more_base) * base + own
        if has_rivals:
            logarithms = log_softmax(output, axis=1)
            losses, errors = -target.astype(float) * logarithms, np.exp(logarithms) - target
        else:
            losses, errors = (1.0 - target) * output - log_expit(output), expit(output) - target
        by_class = weights @ errors
        gradient = np.array([(weights @ (errors * scaled)).sum(), by_class @ base, *by_class])
        return (weights @ losses).sum() + standardised @ standardised / 2, gradient * spreads + standardised

    bounds = [(-3, 3)] + [(None, None)] * (len(spreads) - 1)
    best = minimize(loss_and_gradient, np.zeros(len(spreads)), jac=True, method="L-BFGS-B", bounds=bounds).x * spreads
    factor = float(np.exp(best[0]))
    return factor, (1 + best[1] - factor) * base + best[2:]
