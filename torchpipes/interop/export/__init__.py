"""Trained learners for other runtimes: ONNX and torch.export."""

from pathlib import Path

from torchpipes.learners.learner import Learner


def export_onnx(learner: Learner, path: str | Path) -> None:
    """Write a trained learner, with its preprocessing, as one ONNX model for any batch size. Needs the extra `onnx`.

    The inputs are `numbers` (float64, NaN where missing) and `codes` (int64, -1 where missing), each if the task has
    such features. The outputs are `response`, and `prob` for classification. The model's metadata list the columns,
    levels and classes as JSON. What cannot go inside raises `ExportError`.
    """
    from torchpipes.interop.export.model import write_onnx

    write_onnx(learner, Path(path).expanduser())
