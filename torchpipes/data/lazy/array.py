"""The pandas column of lazy tensors: a loader, and for each row the number of its item."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.lazy.loader import JoinedSource, Loader
from torchpipes.data.lazy.sources import ListSource

_NOTHING = Loader(ListSource([]))


@dataclass(frozen=True)
class LazyItem:
    """One cell of a lazy column. `materialize` loads it."""

    loader: Loader
    id: int

    def as_column(self) -> LazyTensor:
        return LazyTensor(self.loader, np.array([self.id]))

    def __repr__(self) -> str:
        shape = self.loader.shape
        return f"<tensor[{'?' if shape is None else 'x'.join(str(size or '?') for size in shape)}]>"


class LazyTensorDtype(ExtensionDtype):
    name = "lazy_tensor"
    type = LazyItem
    na_value = pd.NA

    @classmethod
    def construct_array_type(cls) -> Any:
        return LazyTensor

    def __repr__(self) -> str:
        return self.name


class LazyTensor(ExtensionArray):
    """A pandas column of tensors. Slicing, filtering, joining and printing load nothing.

    Make one with `as_lazy_tensor`, and load it with `materialize`.

    Args:
        loader: What reads the tensors.
        ids: For each row, the index of its item in `loader`, or -1 if it is missing.

    Example:
        >>> import torch
        >>> column = tp.as_lazy_tensor(torch.zeros(100, 3, 8, 8))
        >>> isinstance(column, tp.LazyTensor), column[0]
        (True, <tensor[3x8x8]>)
    """

    def __init__(self, loader: Loader, ids: Array) -> None:
        self.loader, self.ids = loader, ids

    @property
    def dtype(self) -> LazyTensorDtype:
        return LazyTensorDtype()

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, key: Any) -> Any:
        ids = self.ids[key if isinstance(key, tuple) else check_array_indexer(self, key)]
        if np.ndim(ids):
            return type(self)(self.loader, ids)
        return pd.NA if ids == MISSING else LazyItem(self.loader, int(ids))

    def __setitem__(self, key: Any, value: Any) -> None:
        is_one = not pd.api.types.is_list_like(value)
        given = self._from_sequence([value] if is_one else value)
        both = self._concat_same_type([self, given])
        if both.loader is not self.loader:  # views of our ids keep the old loader
            self.loader, self.ids = both.loader, both.ids[: len(self)]
        self.ids[check_array_indexer(self, key)] = both.ids[-1] if is_one else both.ids[len(self) :]

    def __eq__(self, other: object) -> Any:
        if isinstance(other, pd.Series | pd.DataFrame | pd.Index):
            return NotImplemented
        others: Any = other if pd.api.types.is_list_like(other) else [other] * len(self)
        return np.array([type(a) is type(b) is LazyItem and a == b for a, b in zip(self, others, strict=True)], bool)

    def isna(self) -> Array:
        return np.asarray(self.ids == MISSING)

    def copy(self) -> Self:
        return type(self)(self.loader, self.ids.copy())

    def take(self, indexer: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        taken = type(self)(self.loader, np.asarray(take(self.ids, indexer, allow_fill=allow_fill, fill_value=MISSING)))
        if allow_fill and not pd.isna(fill_value):
            taken[np.asarray(indexer) == -1] = fill_value
        return taken

    def _values_for_factorize(self) -> tuple[Array, int]:
        return self.ids, MISSING

    def _values_for_argsort(self) -> Array:
        return self.ids

    @classmethod
    def _from_factorized(cls, values: Array, original: LazyTensor) -> Self:
        return cls(original.loader, values)

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        if isinstance(scalars, cls):
            return scalars.copy() if copy else scalars
        cells = []
        for cell in scalars:
            if not isinstance(cell, LazyItem) and pd.isna(cell) is not True:
                raise TypeError(f"A lazy column cannot hold a {type(cell).__name__}. Use as_lazy_tensor.")
            cells.append((cell if isinstance(cell, LazyItem) else LazyItem(_NOTHING, MISSING)).as_column())
        return cls._concat_same_type(cells)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[LazyTensor]) -> Self:
        loaders = list(dict.fromkeys(one.loader for one in to_concat if one.loader is not _NOTHING)) or [_NOTHING]
        if len(loaders) == 1:
            return cls(loaders[0], np.concatenate([np.empty(0, np.int64), *(one.ids for one in to_concat)]))
        source = JoinedSource([part for loader in loaders for part in _parts(loader)])
        starts = dict(zip(loaders, np.cumsum([0, *(len(one.source) for one in loaders)]), strict=False))
        shifted = [np.where(one.isna(), MISSING, one.ids + starts.get(one.loader, 0)) for one in to_concat]
        return cls(Loader(source), np.concatenate(shifted))


def _parts(loader: Loader) -> Sequence[Loader]:
    """The loaders inside a joined loader, so that repeated concatenation stays flat."""
    return loader.source.parts if isinstance(loader.source, JoinedSource) and not loader.steps else [loader]
