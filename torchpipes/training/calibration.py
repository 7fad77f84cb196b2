"""Calibration: a factor and intercepts on the logits, for one network or for the mean of several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchpipes.data.column import Array
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.params import ParamVals
from torchpipes.training.losses import CrossEntropy, TorchLoss
from torchpipes.training.members import MemberLoss

_MAX_VALUES = 2**19
_MAX_ROWS_TO_PREDICT = 2**14
_SPREAD_OF_A_CLASS = 0.2  # the prior's, for a class's own intercept; with more, a few rows a class give noise


@dataclass(frozen=True, eq=False)
class Calibration:
    """`factor * logits + intercepts`, with an intercept for each output of the network."""

    factor: float
    intercepts: torch.Tensor

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.add(self.intercepts, logits, alpha=self.factor)

    def prediction(self, like: Prediction, logits: Array) -> Prediction:
        """The calibrated prediction for the rows of another. It overwrites `logits`."""
        return like.with_logits(torch.from_numpy(logits).mul_(self.factor).add_(self.intercepts).numpy())


class Calibrator:
    """Finds calibrations for fits on `task`. They keep any tilt that the user's loss or sampler gave to the classes."""

    def __init__(self, task: Task, loss: TorchLoss, settings: ParamVals) -> None:
        self._task, self._loss = task, loss.inner if isinstance(loss, MemberLoss) else loss
        self._has_softmax = isinstance(task, TaskClassif) and not task.is_binary
        self._may_shift = isinstance(self._loss, CrossEntropy) and not (settings.sampler or settings.batch_sampler)

    def for_network(self, held_out: Prediction) -> Calibration:
        """The one with the least log loss on rows that the network did not train on."""
        rows = at_most(_MAX_VALUES // self._task.output_dim, len(held_out))
        sample = held_out.with_values(held_out.task.take(rows), held_out.values[rows])
        target, weights = sample.task.encode_target().numpy(), self._weights(sample.task)
        if target.ndim == 1:  # weighted to the true classes' shares, or intercepts would learn the sample's
            weights *= (self._shares(self._task) / self._shares(sample.task))[target]
            target = target[:, None] == np.arange(self._task.output_dim)
        return self._least_log_loss(sample.logits(), target.astype(float), weights)

    def for_mean_of(self, members: Sequence[Callable[[Task], Prediction]]) -> Calibration:
        """For the mean of calibrated members' logits, of which no row was held out from all.

        Averaging narrows the logits and lowers a rare class's probability. This restores the members' spread and mean.
        """
        n_rows = min(_MAX_VALUES // self._task.output_dim, _MAX_ROWS_TO_PREDICT)
        sample = self._task.take(at_most(n_rows, self._task.nrow))
        sizes = self._shares(self._task) if self._has_softmax else None
        sums = np.zeros((3, sample.nrow, sample.output_dim))
        for predict in members:
            logits = predict(sample).logits().astype(float)
            probabilities = self._probabilities(logits)
            if self._has_softmax:
                logits -= np.average(logits, 1, sizes)[:, None]
            sums += logits, logits**2, probabilities
        logits, squares, probabilities = np.nan_to_num(sums / len(members))
        of_mean, around_mean = (
            np.average(one, weights=sizes) for one in (logits.var(0), (squares - logits**2).mean(0))
        )
        factor = np.sqrt(np.clip(1 + around_mean / of_mean, 1, len(members))) if of_mean else 1.0
        return self._least_log_loss(logits, probabilities, self._weights(sample), float(factor))

    def _weights(self, rows: Task) -> Array:
        weights = self._loss.row_weights(rows, self._task)
        return np.ones(rows.nrow) if weights is None or not weights.any() else weights / weights.mean()

    def _shares(self, rows: Task) -> Array:
        """The base rate of each output's class or label, never quite 0 or 1."""
        target, weights = rows.encode_target().numpy(), self._weights(rows)
        totals = np.bincount(target, weights, rows.output_dim) if target.ndim == 1 else weights @ target
        return np.asarray((totals + 0.1) / (rows.nrow + 0.2))

    def _probabilities(self, logits: Array) -> Array:
        output = torch.from_numpy(logits)
        return (output.softmax(1) if self._has_softmax else output.sigmoid()).numpy()

    def _least_log_loss(self, logits: Array, target: Array, weights: Array, factor: float | None = None) -> Calibration:
        """The factor works on the distance from the classes' base rates, and a second one on the base rates."""
        from scipy.optimize import minimize
        from scipy.special import log_expit, log_softmax

        shares = self._shares(self._task)
        base = np.log(shares / (shares.mean() if self._has_softmax else 1 - shares)) * self._may_shift
        distances = (factor or 1) * (np.nan_to_num(logits) - base)
        # Normal priors around no change, since a few rows that are all right would ask for certainty.
        spreads = np.array([factor is None, 1, *[_SPREAD_OF_A_CLASS * self._may_shift] * len(base)])

        def loss_and_gradient(standardised: Array) -> tuple[float, Array]:
            log_factor, more_base, own = np.split(standardised * spreads, [1, 2])
            scaled = np.exp(log_factor) * distances
            output = scaled + (1 + more_base) * base + own
            logarithms = log_softmax(output, axis=1) if self._has_softmax else log_expit(output)
            losses = -target * logarithms if self._has_softmax else (1 - target) * output - logarithms
            errors = np.exp(logarithms) - target
            by_class = weights @ errors
            gradient = np.array([(weights @ (errors * scaled)).sum(), by_class @ base, *by_class])
            return (weights @ losses).sum() + standardised @ standardised / 2, gradient * spreads + standardised

        bounds = [(-4, 4)] + [(None, None)] * (len(spreads) - 1)
        best = minimize(loss_and_gradient, 0 * spreads, jac=True, method="L-BFGS-B", bounds=bounds).x * spreads
        factor = (factor or 1) * float(np.exp(best[0]))
        return Calibration(factor, torch.tensor((1 + best[1] - factor) * base + best[2:], dtype=torch.float32))
