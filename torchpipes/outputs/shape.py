"""The shape that a network's output must have."""

from typing import Any

import torch

from torchpipes.data.task import Task
from torchpipes.errors import ShapeError, advice
from torchpipes.shapes import Shape, ShapeLike, is_known


def check_output_shape(shape: ShapeLike, task: Task, has_members: bool) -> None:
    """Raise unless an output of this shape suits the task. A width of 1 may lack its axis."""
    wanted, found = task.output_shape, Shape(shape)
    if wanted is None or (wanted == (None, 1) and len(found) == 1):
        return
    sizes = (found[0], found[2]) if has_members else found
    if len(sizes) != len(wanted) or any(
        is_known(a) and is_known(b) and a != b for a, b in zip(sizes, wanted, strict=True)
    ):
        raise _wrong_shape(found, task)


def _wrong_shape(found: Shape, task: Task) -> ShapeError:
    fix = advice(
        graph='End the network with nn("head")' + ("." if len(found) == 2 else ', after nn("flatten").'),
        preset="Declare the argument task in the module's __init__, and give each row task.output_dim values.",
    )
    return ShapeError(
        f"The network's output has the shape {found}, but the task {task.id!r} needs {task.output_shape}. {fix}"
    )


def aligned(output: Any, task: Task) -> Any:
    """An output with the axes that it lost to a `squeeze`, so that a loss cannot broadcast it with the target."""
    if not isinstance(output, torch.Tensor) or output.ndim > 1:
        return output
    wanted = task.output_shape
    return output.reshape(-1, wanted[1]) if wanted and len(wanted) == 2 and wanted[1] else output
