"""`export_onnx`. The other files of this folder need the extra `onnx`."""

from pathlib import Path

from torchpipes.errors import ExportError
from torchpipes.learners.learner import Learner
from torchpipes.runtime.defaults import torch_defaults


@torch_defaults()
def export_onnx(learner: Learner, path: str | Path) -> None:
    """Write a trained learner, with its preprocessing, as one ONNX model for any batch size. Needs the extra `onnx`.

    The inputs are `numbers` (float64, NaN where missing) and `codes` (int64, -1 where missing), each if the task has
    such features. The outputs are `response`, and `prob` for classification. The model's metadata list the columns,
    levels and classes as JSON. What cannot go inside raises `ExportError`.

    Args:
        learner: A trained network, a bag of them, or a tuned learner.
        path: The file to write. An earlier one is replaced only once the new one is whole.

    Example:
        >>> learner = tp.lrn("regr.torch_featureless", epochs=1).train(tp.tsk("diabetes"))
        >>> tp.export_onnx(learner, "model.onnx")
    """
    from torchpipes.export.onnx.model import write_onnx

    target = Path(path).expanduser().resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise ExportError(f"The path must name a file in a folder that exists, got {target}.")
    write_onnx(learner, target)
