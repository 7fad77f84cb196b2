"""The base of all kinds of output."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from torchpipes.data.prediction import Prediction
from torchpipes.data.task import Task
from torchpipes.errors import ExportError
from torchpipes.outputs.onnx import OnnxGraph, Ports
from torchpipes.registry.lookups import output_kinds


@output_kinds.builtin
class Output:
    """What a network's output means. It holds no weights and nothing learned; its attributes, if any, are settings.

    This base is the output of a user's own kind of task, which says itself how wide it is and what it predicts.

    Attributes:
        default_id: Its key among the `output_kinds`, under which saved files name it.
        default_loss: The key of the loss for a task that has this output and names no loss.
    """

    default_id: ClassVar[str] = "custom"
    default_loss: ClassVar[str | None] = None

    def width(self, task: Task) -> int:
        """The number of values that the network gives for a row."""
        raise NotImplementedError(f"{type(task).__name__} must define output_dim.")

    def best_constant(self, task: Task) -> Tensor | None:
        """The best output that ignores the features, or None for zeros."""
        return None

    def pooled(self, outputs: Tensor) -> Tensor:
        """From `(batch, k, width)`, the one output that stands for the mean prediction of `k` members."""
        return outputs.mean(1)

    def unscaled(self, output: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        """The output for the target itself, from that for `(target - center) / scale`."""
        return output * scale + center

    def decoded(self, output: Tensor) -> Tensor:
        """What `task.prediction` gets. A user's task may override that method, and expects the usual units."""
        return output

    def prediction(self, task: Task, output: Tensor) -> Prediction:
        """The prediction for the task's rows. Compute its `values` with torch, so that the ONNX export can follow."""
        raise NotImplementedError(f"{type(task).__name__} must define prediction.")

    def to_onnx(self, graph: OnnxGraph, task: Task, values: str, threshold: float | None) -> Ports:
        """Add the outputs of an ONNX model, from a prediction's `values`."""
        raise ExportError(f"The output {self.default_id!r} of {task.id!r} has no ONNX form. Use export_program.")
