"""Shape rules that several ops share."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchpipes.errors import ShapeError
from torchpipes.shapes.assertions import assert_same_ndim, labelled, listed_shapes
from torchpipes.shapes.dim import Dim, Size, is_known
from torchpipes.shapes.relations import common_size, divides, explain, sizes_conflict
from torchpipes.shapes.shape import Shape, ShapeLike, share_batch


def broadcast_shapes(shapes: Iterable[ShapeLike], id: str | None = None) -> Shape:
    """Compute the shape of an elementwise operation's result. Only a known size of 1 is broadcast.

    Args:
        shapes: The inputs' shapes, which need the same number of axes.
        id: A prefix for the error message.

    Returns:
        The result's shape.

    Example:
        >>> tp.broadcast_shapes([(None, 1, 8), (None, 5, 1)])
        (None, 5, 8)
    """
    listed = listed_shapes(shapes)
    assert_same_ndim(listed, id)
    return Shape(
        broadcast_size(sizes, labelled(f"The sizes on axis {axis}", id))
        for axis, sizes in enumerate(zip(*listed, strict=True))
    )


def broadcast_size(sizes: Iterable[Size], what: str) -> Size:
    """The size that several sizes broadcast to."""
    return common_size([size for size in sizes if size != 1] or [1], what)


def reshape_output_shape(
    shape_in: ShapeLike, shape: Sequence[Size] | Callable[[Shape], Any], id: str | None = None
) -> Shape:
    """Compute the shape after a reshape, and raise `ShapeError` if the number of values does not fit.

    Args:
        shape_in: The input's shape.
        shape: The new sizes, the batch included, with at most one -1; or a function from the input's shape to them.
        id: A prefix for the error message.

    Returns:
        The new shape, with the -1 resolved.

    Example:
        >>> tp.reshape_output_shape(("batch", 4, 6), (-1, 12))
        ('2*batch', 12)
    """
    source = shape_in if isinstance(shape_in, Shape) else share_batch([shape_in])[0]
    target = list(shape(source) if callable(shape) else shape)
    valid = all(isinstance(size, Dim) or (is_known(size) and (size >= 1 or size == -1)) for size in target)
    if not valid or target.count(-1) > 1:
        raise ShapeError(labelled(f"The new sizes must be at least 1, with at most one -1, got {target}.", id))
    total: Size = math.prod(source)
    given: Size = math.prod(size for size in target if size != -1)
    fits = divides(given, total) if -1 in target else not sizes_conflict(given, total)
    if not fits:
        rule = (
            f"{source} cannot be reshaped to {tuple(target)}: the numbers of values, {explain(total, given)}, "
            f"must {'divide evenly' if -1 in target else 'be equal'}, whatever the batch size."
        )
        raise ShapeError(labelled(rule, id))
    return Shape([total // given if size == -1 else size for size in target], source.dtype)
