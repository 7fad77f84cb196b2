"""An output together with what one fit has settled about it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from torchpipes.data.arrays import Array
from torchpipes.data.prediction import Prediction, thresholded
from torchpipes.data.task import Task
from torchpipes.outputs.calibration import Calibration
from torchpipes.outputs.classes import logits_for
from torchpipes.outputs.output import Output
from torchpipes.outputs.shape import aligned


@dataclass(frozen=True, eq=False)
class Decoder:
    """The way between the target's units and the network's, and from outputs to a prediction."""

    center: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    threshold: float | None = None
    output: Output | None = None  # where it is not the task's own
    reads_probabilities: bool = False  # the network ends in the inverse link
    has_members: bool = False
    calibration: Calibration | None = None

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
        task = task.with_output(self.output)
        output = aligned(output.detach().cpu(), task)
        return task.output.pooled(output) if self.has_members else output

    def decode(self, task: Task, output: torch.Tensor) -> Prediction:
        """The prediction from what `one_a_row` gave."""
        task = task.with_output(self.output)
        if self.center is not None and self.scale is not None:
            output = task.output.unscaled(output, self.center, self.scale)
        output = logits_for(task).link(output) if self.reads_probabilities else task.output.decoded(output)
        prediction = task.prediction(output if self.calibration is None else self.calibration(output))
        return prediction if self.threshold is None else thresholded(prediction, self.threshold)
