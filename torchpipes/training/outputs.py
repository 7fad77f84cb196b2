"""A network's output: checking it against the task and the loss, and turning it into a prediction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from torchpipes.data.arrays import Array
from torchpipes.data.prediction import Prediction, ProbabilisticPrediction
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskMultilabel, TaskRegr
from torchpipes.errors import ShapeError, advice
from torchpipes.outputs.calibration import Calibration
from torchpipes.outputs.members import MemberLoss, pooled
from torchpipes.shapes import Shape, ShapeLike, is_known
from torchpipes.training.job import Job

_LINEAR = ("AddmmBackward", "MmBackward", "MvBackward", "DotBackward")
_SQUASHING = ("SoftmaxBackward", "SigmoidBackward")
_LOGARITHMS = ("LogSoftmaxBackward", "LogBackward")
_NON_NEGATIVE = ("ReluBackward", "SoftplusBackward", "ExpBackward", "AbsBackward")
_TINY = 1e-15
_RESHAPING = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone")


def main_output(output: Any) -> torch.Tensor:
    """The tensor that predictions come from: the only one, or the first of several."""
    while not isinstance(output, torch.Tensor):
        if not isinstance(output, Mapping | list | tuple) or not output:
            raise ShapeError(f"A network must return a tensor, or a tuple or dict of them, got {output!r}.")
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def tensors_in(result: Any) -> Iterator[torch.Tensor]:
    """All tensors of an output."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(item)


def check_output_shape(shape: ShapeLike, task: Task) -> None:
    """Raise unless an output of this shape suits the task. A width of 1 may lack its axis.

    An axis of members passes here. The decoder refuses it unless the network is an ensemble.
    """
    wanted, found = task.output_shape, Shape(shape)
    if wanted is None or (wanted == (None, 1) and len(found) == 1):
        return
    sizes = (found[0], found[2]) if _has_member_axis(found, task) else found
    if len(sizes) != len(wanted) or any(
        is_known(a) and is_known(b) and a != b for a, b in zip(sizes, wanted, strict=True)
    ):
        raise _wrong_shape(found, task)


def _has_member_axis(shape: Shape, task: Task) -> bool:
    return len(shape) == 3 and len(task.output_shape or ()) == 2 and is_known(shape[1])


def _wrong_shape(found: Shape, task: Task) -> ShapeError:
    fix = advice(
        graph='End the network with nn("head")' + ("." if len(found) == 2 else ', after nn("flatten").'),
        preset="Declare the argument task in the module's __init__, and give each row task.output_dim values.",
    )
    return ShapeError(
        f"The network's output has the shape {found}, but the task {task.id!r} needs {task.output_shape}. {fix}"
    )


def _last_operations(output: torch.Tensor, through: tuple[str, ...] = _RESHAPING) -> list[str]:
    """What computed the output, as autograd saw it: this holds for users' own layers too."""
    names, pending, seen = [], [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node.name().partition("Backward")[0] not in through:
            names.append("" if node is None else node.name())
        elif node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return names


def is_linear(output: torch.Tensor) -> bool:
    """Whether the output is that of a linear layer, or a sum of such, so that it can take any value."""
    return all(name.startswith(_LINEAR) for name in _last_operations(output, (*_RESHAPING, "Add")))


def is_probability(output: torch.Tensor) -> bool:
    """Whether a softmax or a sigmoid computed the output."""
    return _last_operations(output)[0].startswith(_SQUASHING)


def is_non_negative(output: torch.Tensor) -> bool:
    """Whether a relu, a softplus or the like computed the output, so that it can take any value above 0."""
    return _last_operations(output)[0].startswith(_NON_NEGATIVE)


def is_logarithm(output: torch.Tensor) -> bool:
    """Whether a log_softmax or a logarithm computed the output."""
    return _last_operations(output)[0].startswith(_LOGARITHMS)


@dataclass(frozen=True, eq=False)
class Decoder:
    """The way between the target's units and the network's, and from outputs to a prediction."""

    center: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    threshold: float | None = None
    reads: Literal["probabilities", "log_rates"] | None = None  # where the output is not what the task takes
    has_members: bool = False
    calibration: Calibration | None = None

    @classmethod
    def for_job(cls, job: Job, output: torch.Tensor) -> Decoder:
        """The decoder that a job's settings and loss call for, given a trial output. The target is not scaled yet."""
        if isinstance(job.loss, MemberLoss):
            return replace(cls._for_one_output(job, output), has_members=True)
        if _has_member_axis(shape := Shape((None, *output.shape[1:])), job.train.task):
            raise _wrong_shape(shape, job.train.task)
        return cls._for_one_output(job, output)

    @classmethod
    def _for_one_output(cls, job: Job, output: torch.Tensor) -> Decoder:
        task, takes, settings = job.train.task, job.loss.takes, dict(job.settings)
        if isinstance(task, TaskClassif | TaskMultilabel) and (takes == "probabilities" or is_probability(output)):
            return cls(threshold=settings.get("threshold"), reads="probabilities")
        if isinstance(task, TaskRegr) and takes == "log_rates":
            return cls(reads="log_rates")
        return cls(threshold=settings.get("threshold"))

    @classmethod
    def standardising(cls, target: torch.Tensor, weights: Array | None = None) -> Decoder:
        """A decoder under which each column of this target has mean 0 and standard deviation 1.

        A constant column has the scale 0, so it is predicted exactly, however small its units are.
        """
        # Dividing by a power of two is exact, and keeps the squares of huge or tiny values within float64.
        unit = np.ldexp(1.0, np.frexp(target.double().abs().amax(0).numpy())[1] - 1)
        values = target.double().numpy() / unit
        mean = np.average(values, 0, weights)
        deviation = torch.tensor(np.average((values - mean) ** 2, 0, weights)).sqrt()
        center, scale = torch.tensor(mean * unit), deviation * torch.tensor(unit)
        return cls(center, torch.where(scale > 1e-12 * center.abs(), scale, 0))

    def encode(self, target: torch.Tensor) -> torch.Tensor:
        """The target in the network's units and precision."""
        if self.center is not None and self.scale is not None:
            target = (target - self.center) / torch.where(self.scale > 0, self.scale, 1)
        return target.float() if target.is_floating_point() else target

    def prediction(self, task: Task, output: torch.Tensor) -> Prediction:
        """The prediction for a task's rows, from the network's output for them."""
        return self.decode(task, self.one_a_row(task, output))

    def one_a_row(self, task: Task, output: torch.Tensor) -> torch.Tensor:
        """An output on the CPU, with an ensemble's members pooled."""
        output = aligned(output.detach().cpu(), task)
        return pooled(output, task, self.reads) if self.has_members else output

    def decode(self, task: Task, output: torch.Tensor) -> Prediction:
        """The prediction from what `one_a_row` gave."""
        if self.center is not None and self.scale is not None:
            output = output * self.scale + self.center
        if self.reads == "log_rates":
            output = output.double().exp()
        elif self.reads == "probabilities":
            is_one_of_many = isinstance(task, TaskClassif) and not task.is_binary
            output = output.double().clamp(min=_TINY).log() if is_one_of_many else output.double().logit(_TINY)
        if self.calibration is not None:
            output = self.calibration(output)
        prediction = task.prediction(output)
        if self.threshold is not None and isinstance(prediction, ProbabilisticPrediction):
            return prediction.with_threshold(self.threshold)
        return prediction


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards, each layer is in the mode that it was in before."""
    in_training = [module for module in network.modules() if module.training]
    if in_training:
        network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in in_training:
            module.training = True


def aligned(output: Any, task: Task) -> Any:
    """An output with the axes that it lost to a `squeeze`, so that a loss cannot broadcast it with the target."""
    if not isinstance(output, torch.Tensor) or output.ndim > 1:
        return output
    wanted = task.output_shape
    return output.reshape(-1, wanted[1]) if wanted and len(wanted) == 2 and wanted[1] else output
