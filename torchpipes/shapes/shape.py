"""The shape of one tensor, and the shapes on an op's channels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, overload

from torchpipes.errors import ShapeError, suggestion
from torchpipes.shapes.dim import BatchSymbol, Dim, Size, parse_size, substitute

if TYPE_CHECKING:
    import torch

type ShapeLike = Sequence[int | str | Dim | None]


class Shape(tuple[Size, ...]):
    """A tuple of sizes with an optional dtype: `Shape(("batch", None, 8), dtype=torch.int64)`.

    Unknown sizes are held as `Dim`, and the shape prints and compares as it was written.

    Args:
        sizes: Each is an int, None (unknown), a string (unknown and named) or a `Dim`.
        dtype: A torch dtype, or None to leave it open.

    Example:
        >>> shape = tp.Shape((None, "seq", 8))
        >>> shape.resized(1, shape[1] - 2)
        (None, 'seq - 2', 8)
    """

    dtype: torch.dtype | None = None

    def __new__(cls, sizes: Iterable[int | str | Dim | None], dtype: torch.dtype | None = None) -> Self:
        if isinstance(sizes, str | Mapping) or not isinstance(sizes, Iterable):
            raise ShapeError(f"A shape is a tuple of sizes such as (None, 4), got {_shown(sizes)}.")
        shape = super().__new__(cls, map(_size, sizes))
        if dtype is not None and not hasattr(dtype, "is_floating_point"):
            raise ShapeError(f"A dtype must be one of torch's, such as torch.int64, got {dtype!r}.")
        shape.dtype = dtype or (sizes.dtype if isinstance(sizes, Shape) else None)
        return shape

    @property
    def written(self) -> tuple[int | str | None, ...]:
        """The shape as a plain tuple of ints, strings and None."""
        return tuple(size.written if isinstance(size, Dim) else size for size in self)

    def resized(self, axis: int, size: Size) -> Shape:
        """The shape with another size on one axis."""
        sizes = list(self)
        sizes[axis] = size
        return Shape(sizes, self.dtype)

    def substitute(self, values: Mapping[Any, Size]) -> Shape:
        """The shape with some of its symbols replaced."""
        return Shape([substitute(size, values) for size in self], self.dtype)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Shape):
            dtypes_agree = self.dtype is None or other.dtype is None or self.dtype == other.dtype
            return dtypes_agree and self.written == other.written
        return isinstance(other, tuple | list) and self.written == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.written)

    def __repr__(self) -> str:
        return repr(self.written)


def _size(size: object) -> Size:
    if isinstance(size, Dim):
        return size
    if size is None:
        return Dim()
    if isinstance(size, str):
        return _size(parse_size(size))
    if isinstance(size, bool) or not isinstance(size, int | Integral) or size < 0:
        raise ShapeError(f"A size is a whole number from 0, None (unknown) or a name, got {_shown(size)}.")
    return int(size)


def _shown(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"a {type(value).__name__} of the shape {tuple(value.shape)}. Pass shapes, not data"
    return repr(value)


class Shapes(Sequence[Shape]):
    """One shape for each input channel, by position or by name. Shape rules get one as `shapes_in`.

    Iterating yields the shapes.

    Args:
        names: The names of the channels.
        shapes: A `Shape` for each.

    Example:
        >>> shapes = tp.Shapes(["query", "key"], [tp.Shape((None, 4)), tp.Shape((None, 8))])
        >>> shapes[0], shapes["key"]
        ((None, 4), (None, 8))
    """

    def __init__(self, names: Sequence[str], shapes: Iterable[Shape]) -> None:
        self._names = names
        self._shapes = tuple(shapes)

    @overload
    def __getitem__(self, key: int | str) -> Shape: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Shape, ...]: ...
    def __getitem__(self, key: int | str | slice) -> Shape | tuple[Shape, ...]:
        if not isinstance(key, str):
            return self._shapes[key]
        if key not in self._names:
            raise ShapeError(f"There is no input channel {key!r}. {suggestion(key, self._names)}")
        return self._shapes[self._names.index(key)]

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[Shape]:
        return iter(self._shapes)

    def __contains__(self, item: object) -> bool:
        return item in (self._names if isinstance(item, str) else self._shapes)

    def keys(self) -> Sequence[str]:
        """The names of the channels."""
        return self._names

    def values(self) -> tuple[Shape, ...]:
        """The shapes."""
        return self._shapes

    def items(self) -> list[tuple[str, Shape]]:
        """Pairs of channel name and shape."""
        return list(zip(self._names, self._shapes, strict=True))

    def substitute(self, values: Mapping[Any, Size]) -> Shapes:
        """The shapes with some of their symbols replaced."""
        return Shapes(self._names, [shape.substitute(values) for shape in self])

    def __repr__(self) -> str:
        return repr(dict(self.items()))


def is_single_shape(value: object) -> bool:
    """Whether a value is one shape, as against a collection of shapes."""
    if not isinstance(value, tuple | list):
        return False
    return not any(isinstance(item, tuple | list) for item in value) and value != []


def shapes_by_name(shapes: Any, names: Sequence[str]) -> list[Any]:
    """One shape, a list of shapes, or a dict of them by these names, as a list."""
    if isinstance(shapes, Mapping):
        if names == ["..."]:
            return list(shapes.values())
        if set(shapes) != set(names):
            raise ShapeError(f"Expected a shape for each of {list(names)}, got them for {list(shapes)}.")
        return [shapes[name] for name in names]
    if is_single_shape(shapes):
        return [shapes]
    if not isinstance(shapes, Sequence) or isinstance(shapes, str) or not shapes:
        raise ShapeError(f"Expected a list of shapes such as [(None, 4)], got {_shown(shapes)}.")
    return list(shapes)


def symbols_in(shapes: Iterable[Shape]) -> list[Any]:
    """The unknowns of some shapes, in order of appearance."""
    dims = (size for shape in shapes for size in shape if isinstance(size, Dim))
    return list(dict.fromkeys(symbol for dim in dims for symbol in dim.symbols))


def share_batch(shapes: Iterable[ShapeLike]) -> list[Shape]:
    """The shapes of a network's inputs, with one batch size on their first axes.

    Every first axis written as None is the batch size. It takes the first name that is used on
    first axes alone: in `(None, "k"), ("k", 5)`, `k` is not the batch size.
    """
    inputs = [Shape(shape) for shape in shapes]
    leading = [shape[0] for shape in inputs if shape and isinstance(shape[0], Dim) and shape[0].expr.is_Symbol]
    if not leading:
        return inputs
    later = symbols_in(Shape(shape[1:]) for shape in inputs)
    batch = next((dim for dim in leading if dim.written and dim.expr not in later), leading[0]).as_batch()
    same = {dim.expr: batch for dim in leading if dim.written in (None, batch.written)}
    return [shape.substitute(same) for shape in inputs]


def with_batch_of(inputs: Iterable[Shape], shape: Shape) -> Shape:
    """A shape in which the name of the inputs' batch size stands for that size, and not for a new unknown."""
    leading = (one[0] for one in inputs if one and isinstance(one[0], Dim) and one[0].written)
    batches = {Dim(dim.written).expr: dim for dim in leading if isinstance(dim.expr, BatchSymbol)}
    return shape.substitute(batches) if batches else shape


def shape_to_str(shapes: Any) -> str:
    """Format shapes for a message.

    Args:
        shapes: A shape, or a list or dict of shapes. None is a shape of which nothing is known.

    Returns:
        The text.

    Example:
        >>> tp.shape_to_str({"image": (None, 3, 8, 8), "text": None})
        '[image: (None, 3, 8, 8); text: (<unknown>)]'
    """
    if shapes is None:
        return "(<unknown>)"
    if isinstance(shapes, Mapping | Shapes):
        return f"[{'; '.join(f'{name}: {shape_to_str(shape)}' for name, shape in shapes.items())}]"
    if is_single_shape(shapes):
        return repr(Shape(shapes))
    return f"[{'; '.join(map(shape_to_str, shapes))}]"
