"""Calibration: a factor and intercepts on the logits, for one network or for the mean of several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchpipes.data.arrays import Array
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.outputs.classes import logits_for
from torchpipes.outputs.cross_entropy import CrossEntropy
from torchpipes.outputs.loss import TorchLoss
from torchpipes.outputs.members import of_one_member
from torchpipes.outputs.onnx import OnnxGraph
from torchpipes.params import ParamVals

_MAX_VALUES = 2**19
_MAX_ROWS_TO_PREDICT = 2**14
_MAX_SHARPENING = 1.5  # members that disagree more do so far out in the tails, where it matters little
_SPREAD_OF_A_CLASS = 0.2  # the prior's, for a class's own intercept; with more, a few rows a class give noise


@dataclass(frozen=True, eq=False)
class Calibration:
    """`factor * logits + intercepts`, with an intercept for each output of the network."""

    factor: float
    intercepts: torch.Tensor

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.add(self.intercepts, logits, alpha=self.factor)

    def apply(self, prediction: Prediction) -> None:
        """Calibrate a prediction in place. Each step frees the last one's matrix, which may be large."""
        prediction.values = logits_for(prediction.task).logits_of(prediction)
        prediction.values = self(torch.from_numpy(prediction.values)).numpy()
        prediction.values = prediction.task.prediction(torch.from_numpy(prediction.values)).values

    def to_onnx(self, graph: OnnxGraph, values: str, task: Task) -> str:
        """`apply` as ONNX nodes."""

        def calibrate(logits: str, takes_intercept: Any = 1) -> str:
            intercepts = takes_intercept * self.intercepts.double().numpy()
            return graph.node("Add", graph.node("Mul", logits, self.factor), intercepts)

        return logits_for(task).calibrated_onnx(graph, task, values, calibrate)


class Calibrator:
    """Finds calibrations for fits on `task`. They keep any tilt that the user's loss or sampler gave to the classes."""

    def __init__(self, task: Task, loss: TorchLoss, settings: ParamVals) -> None:
        self._task, self._loss = task, of_one_member(loss)
        self._output = logits_for(task)
        self._may_shift = isinstance(self._loss, CrossEntropy) and not (settings.sampler or settings.batch_sampler)
        self._base_rates = self._shares(task)

    def sample_of(self, prediction: Prediction) -> Prediction:
        """As many of its rows as a calibration needs."""
        rows = at_most(_MAX_VALUES // self._task.output_dim, len(prediction))
        return prediction.with_values(prediction.task.take(rows), prediction.values[rows])

    def for_network(self, *held_out: Prediction) -> Calibration:
        """The one with the least log loss on rows that the network did not train on, in the mean over predictions."""
        logits, targets, weights = map(np.concatenate, zip(*map(self._examples, held_out), strict=True))
        return self._least_log_loss(logits, targets, weights / len(held_out))

    def for_mean_of(self, members: Sequence[Callable[[Task], Prediction]]) -> Calibration:
        """For the mean of calibrated members' probabilities, which no held-out row can test.

        A member is calibrated for its own noise, which the mean lacks. So the factor is the members' variance of
        logits over that of their mean, and the intercepts keep each class's mean probability.
        """
        n_rows = min(_MAX_VALUES // self._task.output_dim, _MAX_ROWS_TO_PREDICT)
        sample = self._task.take(at_most(n_rows, self._task.nrow))
        mean, mean_square = np.zeros((2, sample.nrow, sample.output_dim))
        total_probabilities = 0
        for predict in members:
            prediction = predict(sample)
            logits = np.nan_to_num(self._output.logits_of(prediction).astype(float))
            logits, sizes = self._output.centered(logits, self._base_rates)
            mean += logits / len(members)
            mean_square += logits**2 / len(members)
            total_probabilities += prediction.values
        signal = np.average(mean.var(0), weights=sizes)  # the variance between rows
        noise = np.average((mean_square - mean**2).mean(0), weights=sizes)  # and between members
        factor = float(np.clip(1 + noise / signal, 1, _MAX_SHARPENING)) if signal else 1.0
        of_mean = prediction.with_values(sample, total_probabilities / len(members))
        logits = self._output.logits_of(of_mean).astype(float)
        target = self._output.probabilities(torch.from_numpy(logits)).numpy()
        return self._least_log_loss(logits, target, self._weights(sample), factor)

    def _examples(self, held_out: Prediction) -> tuple[Array, Array, Array]:
        """The logits, targets and weights of a sample."""
        sample = self.sample_of(held_out)
        target, weights = sample.task.encode_target().numpy(), self._weights(sample.task)
        if target.ndim == 1:  # weighted to the true classes' shares, or intercepts would learn the sample's
            weights *= (self._base_rates / self._shares(sample.task))[target]
            target = target[:, None] == np.arange(self._task.output_dim)
        return self._output.logits_of(sample), target.astype(float), weights

    def _weights(self, rows: Task) -> Array:
        weights = self._loss.row_weights(rows, self._task)
        return np.ones(rows.nrow) if weights is None or not weights.any() else weights / weights.mean()

    def _shares(self, rows: Task) -> Array:
        """The base rate of each output's class or label, never quite 0 or 1."""
        target, weights = rows.encode_target().numpy(), self._weights(rows)
        totals = np.bincount(target, weights, rows.output_dim) if target.ndim == 1 else weights @ target
        return np.asarray((totals + 0.1) / (rows.nrow + 0.2))

    def _least_log_loss(self, logits: Array, target: Array, weights: Array, factor: float | None = None) -> Calibration:
        """The factor works on the distance from the classes' base rates, and a second one on the base rates."""
        from scipy.optimize import minimize

        base = self._output.base_logits(self._base_rates) * self._may_shift
        distances = (factor or 1) * (np.nan_to_num(logits) - base)
        # Normal priors around no change, since a few rows that are all right would ask for certainty.
        spreads = np.array([factor is None, 1, *[_SPREAD_OF_A_CLASS * self._may_shift] * len(base)])

        def loss_and_gradient(standardised: Array) -> tuple[float, Array]:
            log_factor, more_base, own = np.split(standardised * spreads, [1, 2])
            scaled = np.exp(log_factor) * distances
            losses, probabilities = self._output.log_loss(scaled + (1 + more_base) * base + own, target)
            errors = probabilities - target
            by_class = weights @ errors
            gradient = np.array([(weights @ (errors * scaled)).sum(), by_class @ base, *by_class])
            return (weights @ losses).sum() + standardised @ standardised / 2, gradient * spreads + standardised

        bounds = [(-4, 4)] + [(None, None)] * (len(spreads) - 1)
        best = minimize(loss_and_gradient, 0 * spreads, jac=True, method="L-BFGS-B", bounds=bounds).x * spreads
        factor = (factor or 1) * float(np.exp(best[0]))
        return Calibration(factor, torch.tensor((1 + best[1] - factor) * base + best[2:], dtype=torch.float32))
