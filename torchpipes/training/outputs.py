"""A network's output: checking it against the task and the loss, and turning it into a prediction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchpipes.data.column import Array
from torchpipes.data.prediction import Prediction, ProbabilisticPrediction
from torchpipes.data.task import Task
from torchpipes.errors import ShapeError
from torchpipes.shapes import Shape, ShapeLike, is_known

_LINEAR = ("AddmmBackward", "MmBackward", "MvBackward", "DotBackward")
_SQUASHING = ("SoftmaxBackward", "SigmoidBackward")
_RESHAPING = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone")


def main_output(output: Any) -> torch.Tensor:
    """The tensor that predictions come from: the only one, or the first of several."""
    while not isinstance(output, torch.Tensor):
        if not isinstance(output, Mapping | list | tuple) or not output:
            raise ShapeError(f"A network must return a tensor, or a tuple or dict of them, got {output!r}.")
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def check_output_shape(shape: ShapeLike, task: Task) -> None:
    """Raise unless an output of this shape suits the task. A width of 1 may lack its axis."""
    wanted, found = task.output_shape, Shape(shape)
    if wanted is None or (wanted == (None, 1) and len(found) == 1):
        return
    if len(found) != len(wanted) or any(
        is_known(a) and is_known(b) and a != b for a, b in zip(found, wanted, strict=True)
    ):
        raise ShapeError(
            f"The network's output has the shape {found}, but the task {task.id!r} needs {wanted}. "
            f'End the network with nn("head"){"" if len(found) == 2 else """, after nn("flatten")"""}.'
        )


def _last_operation(output: torch.Tensor) -> str:
    """What computed the output, as autograd saw it: this holds for users' own layers too."""
    node = output.grad_fn
    while node is not None and node.name().partition("Backward")[0] in _RESHAPING:
        node = node.next_functions[0][0]
    return "" if node is None else node.name()


def is_linear(output: torch.Tensor) -> bool:
    """Whether a linear layer computed the output, so that it can take any value."""
    return _last_operation(output).startswith(_LINEAR)


def is_probability(output: torch.Tensor) -> bool:
    """Whether a softmax or a sigmoid computed the output."""
    return _last_operation(output).startswith(_SQUASHING)


@dataclass(frozen=True, eq=False)
class Decoder:
    """The way between the target's units and the network's, and from outputs to a prediction."""

    center: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    threshold: float | None = None

    @classmethod
    def standardising(cls, target: torch.Tensor, weights: Array | None = None) -> Decoder:
        """A decoder under which each column of this target has mean 0 and standard deviation 1."""
        values = target.double().numpy()
        mean = np.average(values, 0, weights)
        center, scale = torch.tensor(mean), torch.tensor(np.average((values - mean) ** 2, 0, weights)).sqrt()
        return cls(center, torch.where(scale > 1e-12 * center.abs(), scale, 1))

    def encode(self, target: torch.Tensor) -> torch.Tensor:
        """The target in the network's units and precision."""
        if self.center is not None and self.scale is not None:
            target = (target - self.center) / self.scale
        return target.float() if target.is_floating_point() else target

    def prediction(self, task: Task, output: torch.Tensor) -> Prediction:
        """The prediction for a task's rows, from the network's output for them."""
        output = aligned(output.detach().cpu(), task)
        if self.center is not None and self.scale is not None:
            output = output * self.scale + self.center
        prediction = task.prediction(output)
        if self.threshold is not None and isinstance(prediction, ProbabilisticPrediction):
            return prediction.with_threshold(self.threshold)
        return prediction


def aligned(output: Any, task: Task) -> Any:
    """An output with the axes that it lost to a `squeeze`, so that a loss cannot broadcast it with the target."""
    if not isinstance(output, torch.Tensor) or output.ndim > 1:
        return output
    wanted = task.output_shape
    return output.reshape(-1, wanted[1]) if wanted and len(wanted) == 2 and wanted[1] else output
