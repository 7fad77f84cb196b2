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
    """Return a valid shape as a `Shape`. `unknown_batch` demands an unknown or a known first axis."""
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
    """Return a non-empty list or dict of valid shapes. `named` demands a dict."""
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
    """The number of axes, the batch included, is `ndim` (or one of several) and within the bounds."""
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
    """The sizes on the axes `dims` are known. `what` describes them in the message."""
    for dim in _several(dims):
        if not is_known(shape[valid_axis(dim, shape, id=id)]):
            subject = f"{what} (axis {dim})" if what else f"axis {dim}"
            raise ShapeError(labelled(f"The size of {subject} must be known, got {Shape(shape)}.", id))


def assert_dim_in_range(dim: int, true_dim: int, shape: ShapeLike, id: str | None = None) -> None:
    """The resolved axis `true_dim` exists. The message shows `dim`, as the user gave it."""
    if not 0 <= true_dim < len(shape):
        raise ShapeError(labelled(f"Axis {dim} is out of range for the shape {Shape(shape)}.", id))


def assert_not_batch_dim(dim: int, shape: ShapeLike, id: str | None = None) -> None:
    """The axis `dim` is not the batch axis."""
    if resolve_dim(dim, shape) == 0:
        raise ShapeError(labelled(f"Axis {dim} of {Shape(shape)} is the batch axis; choose another.", id))


def assert_positive_extent(extent: Any, shape_in: ShapeLike, id: str | None = None) -> None:
    """The known ones among one or several computed sizes are at least 1."""
    for size in extent if isinstance(extent, Iterable) else [extent]:
        if isinstance(size, Real) and not 1 <= float(size) < math.inf:
            rule = f"The input {Shape(shape_in)} is too small: it gives an output size of {size}."
            raise ShapeError(labelled(rule, id))


def assert_same_ndim(shapes: Iterable[ShapeLike], id: str | None = None) -> None:
    """All shapes have the same number of axes."""
    listed = listed_shapes(shapes)
    if len({len(shape) for shape in listed}) > 1:
        rule = f"All inputs must have the same number of axes, got {shape_to_str(listed)}."
        raise ShapeError(labelled(rule, id))


def assert_same_batch_size(shapes: Iterable[ShapeLike], id: str | None = None) -> int | None:
    """The batch sizes agree. Returns that size if it is known."""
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
    """Count negative axes from the front, with no range check. `insert` allows one more position."""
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
