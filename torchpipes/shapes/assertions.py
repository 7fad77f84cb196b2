"""Checks for shape rules. Each raises `ShapeError`; inside a rule the engine adds the op's id."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, overload

from torchpipes.errors import ShapeError
from torchpipes.shapes.dim import Size, is_known
from torchpipes.shapes.relations import common_size
from torchpipes.shapes.shape import Shape, ShapeLike, is_single_shape, shape_to_str


def labelled(message: str, id: str | None) -> str:
    """A message that starts with the op's id, if there is one."""
    return f"{id}: {message}" if id else message


def assert_shape(
    shape: ShapeLike | None, null_ok: bool = False, unknown_batch: bool | None = None, len: int | None = None
) -> Shape | None:
    """Raise `ShapeError` unless a value is a valid shape.

    Args:
        shape: The value.
        null_ok: Accept None.
        unknown_batch: True requires an unknown size on the first axis, and False a known one.
        len: The required number of axes.

    Returns:
        The value as a `Shape`, or None for None.

    Example:
        >>> tp.assert_shape([None, 4], unknown_batch=True)
        (None, 4)
    """
    if shape is None and null_ok:
        return None
    checked = Shape(shape)  # type: ignore[arg-type]
    assert_ndim(checked, len, min=None if unknown_batch is None else 1)
    if unknown_batch is not None and is_known(checked[0]) == unknown_batch:
        raise ShapeError(f"The batch size must be {'unknown' if unknown_batch else 'known'}, got {checked}.")
    return checked


def assert_shapes(
    shapes: Any, named: bool = False, null_ok: bool = False, unknown_batch: bool | None = None
) -> list[Shape | None] | dict[str, Shape | None]:
    """Raise `ShapeError` unless a value is a non-empty list or dict of valid shapes.

    Args:
        shapes: The value.
        named: Require a dict.
        null_ok, unknown_batch: As for `assert_shape`.

    Returns:
        The list or dict, with each shape as a `Shape`.

    Example:
        >>> tp.assert_shapes({"input": [None, 4]}, named=True)
        {'input': (None, 4)}
    """
    by_name = hasattr(shapes, "items")
    if not shapes or is_single_shape(shapes) or (named and not by_name):
        raise ShapeError(f"Expected a non-empty {'dict' if named else 'list'} of shapes, got {shapes!r}.")
    if by_name:
        return {name: assert_shape(shape, null_ok, unknown_batch) for name, shape in shapes.items()}
    return [assert_shape(shape, null_ok, unknown_batch) for shape in shapes]


def assert_ndim(
    shape: ShapeLike,
    ndim: int | Iterable[int] | None = None,
    id: str | None = None,
    min: int | None = None,
    max: int | None = None,
) -> None:
    """Raise `ShapeError` unless a shape has the right number of axes, the batch included.

    Args:
        shape: The shape.
        ndim: The required number, or several that are allowed.
        id: A prefix for the error message.
        min, max: Bounds on the number.

    Example:
        >>> tp.assert_ndim((None, 4), 3)
        Traceback (most recent call last):
        torchpipes.errors.ShapeError: The input must have 3 axes, the batch included, got 2 in (None, 4).
    """
    rank = len(shape)
    if ndim is not None and rank not in (allowed := _several(ndim)):
        wanted = " or ".join(map(str, allowed))
    elif min is not None and rank < min:
        wanted = f"at least {min}"
    elif max is not None and rank > max:
        wanted = f"at most {max}"
    else:
        return
    rule = f"The input must have {wanted} axes, the batch included, got {rank} in {Shape(shape)}."
    raise ShapeError(labelled(rule, id))


def assert_known_dims(
    shape: ShapeLike, dims: int | Iterable[int], what: str | None = None, id: str | None = None
) -> None:
    """Raise `ShapeError` unless the sizes on some axes are known.

    Args:
        shape: The shape.
        dims: One or several axes. Negative ones count from the end.
        what: Describes the axes in the error message.
        id: A prefix for the error message.

    Example:
        >>> tp.assert_known_dims((None, "seq"), -1, "the features")
        Traceback (most recent call last):
        torchpipes.errors.ShapeError: The size of the features (axis -1) must be known, got (None, 'seq').
    """
    for dim in _several(dims):
        if not is_known(shape[valid_axis(dim, shape, id=id)]):
            subject = f"{what} (axis {dim})" if what else f"axis {dim}"
            raise ShapeError(labelled(f"The size of {subject} must be known, got {Shape(shape)}.", id))


def assert_dim_in_range(dim: int, true_dim: int, shape: ShapeLike, id: str | None = None) -> None:
    """Raise `ShapeError` unless an axis exists.

    Args:
        dim: The axis as the user gave it, for the error message.
        true_dim: The same axis after `resolve_dim`.
        shape: The shape.
        id: A prefix for the error message.

    Example:
        >>> tp.assert_dim_in_range(-3, tp.resolve_dim(-3, (None, 4)), (None, 4))
        Traceback (most recent call last):
        torchpipes.errors.ShapeError: Axis -3 is out of range for the shape (None, 4).
    """
    if not 0 <= true_dim < len(shape):
        raise ShapeError(labelled(f"Axis {dim} is out of range for the shape {Shape(shape)}.", id))


def assert_not_batch_dim(dim: int, shape: ShapeLike, id: str | None = None) -> None:
    """Raise `ShapeError` if an axis is the batch axis.

    Args:
        dim: The axis. A negative one counts from the end.
        shape: The shape.
        id: A prefix for the error message.

    Example:
        >>> tp.assert_not_batch_dim(-2, (None, 4))
        Traceback (most recent call last):
        torchpipes.errors.ShapeError: Axis -2 of (None, 4) is the batch axis; choose another.
    """
    if resolve_dim(dim, shape) == 0:
        raise ShapeError(labelled(f"Axis {dim} of {Shape(shape)} is the batch axis; choose another.", id))


def assert_positive_extent(extent: Any, shape_in: ShapeLike, id: str | None = None) -> None:
    """Raise `ShapeError` if a computed output size is below 1. Unknown sizes pass.

    Args:
        extent: One or several sizes.
        shape_in: The input's shape, for the error message.
        id: A prefix for the error message.

    Example:
        >>> tp.assert_positive_extent(4 - 5 + 1, (None, 3, 4))
        Traceback (most recent call last):
        torchpipes.errors.ShapeError: The input (None, 3, 4) is too small: it gives an output size of 0.
    """
    for size in extent if isinstance(extent, Iterable) else [extent]:
        if isinstance(size, Real) and not 1 <= float(size) < math.inf:
            rule = f"The input {Shape(shape_in)} is too small: it gives an output size of {size}."
            raise ShapeError(labelled(rule, id))


def assert_same_ndim(shapes: Iterable[ShapeLike], id: str | None = None) -> None:
    """Raise `ShapeError` unless all shapes have the same number of axes.

    Args:
        shapes: A list or dict of shapes.
        id: A prefix for the error message.

    Example:
        >>> tp.assert_same_ndim([(None, 4), (None, 4, 8)])
        Traceback (most recent call last):
        torchpipes.errors.ShapeError: All inputs must have the same number of axes, got [(None, 4); (None, 4, 8)].
    """
    listed = listed_shapes(shapes)
    if len({len(shape) for shape in listed}) > 1:
        rule = f"All inputs must have the same number of axes, got {shape_to_str(listed)}."
        raise ShapeError(labelled(rule, id))


def assert_same_batch_size(shapes: Iterable[ShapeLike], id: str | None = None) -> int | None:
    """Raise `ShapeError` unless the sizes on the first axes can be equal.

    Args:
        shapes: A list or dict of shapes.
        id: A prefix for the error message.

    Returns:
        The batch size if it is known, or else None.

    Example:
        >>> tp.assert_same_batch_size([(None, 4), (32, 8)])
        32
    """
    listed = listed_shapes(shapes)
    for shape in listed:
        assert_ndim(shape, min=1, id=id)
    size: Size = common_size([shape[0] for shape in listed], labelled("The batch sizes", id))
    return size if is_known(size) else None


@overload
def resolve_dim(dim: int, shape: ShapeLike, insert: bool = False) -> int: ...
@overload
def resolve_dim(dim: Sequence[int], shape: ShapeLike, insert: bool = False) -> list[int]: ...
def resolve_dim(dim: int | Sequence[int], shape: ShapeLike, insert: bool = False) -> int | list[int]:
    """Convert negative axes to their positions from the front, with no range check.

    Args:
        dim: One or several axes.
        shape: The shape.
        insert: The axis is a new one, so -1 is the position after the last.

    Returns:
        The axis, or a list for several.

    Example:
        >>> tp.resolve_dim(-1, (None, 3, 8)), tp.resolve_dim(-1, (None, 3, 8), insert=True)
        (2, 3)
    """
    if isinstance(dim, Iterable):
        return [resolve_dim(one, shape, insert) for one in dim]
    return dim + len(shape) + insert if dim < 0 else dim


def valid_axis(dim: int, shape: ShapeLike, insert: bool = False, id: str | None = None) -> int:
    """Resolve an axis and check that it exists."""
    axis = resolve_dim(dim, shape, insert)
    if not (insert and axis == len(shape)):
        assert_dim_in_range(dim, axis, shape, id)
    return axis


def listed_shapes(shapes: Iterable[ShapeLike] | Mapping[str, ShapeLike]) -> list[Shape]:
    """A list or dict of shapes as a list of `Shape`."""
    return [Shape(shape) for shape in (shapes.values() if isinstance(shapes, Mapping) else shapes)]


def _several(value: int | Iterable[int]) -> list[int]:
    return list(value) if isinstance(value, Iterable) else [value]
