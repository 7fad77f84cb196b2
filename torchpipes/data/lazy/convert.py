"""To a lazy column and back."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchpipes.data.arrays import MISSING
from torchpipes.data.lazy.array import LazyItem, LazyTensor
from torchpipes.data.lazy.loader import Loader, of_one_dtype
from torchpipes.data.lazy.sources import (
    IMAGE_CHANNELS,
    ArraySource,
    DatasetSource,
    FileSource,
    ImageSource,
    ListSource,
    RowShape,
    Source,
    as_tensor,
    fits,
)
from torchpipes.errors import DataError, ParamError, listing


def as_lazy_tensor(
    data: Any,
    shape: Sequence[int | None] | None = None,
    *,
    key: int | str | None = None,
    mode: Literal["RGB", "L", "RGBA"] = "RGB",
    background: float | None = 0.5,
) -> Any:
    """Make a column with one tensor for each row. Nothing is loaded or copied from files, arrays and datasets.

    Args:
        data: A tensor or an array, whose first axis is the rows; the path of a `.npy` file, which is
            memory-mapped; a list of paths, of images or of `.npy` files; a list of sequences;
            or a map-style torch `Dataset`.
        shape: `(None, ...)`, where the data do not tell it. None on axis 1 declares sequences of any length.
        key: The element of a dataset's items. By default the item itself, or the first of a tuple.
        mode: The channels that image files are converted to.
        background: The gray, from 0 to 1, behind what is transparent in a file, unless `mode` is "RGBA". Both
            black and white show against the default. None ignores transparency.

    Returns:
        For a Series, a Series with its index. For all else, a `LazyTensor`, which is a pandas array.

    Example:
        >>> import torch
        >>> images = tp.as_lazy_tensor(torch.zeros(4, 1, 8, 8))
        >>> tp.as_task_classif({"image": images, "y": [0, 1, 0, 1]}, "y").feature_types
        {'image': 'lazy_tensor'}
    """
    if mode not in IMAGE_CHANNELS:
        raise ParamError(f"mode must be one of {listing(IMAGE_CHANNELS)}, got {mode!r}.")
    if background is not None and not (isinstance(background, int | float) and 0 <= background <= 1):
        raise ParamError(f"background must be None or a gray from 0 (black) to 1 (white), got {background!r}.")
    if key is not None and not isinstance(data, torch.utils.data.Dataset):
        raise ParamError(f"key= picks from the items of a torch Dataset, but this is a {type(data).__name__}.")
    column = _column(data, key, partial(ImageSource, mode=mode, background=background))
    if shape is not None:
        source = copy.copy(column.loader.source)
        source.shape = _declared(shape, source.shape)
        column.loader = replace(column.loader, source=source)
    return pd.Series(column, data.index, name=data.name) if isinstance(data, pd.Series) else column


def _column(data: Any, key: int | str | None, images: Callable[[list[str]], Source]) -> LazyTensor:
    if is_lazy_tensor(data):
        return _lazy_array(data).copy()
    if isinstance(data, torch.utils.data.Dataset):
        source = _from_dataset(data, key)
    elif isinstance(data, str | os.PathLike):
        source = _from_file(os.fspath(data))
    elif isinstance(data, Tensor):
        source = _from_array((data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True))
    elif isinstance(data, np.ndarray) and (data.ndim != 1 or data.dtype.kind not in "OUT"):
        source = _from_array(data)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | Set | bytes) and not _is_table(data):
        return _from_cells(list(data), images)
    else:
        raise DataError(
            "as_lazy_tensor takes a tensor, an array, the path of a .npy file, a list of paths or of "
            f"sequences, or a torch Dataset, got a {type(data).__name__}."
        )
    return LazyTensor(Loader(source), np.arange(len(source)))


def _is_table(data: Any) -> bool:
    return len(getattr(data, "shape", ())) > 1


def _from_dataset(dataset: Any, key: int | str | None) -> Source:
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise DataError(f"Rows are drawn by number, so the {type(dataset).__name__} needs __len__ and __getitem__.")
    return DatasetSource(dataset, key)


def _from_file(path: str) -> Source:
    if not path.endswith(".npy"):
        raise DataError(f"One path must be that of a .npy file, got {path!r}. For images, pass a list of paths.")
    try:
        return _from_array(np.lib.format.open_memmap(os.path.abspath(path), mode="r"))
    except (OSError, ValueError) as error:
        raise DataError(f"The file {path} cannot be mapped: {error}") from error


def _from_array(array: Any) -> Source:
    if not array.ndim or array.dtype.kind not in "biuf":
        raise DataError(f"An array needs rows and real numbers, got {array.dtype} values of the shape {array.shape}.")
    return ArraySource(array)


def _from_cells(cells: list[Any], images: Callable[[list[str]], Source]) -> LazyTensor:
    is_there = np.array([not (pd.api.types.is_scalar(cell) and pd.isna(cell)) for cell in cells], bool)
    present = [cell for cell, is_kept in zip(cells, is_there, strict=True) if is_kept]
    if present and all(isinstance(cell, LazyItem) for cell in present):
        return LazyTensor._from_sequence(cells)
    return LazyTensor(Loader(_source_of(present, images)), np.where(is_there, is_there.cumsum() - 1, MISSING))


def _source_of(cells: list[Any], images: Callable[[list[str]], Source]) -> Source:
    if cells and all(isinstance(cell, str | os.PathLike) for cell in cells):
        paths = [os.path.abspath(path) for path in cells]
        return FileSource(paths) if all(path.endswith(".npy") for path in paths) else images(paths)
    items = []
    for cell in cells:
        try:
            items.append(as_tensor(cell))
        except ValueError as error:
            raise DataError(f"The cell {cell!r:.60} is no tensor. {error}") from error
    return ListSource(of_one_dtype(items))


def _declared(shape: Sequence[int | None], known: RowShape | None) -> RowShape:
    is_shape = isinstance(shape, tuple | list) and all(size is None or isinstance(size, int) for size in shape)
    if not (is_shape and shape and shape[0] is None):
        raise ParamError(f"shape starts with None for the rows, as in (None, 3, 32, 32), got {shape!r}.")
    if known is not None and not fits(shape[1:], known):
        raise DataError(f"shape is {tuple(shape)}, but the data have {(None, *known)}.")
    return tuple(shape[1:])


def is_lazy_tensor(x: object) -> bool:
    """Tell whether a value is a lazy column.

    Args:
        x: Any value.

    Returns:
        True for a `LazyTensor`, and for a Series that holds one.

    Example:
        >>> tp.is_lazy_tensor(tp.as_lazy_tensor([[1, 2], [3]])), tp.is_lazy_tensor([[1, 2], [3]])
        (True, False)
    """
    return isinstance(x.array if isinstance(x, pd.Series) else x, LazyTensor)


def lazy_shape(x: Any) -> RowShape | None:
    """Get the shape of a lazy column without loading it.

    Args:
        x: A `LazyTensor`, or a Series that holds one.

    Returns:
        The shape, with None for the rows and for unknown sizes. None if nothing is known.

    Example:
        >>> import torch
        >>> tp.lazy_shape(tp.as_lazy_tensor(torch.zeros(100, 3, 8, 8)))
        (None, 3, 8, 8)
    """
    shape = _lazy_array(x).loader.shape
    return None if shape is None else (None, *shape)


def materialize(x: Any, device: str | torch.device = "cpu", rbind: bool = False) -> Any:
    """Load the tensors of a lazy column.

    Args:
        x: A lazy column, one of its cells, or a frame or dict of columns.
        device: Where to put the tensors.
        rbind: Stack the rows into one tensor. They need one shape.

    Returns:
        For a column, a list with one tensor for each row, or with `rbind` one tensor. For a cell, its tensor.
        For a frame or a dict, a dict in which the lazy columns are loaded.

    Example:
        >>> tp.materialize(tp.as_lazy_tensor([[1, 2], [3]]))
        [tensor([1, 2]), tensor([3])]
    """
    shared: dict[Any, Any] = {}

    def loaded(column: Any) -> Any:
        array = _lazy_array(column)
        labels = column.index if isinstance(column, pd.Series) else range(len(array))
        if not len(array):
            return torch.empty(0, *(size or 0 for size in array.loader.shape or ()), device=device) if rbind else []
        rows = array.loader.read(array.ids, lambda position: f"The row {labels[position]}", shared)
        if not rbind:
            return [row.to(device) for row in rows]
        if isinstance(rows, list):
            shapes = dict.fromkeys(tuple(row.shape) for row in rows)
            raise DataError(f"rbind needs rows of one shape, got {listing(shapes, 3)}.")
        return rows.to(device)

    if isinstance(x, LazyItem):
        return loaded(x.as_column())[0]
    if isinstance(x, pd.DataFrame | Mapping):
        return {name: loaded(column) if is_lazy_tensor(column) else column for name, column in x.items()}
    return loaded(x)


def _lazy_array(x: Any) -> LazyTensor:
    array = x.array if isinstance(x, pd.Series) else x
    if not isinstance(array, LazyTensor):
        raise DataError(f"Expected a lazy column, as as_lazy_tensor makes it, got a {type(x).__name__}.")
    return array
