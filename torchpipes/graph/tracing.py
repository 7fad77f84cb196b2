"""Output shapes of an op that has no rule, read off forward passes on weightless tensors.

Each output size is fitted as a sum of products of staircases `(n + offset) // stride`, which
covers slices, windows, flattening and joining. A size that follows no such formula is unknown.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from torchpipes.errors import Error, ShapeError
from torchpipes.graph.layer import Layer
from torchpipes.graph.weightless import META, dtype_guesses, rehearsal
from torchpipes.shapes import Dim, Shape, Size
from torchpipes.shapes.dim import BatchSymbol, from_expression, substitute
from torchpipes.shapes.shape import symbols_in
from torchpipes.training.randomness import CPU

Point = Mapping[Any, int]  # a value for each unknown

_BASES = (12, 48, 240, 672, 960)  # tried in turn, for a module that needs a multiple of something
_MAX_STRIDE = 128
_FAR = 1200
_MAX_VALUES = 2**24  # in the inputs of a pass that needs real data


def trace_shapes(layer: Layer) -> list[Shape]:
    """The layer's output shapes, with the relations to its input's unknown sizes."""
    with rehearsal(), torch.no_grad():
        try:
            return _Tracer(layer, META).shapes()
        except Exception as error:
            if not _needs_data(error):
                raise
        return _Tracer(layer, CPU).shapes()


def _needs_data(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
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
        self._base, self._dtypes, self._outputs = self._first_pass()
        self._data_dependent = self._data_dependent_axes() if device == CPU else set()

    def shapes(self) -> list[Shape]:
        # Unknowns that the module needs to be equal cannot move alone, so they move as one.
        free = [[symbol] for symbol in self._symbols if self._sizes(self._moved([symbol]))]
        tied = [symbol for symbol in self._symbols if [symbol] not in free]
        groups = [*free, tied] if tied else free
        if tied and not self._sizes(self._moved(tied)):
            raise ShapeError("The module fails when an unknown size changes. State that size, or give a shape rule.")
        all_stated = all(shape.dtype is not None for shape in self._layer.shapes_in)
        return [
            Shape(
                [self._formula(groups, number, axis) for axis in range(tensor.ndim)],
                tensor.dtype if all_stated else None,
            )
            for number, tensor in enumerate(self._outputs)
        ]

    def _first_pass(self) -> tuple[Point, Sequence[torch.dtype], list[torch.Tensor]]:
        errors = []
        for value in _BASES if self._symbols else _BASES[:1]:
            point = {symbol: _BASES[0] if isinstance(symbol, BatchSymbol) else value for symbol in self._symbols}
            for dtypes in dtype_guesses(shape.dtype for shape in self._layer.shapes_in):
                try:
                    outputs = self._forward(point, dtypes)
                except Error:
                    raise
                except Exception as error:
                    errors.append(error)
                else:
                    return point, dtypes, outputs
        cause = next(filter(_needs_data, errors), errors[0])
        raise ShapeError(f"The module fails on this input: {type(cause).__name__}: {cause}") from cause

    def _data_dependent_axes(self) -> set[tuple[int, int]]:
        """The outputs and axes whose size changes with the input's values, as that of `x[x > 0]` does."""
        axes = set()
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
        if sizes is not None and [len(size) for size in sizes] != [tensor.ndim for tensor in self._outputs]:
            raise ShapeError("The number of the module's output axes changes with an unknown size.")
        return sizes

    def _moved(self, group: Sequence[Any]) -> Point:
        """The base point with some unknowns far away, at multiples, which keep any divisibility."""
        # A recurrent layer takes a step for each position, and real data takes memory.
        is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in self._module.modules())
        n_values = sum(math.prod(map(int, shape.substitute(self._base))) for shape in self._layer.shapes_in)
        is_costly = is_recurrent or (self._device == CPU and n_values * _FAR > _MAX_VALUES)
        far = {
            symbol: self._base[symbol] * (2 if is_costly else max(_FAR // self._base[symbol], 2)) for symbol in group
        }
        return {**self._base, **far}

    def _formula(self, groups: list[list[Any]], number: int, axis: int) -> Size:
        def size_at(point: Point) -> int | None:
            sizes = self._sizes(point)
            return None if sizes is None else sizes[number][axis]

        if (number, axis) in self._data_dependent:
            return Dim()
        start = self._outputs[number].shape[axis]
        stairs = [self._staircase(group, size_at) for group in groups if size_at(self._moved(group)) != start]
        if None in stairs:
            return Dim()
        formula = _multilinear([stair for stair in stairs if stair], lambda moves: size_at({**self._base, **moves}))
        tried = (dict(zip(self._symbols, key, strict=True)) for key, sizes in self._seen.items() if sizes)
        holds = formula is not None and all(substitute(formula, point) == size_at(point) for point in list(tried))
        return formula if holds and formula is not None else Dim()

    def _staircase(self, group: list[Any], size_at: Any) -> tuple[Size, Point] | None:
        """How often the size has risen since the base point, and where it first does."""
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


def example_tensor(sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Random numbers, or zeros, which are valid as indices and mask nothing."""
    return torch.randn(sizes, dtype=dtype) if dtype.is_floating_point else torch.zeros(sizes, dtype=dtype)
