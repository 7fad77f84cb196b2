"""A lazy column as the input of a network."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchpipes.data.arrays import Array
from torchpipes.data.column import Column
from torchpipes.data.inputs import Input
from torchpipes.data.lazy.loader import Loader, Rows, as_floats
from torchpipes.data.lazy.sources import RowShape, Shared, fits
from torchpipes.errors import DataError, advice

LENGTHS = "__lengths"  # appended to an input's id to name the input with its rows' lengths
_FAR_ABOVE_ONE = 2  # interpolation and noise overshoot a little


@dataclass(frozen=True, eq=False)
class LazyInput(Input):
    """One lazy column, whose rows have `shape`. If its first size is None, they are padded with zeros.

    Any further columns are numbers, which follow its values on axis 1.

    Attributes:
        takes_bytes: The rows were bytes in training, so other whole numbers would come in on another scale.
        n_codes: The size of the embedding that reads the rows.
    """

    shape: RowShape
    takes_bytes: bool = False
    n_codes: int | None = None

    @property
    def name(self) -> str:
        return next(iter(self.columns))

    @property
    def column(self) -> Column:
        return self.columns[self.name]

    @property
    def loader(self) -> Loader:
        assert self.column.loader is not None
        return self.column.loader

    @property
    def is_padded(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def beside(self) -> Input | None:
        """The further columns, if there are any."""
        return Input(dict(list(self.columns.items())[1:]), self.dtype) if len(self.columns) > 1 else None

    def read(self, start: int, stop: int) -> Tensor:
        values = self.batch(np.arange(start, stop), lambda position: f"The row {start + position}", {})[0]
        return values if self.beside is None else torch.cat([values, self.beside.read(start, stop)], 1)

    def ids(self, positions: Array) -> Array:
        """The items of the rows at these positions."""
        column = self.column
        return column.data[positions if column.rows is None else column.rows[positions]]

    def batch(self, positions: Array, name_row: Callable[[int], str], shared: Shared) -> tuple[Tensor, Tensor | None]:
        """Some rows of the lazy column as the network takes them, and their lengths if they are padded."""
        return self.joined(self.loader.read(self.ids(positions), name_row, shared), name_row)

    def joined(self, rows: Rows, name_row: Callable[[int], str]) -> tuple[Tensor, Tensor | None]:
        """Check rows that were read, and make one tensor of them. Also returns their lengths if they are padded."""
        shapes = [rows.shape[1:]] * len(rows) if isinstance(rows, Tensor) else [row.shape for row in rows]
        self._check(shapes, name_row)
        if isinstance(rows, list):
            rows = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        if self.takes_bytes and rows.dtype != torch.uint8:
            self._require_scale_of_bytes(rows, name_row)
        if self.dtype.is_floating_point:
            rows = as_floats(rows)
        elif rows.is_floating_point():
            raise DataError(f"{name_row(0)} holds floats, but the network takes whole numbers, as in its first row.")
        values = rows.to(self.dtype).contiguous()
        if not values.sum().isfinite() and not (finite := values.isfinite().reshape(len(values), -1).all(1)).all():
            raise DataError(
                f"{name_row(int(finite.int().argmin()))} has values that are missing, infinite, or too large for "
                "float32. Drop the row, or replace them in a step from pipeop_preproc_torch."
            )
        if self.n_codes is not None and (is_unknown := (values < 0) | (values >= self.n_codes)).any():
            raise DataError(
                f"{name_row(int(is_unknown.nonzero()[0, 0]))} has the code {int(values[is_unknown][0])}, but the "
                f"embedding has 0 to {self.n_codes - 1}. Raise num_embeddings, or give all unknown tokens one code."
            )
        return values, torch.tensor([shape[0] for shape in shapes]) if self.is_padded else None

    def _require_scale_of_bytes(self, rows: Tensor, name_row: Callable[[int], str]) -> None:
        if rows.is_floating_point() and (self.loader.active_steps or not (rows > _FAR_ABOVE_ONE).any()):
            return  # steps may lead to any scale
        peaks = rows.reshape(len(rows), -1).double().nan_to_num().amax(1)
        raise DataError(
            f"{name_row(int(peaks.argmax()))} holds {rows.dtype} values up to {peaks.max():g}, but the network was "
            "trained on bytes, which are scaled to 0 to 1. Divide by the largest possible value, such as 255."
        )

    def _check(self, shapes: list[torch.Size], name_row: Callable[[int], str]) -> None:
        wanted = self.shape
        for shape in dict.fromkeys(shapes):
            if not shape.numel():
                raise DataError(f"{name_row(shapes.index(shape))} is empty. Drop such rows.")
            if not fits(shape, wanted):
                fix = _fix_for(shape, wanted)
                raise DataError(f"{name_row(shapes.index(shape))} has the shape {tuple(shape)}, not {wanted}. {fix}")
            wanted = (None, *shape[1:]) if self.is_padded else tuple(shape)  # the rows of one batch must agree


def _fix_for(shape: torch.Size, wanted: RowShape) -> str:
    if len(shape) != len(wanted):
        return "All rows need the axes of the first training row."
    if len(shape) > 2:
        resizing = 'For images, put po("trafo_resize", size=(height, width)) before the ingress op.'
        return advice(graph=resizing, preset="Give all images one size, or set the learner's size.")
    if fits(shape[1:], wanted[1:]):
        padding = f"For sequences of any length, pass shape={(None, None, *wanted[1:])} to the ingress op."
        return advice(graph=padding, preset="Give all rows one length.")
    return "Only a row's first axis is padded, so sequences need the shape (length, features)."
