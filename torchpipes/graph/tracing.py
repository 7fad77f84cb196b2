"""Output shapes of an op that has no shape rule, inferred from forward passes on meta tensors.

Each output size is fitted as a sum of products of step functions `(n + offset) // stride`, called staircases here.
That covers slices, windows, flattening and joining. A size that follows no such formula is unknown.

A point gives each unknown input size a value. The formula is fitted around a small base point, and checked at far
points, where one unknown is much larger.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from torchpipes.errors import Error, ShapeError
from torchpipes.graph.layer import Layer
from torchpipes.graph.weightless import META, dtype_guesses, is_dtype_determined, rehearsal
from torchpipes.runtime.randomness import CPU
from torchpipes.shapes import Dim, Shape, Size
from torchpipes.shapes.dim import BatchSymbol, from_expression, substitute
from torchpipes.shapes.shape import symbols_in

Point = Mapping[Any, int]  # a value for each unknown

# Base values, tried in turn. Larger ones suit a module that needs divisibility or a minimum size, smaller a maximum.
_BASES = (12, 48, 240, 672, 960, 4, 2)
_MAX_COSTLY_BASE = 48
_MAX_STRIDE = 128
_FAR = 1200
_MAX_VALUES = 2**24  # in the inputs of a pass that needs real data


def trace_shapes(layer: Layer) -> list[Shape]:
    """The layer's output shapes, with the relations to its input's unknown sizes.

    It also notes on the layer whether the module fails on some memory layouts.
    """
    with rehearsal(layer.op), torch.no_grad():
        try:
            return _Tracer(layer, META).shapes()
        except Exception as error:
            if not _needs_data(error):
                raise
        return _Tracer(layer, CPU).shapes()


def _needs_data(error: BaseException | None) -> bool:
    while error is not None:
        is_about_a_name = isinstance(error, Error | AttributeError | NameError | KeyError)
        if isinstance(error, NotImplementedError) or (not is_about_a_name and re.search(r"\b[mM]eta\b", str(error))):
            return True
        error = error.__cause__
    return False


class _Tracer:
    def __init__(self, layer: Layer, device: torch.device) -> None:
        self._layer, self._device = layer, device
        with device:
            self._module = layer.build().eval()
        self._symbols = symbols_in(layer.shapes_in)
        self._seen: dict[tuple[int, ...], list[torch.Size] | None] = {}
        self._errors: list[Exception] = []
        self._base: Point = {}
        self._dtypes: Sequence[torch.dtype] = ()
        self._outputs: list[torch.Tensor] = []

    def shapes(self) -> list[Shape]:
        bases = _BASES if any(not isinstance(symbol, BatchSymbol) for symbol in self._symbols) else _BASES[:1]
        first = next((value for value in bases if self._start_at(value) and self._groups() is not None), None)
        if first is None:
            raise self._failure(bases)
        self._layer.needs_layout |= self._fails_on_some_layout()
        dtypes = [self._dtype(number) for number in range(len(self._outputs))]
        axes = [[(number, axis) for axis in range(tensor.ndim)] for number, tensor in enumerate(self._outputs)]
        sizes: dict[tuple[int, int], Size] = {axis: Dim() for axis in self._data_dependent_axes()}
        # A slice that is truncated at a small base point may follow a formula at a larger one.
        for value in sorted(value for value in bases if value >= first):
            missing = [axis for axis in itertools.chain(*axes) if axis not in sizes]
            if not missing or (value > max(first, _MAX_COSTLY_BASE) and self._is_costly()):
                break
            if (value == first or self._start_at(value)) and (groups := self._groups()) is not None:
                sizes |= {axis: size for axis in missing if (size := self._formula(groups, *axis)) is not None}
        return [Shape(map(sizes.get, own), dtype) for own, dtype in zip(axes, dtypes, strict=True)]

    def _start_at(self, value: int) -> bool:
        """Make the point where the unknowns have this value the base, if the module runs there."""
        point = {symbol: _BASES[0] if isinstance(symbol, BatchSymbol) else value for symbol in self._symbols}
        for dtypes in dtype_guesses(shape.dtype for shape in self._layer.shapes_in):
            try:
                outputs = self._forward(point, dtypes)
            except Exception as error:
                if isinstance(error, Error) and not self._outputs:
                    raise
                self._errors.append(error)
            else:
                self._require_same_ndim([tensor.shape for tensor in outputs])
                self._base, self._dtypes, self._outputs = point, dtypes, outputs
                self._seen[tuple(point.values())] = [tensor.shape for tensor in outputs]
                return True
        return False

    def _failure(self, bases: Sequence[int]) -> ShapeError:
        if self._outputs:
            return ShapeError(
                f"The module fails when an unknown size changes: it runs at {max(self._base.values())}, but at none "
                f"of the multiples tried, up to about {_FAR}. State that size, or give a shape rule."
            )
        cause = next(filter(_needs_data, self._errors), self._errors[0])
        tried = f" (Unknown sizes were tried as {', '.join(map(str, bases))}.)" if self._symbols else ""
        failure = ShapeError(f"The module fails on this input: {type(cause).__name__}: {cause}{tried}")
        failure.__cause__ = cause
        return failure

    def _groups(self) -> list[tuple[list[Any], Point]] | None:
        """Groups of unknowns that can vary, each with a far point, or None if some unknown cannot vary.

        Unknowns that cannot vary alone, such as two sizes that must be equal, form one group.
        """
        free = [([symbol], far) for symbol in self._symbols if (far := self._far_point([symbol]))]
        tied = [symbol for symbol in self._symbols if all([symbol] != group for group, _ in free)]
        if not tied:
            return free
        return [*free, (tied, far)] if (far := self._far_point(tied)) else None

    def _dtype(self, number: int) -> torch.dtype | None:
        def dtype_under(dtypes: Sequence[torch.dtype]) -> torch.dtype | None:
            with suppress(Exception):
                return self._forward(self._base, dtypes)[number].dtype
            return None

        stated, found = [shape.dtype for shape in self._layer.shapes_in], self._outputs[number].dtype
        return found if is_dtype_determined(stated, found, dtype_under, also=[torch.float64]) else None

    def _fails_on_some_layout(self) -> bool:
        """Whether the module fails on non-contiguous inputs. If not, the slow layout check can be skipped."""
        try:
            self._forward(self._base, self._dtypes, _non_contiguous)
        except Exception:
            return True
        return False

    def _data_dependent_axes(self) -> set[tuple[int, int]]:
        """The outputs and axes whose size changes with the input's values, as that of `x[x > 0]` does."""
        axes: set[tuple[int, int]] = set()
        if self._device != CPU:
            return axes
        for change in (torch.ones_like, torch.zeros_like, lambda tensor: -tensor.abs(), torch.clone):
            with suppress(Exception):  # the module need not take any values
                pairs = zip(self._outputs, self._forward(self._base, self._dtypes, change), strict=True)
                for number, (first, other) in enumerate(pairs):
                    axes |= {(number, axis) for axis in range(first.ndim) if first.size(axis) != other.size(axis)}
        return axes

    def _forward(
        self, point: Point, dtypes: Sequence[torch.dtype], change: Callable[[torch.Tensor], torch.Tensor] = torch.detach
    ) -> list[torch.Tensor]:
        with self._device:
            tensors = [
                change(example_tensor([int(size) for size in shape.substitute(point)], dtype))
                for shape, dtype in zip(self._layer.shapes_in, dtypes, strict=True)
            ]
            return list(self._layer.by_channel(self._layer.call(self._module, tensors)).values())

    def _sizes(self, point: Point) -> list[torch.Size] | None:
        """The output sizes, or None where the module fails."""
        key = tuple(point[symbol] for symbol in self._symbols)
        if key not in self._seen:
            try:
                self._seen[key] = [tensor.shape for tensor in self._forward(point, self._dtypes)]
            except Exception:
                self._seen[key] = None
        sizes = self._seen[key]
        if sizes is not None:
            self._require_same_ndim(sizes)
        return sizes

    def _require_same_ndim(self, sizes: Sequence[torch.Size]) -> None:
        if self._outputs and [len(size) for size in sizes] != [tensor.ndim for tensor in self._outputs]:
            raise ShapeError("The number of the module's output axes changes with an unknown size.")

    def _is_costly(self) -> bool:
        """Whether large inputs are expensive: recurrent layers loop over positions, and real data take memory."""
        is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in self._module.modules())
        n_values = sum(math.prod(map(int, shape.substitute(self._base))) for shape in self._layer.shapes_in)
        return is_recurrent or (self._device == CPU and n_values * _FAR > _MAX_VALUES)

    def _far_point(self, group: Sequence[Any]) -> Point | None:
        """The base point with some unknowns as large as the module accepts, in multiples to keep divisibility."""
        factor = 2 if self._is_costly() else max(_FAR // self._base[group[0]], 2)
        while True:
            far = {**self._base, **{symbol: self._base[symbol] * factor for symbol in group}}
            if self._sizes(far):
                return far
            if factor == 2:
                return None
            factor = max(factor // 2, 2)

    def _formula(self, groups: list[tuple[list[Any], Point]], number: int, axis: int) -> Size | None:
        def size_at(point: Point) -> int | None:
            sizes = self._sizes(point)
            return None if sizes is None else sizes[number][axis]

        start = self._outputs[number].shape[axis]
        stairs = [self._staircase(group, size_at) for group, far in groups if size_at(far) != start]
        if None in stairs:
            return None
        formula = _multilinear([stair for stair in stairs if stair], lambda moves: size_at({**self._base, **moves}))
        tried = (dict(zip(self._symbols, key, strict=True)) for key, sizes in self._seen.items() if sizes)
        beyond = [point for point in tried if all(point[symbol] >= self._base[symbol] for symbol in point)]
        holds = formula is not None and all(substitute(formula, point) == size_at(point) for point in beyond)
        return formula if holds else None

    def _staircase(self, group: list[Any], size_at: Any) -> tuple[Size, Point] | None:
        """A formula for the number of times that the size has changed since the base point, and where it first does."""
        base = self._base[group[0]]
        rises, last = [], size_at(self._base)
        for value in range(base + 1, base + 2 * _MAX_STRIDE + 1):
            size = size_at({**self._base, **dict.fromkeys(group, value)})
            if size is not None and size != last:
                rises.append(value)
                last = size
            if len(rises) == 2:
                first, stride = rises[0], rises[1] - rises[0]
                return (from_expression(group[0]) - first) // stride + 1, dict.fromkeys(group, first)
        return None


def _multilinear(stairs: list[tuple[Size, Point]], size_at: Any) -> Size | None:
    """The formula that is linear in each staircase and has the observed sizes at the corners."""
    formula: Size = 0
    for corner in itertools.product((False, True), repeat=len(stairs)):
        chosen = list(zip(stairs, corner, strict=True))
        term = size_at({symbol: value for (_, move), is_up in chosen if is_up for symbol, value in move.items()})
        if term is None:
            return None
        for (count, _), is_up in chosen:
            term = term * (count if is_up else 1 - count)
        formula = formula + term
    return formula


def _non_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same shape, with its axes reversed and with gaps in memory."""
    strides = [2 * math.prod(tensor.shape[:axis]) for axis in range(tensor.ndim)]
    scattered = tensor.new_empty_strided(tensor.shape, strides)
    return scattered if tensor.is_meta else scattered.copy_(tensor)


def example_tensor(sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Random numbers, or zeros, which are valid as indices and mask nothing."""
    return torch.randn(sizes, dtype=dtype) if dtype.is_floating_point else torch.zeros(sizes, dtype=dtype)
