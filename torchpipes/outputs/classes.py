"""Outputs that are the logits of classes or labels."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchpipes.data.arrays import Array
from torchpipes.data.prediction import Prediction, PredictionClassif, PredictionMultilabel
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.outputs.loss import Gradient
from torchpipes.outputs.onnx import OnnxGraph, Ports
from torchpipes.outputs.output import Output
from torchpipes.registry.lookups import output_kinds

# The least probabilities whose logarithms are taken. Beside 1, a float has no room for the smaller one.
_TINY, _TINY_BESIDE_ONE = 1e-37, 1e-15
_NO_CLASS = -1  # an ONNX model's response where the probabilities are NaN


class Logits(Output):
    """Logits, whose probabilities can be calibrated. Here, each has its own sigmoid; `Multiclass` has a softmax."""

    default_loss = "cross_entropy"
    logit_dtype: ClassVar[Any] = np.float64  # of what `logits_of` returns

    def probabilities(self, logits: Tensor) -> Tensor:
        """The inverse link, as a new tensor."""
        return logits.sigmoid()

    def link(self, probabilities: Tensor) -> Tensor:
        """The logits, for a network that applies the inverse link itself."""
        return probabilities.double().logit(_TINY_BESIDE_ONE)

    def pooled(self, outputs: Tensor) -> Tensor:
        return F.logsigmoid(outputs).logsumexp(1) - F.logsigmoid(-outputs).logsumexp(1)

    def cross_entropy(self, logits: Tensor, target: Tensor, reduction: str, label_smoothing: float) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, _smoothed(target, label_smoothing, 2), reduction=reduction)

    def cross_entropy_gradient(self, task: Task, label_smoothing: float) -> Gradient:
        return Gradient(self._less_target, lambda target: _smoothed(target, label_smoothing, 2), stacks=True)

    def _less_target(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.probabilities(logits).sub_(target)

    # What calibration needs. `base_rates` has the share of each logit's class or label in the training rows.

    def logits_of(self, prediction: Prediction) -> Array:
        """A new matrix: an output that gives this prediction."""
        return np.asarray(np.log((prediction.values + _TINY_BESIDE_ONE) / (1 - prediction.values + _TINY_BESIDE_ONE)))

    def base_logits(self, base_rates: Array) -> Array:
        return np.asarray(np.log(base_rates / (1 - base_rates)))

    def log_loss(self, logits: Array, target: Array) -> tuple[Array, Array]:
        """Each logit's term of the loss, and its probability."""
        from scipy.special import log_expit

        logarithms = log_expit(logits)
        return (1 - target) * logits - logarithms, np.exp(logarithms)

    def centered(self, logits: Array, base_rates: Array) -> tuple[Array, Array | None]:
        """Logits without any shift that leaves the probabilities alone, and how much each column counts."""
        return logits, None

    def calibrated_onnx(self, graph: OnnxGraph, task: Task, values: str, calibrate: Callable[..., str]) -> str:
        """Add the nodes from a prediction's values to logits, through `calibrate`, and back."""
        against = graph.node("Add", graph.node("Sub", 1.0, values), _TINY_BESIDE_ONE)
        odds = graph.node("Div", graph.node("Add", values, _TINY_BESIDE_ONE), against)
        return graph.node("Sigmoid", calibrate(graph.node("Log", odds)))


@output_kinds.builtin
class Multilabel(Logits):
    """One logit for each label."""

    default_id = "multilabel"

    def width(self, task: Task) -> int:
        return len(task.target_names)

    def best_constant(self, task: Task) -> Tensor:
        return task.encode_target().mean(dim=0).logit(eps=1e-6)

    def prediction(self, task: Task, output: Tensor) -> Prediction:
        return PredictionMultilabel(task, self.probabilities(output.double()).numpy())

    def to_onnx(self, graph: OnnxGraph, task: Task, values: str, threshold: float | None) -> Ports:
        graph.node("Identity", values, name="prob")
        chosen = graph.cast(graph.node("GreaterOrEqual", values, 0.5 if threshold is None else threshold), np.int64)
        graph.node("Where", graph.node("IsNaN", values), _NO_CLASS, chosen, name="response")
        return {"response": (np.int64, [task.output_dim]), "prob": (np.float64, [task.output_dim])}


class _OneClassARow(Logits):
    """Its predictions have a column for each class, also where there are two."""

    logit_dtype = np.float32

    def best_constant(self, task: Task) -> Tensor:
        return torch.from_numpy(cast(TaskClassif, task).class_totals()).clamp(min=1e-3).log()

    def prediction(self, task: Task, output: Tensor) -> Prediction:
        # A softmax in place, since rows times classes can fill the memory. A few classes are faster as long rows.
        layout = torch.contiguous_format if output.shape[1] < 32 else torch.preserve_format
        shares = output.T.to(torch.float64, memory_format=layout, copy=True)
        shares.sub_(shares.amax(0)).exp_()
        return PredictionClassif(task, shares.div_(shares.sum(0)).T.numpy())

    def logits_of(self, prediction: Prediction) -> Array:
        logarithms: Array = np.empty_like(prediction.values, self.logit_dtype)
        with np.errstate(divide="ignore"):
            np.log(prediction.values, out=logarithms)
        return logarithms.clip(np.log(_TINY), out=logarithms)

    def calibrated_onnx(self, graph: OnnxGraph, task: Task, values: str, calibrate: Callable[..., str]) -> str:
        takes_intercept = np.eye(2)[_positive(task)] if self.width(task) == 1 else 1
        return graph.node("Softmax", calibrate(graph.node("Log", graph.node("Add", values, _TINY)), takes_intercept))

    def to_onnx(self, graph: OnnxGraph, task: Task, values: str, threshold: float | None) -> Ports:
        graph.node("Identity", values, name="prob")
        code = _positive(task)
        positive = graph.node("Gather", values, code, axis=1)
        if self.width(task) == 1:
            is_positive = graph.node("GreaterOrEqual", positive, 0.5 if threshold is None else threshold)
            chosen = graph.node("Where", is_positive, code, 1 - code)
        else:
            chosen = graph.node("ArgMax", values, axis=1, keepdims=0)
        graph.node("Where", graph.node("IsNaN", positive), _NO_CLASS, chosen, name="response")
        return {"response": (np.int64, []), "prob": (np.float64, [len(cast(TaskClassif, task).classes)])}


@output_kinds.builtin
class Binary(_OneClassARow):
    """One logit: that of the positive class against the other."""

    default_id = "binary"

    def width(self, task: Task) -> int:
        return 1

    def best_constant(self, task: Task) -> Tensor:
        by_class = super().best_constant(task)
        return by_class[_positive(task)] - by_class[1 - _positive(task)]

    def prediction(self, task: Task, output: Tensor) -> Prediction:
        pair = [torch.zeros_like(output), output]
        return super().prediction(task, torch.cat(pair if _positive(task) else pair[::-1], dim=1))

    def logits_of(self, prediction: Prediction) -> Array:
        by_class = super().logits_of(prediction)
        return np.diff(by_class if _positive(prediction.task) else by_class[:, ::-1])


@output_kinds.builtin
class Multiclass(_OneClassARow):
    """One logit for each class, under a softmax."""

    default_id = "multiclass"

    def width(self, task: Task) -> int:
        return len(cast(TaskClassif, task).classes)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def link(self, probabilities: Tensor) -> Tensor:
        return probabilities.double().clamp(min=_TINY_BESIDE_ONE).log()

    def pooled(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(2).logsumexp(1) - math.log(outputs.shape[1])

    def cross_entropy(self, logits: Tensor, target: Tensor, reduction: str, label_smoothing: float) -> Tensor:
        return F.cross_entropy(logits, target, reduction=reduction, label_smoothing=label_smoothing)

    def cross_entropy_gradient(self, task: Task, label_smoothing: float) -> Gradient:
        n_classes = task.output_dim

        def as_probabilities(target: Tensor) -> Tensor:
            shares = target if target.is_floating_point() else F.one_hot(target, n_classes).float()
            return _smoothed(shares, label_smoothing, n_classes)

        return Gradient(self._less_target, as_probabilities, has_one_term_a_row=True, stacks=True)

    def base_logits(self, base_rates: Array) -> Array:
        return np.asarray(np.log(base_rates / base_rates.mean()))

    def log_loss(self, logits: Array, target: Array) -> tuple[Array, Array]:
        from scipy.special import log_softmax

        logarithms = log_softmax(logits, axis=1)
        return -target * logarithms, np.exp(logarithms)

    def centered(self, logits: Array, base_rates: Array) -> tuple[Array, Array | None]:
        return logits - np.average(logits, 1, base_rates)[:, None], base_rates


def logits_for(task: Task) -> Logits:
    """A task's output as logits. Those of a user's own kind of task count as independent."""
    return output if isinstance(output := task.output, Logits) else Multilabel()


def _positive(task: Task) -> int:
    return cast(TaskClassif, task).positive_code


def _smoothed(shares: Tensor, smoothing: float, n_classes: int) -> Tensor:
    return shares * (1 - smoothing) + smoothing / n_classes if smoothing else shares
