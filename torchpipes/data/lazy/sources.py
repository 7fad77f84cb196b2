"""Where the tensors of a lazy column come from."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipes.data.arrays import Array
from torchpipes.data.lazy.extras import require
from torchpipes.errors import DataError, listing

type RowShape = tuple[int | None, ...]  # without the batch axis
type Shared = dict[Any, Any]  # a cache for one batch, so that columns from one dataset read it once

IMAGE_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
BYTES_PER_READ = 2**24


class Source:
    """Numbered tensors. `shape` is that of one, or None if nothing is known of it."""

    shape: RowShape | None = None
    is_mapped = False  # memory-mapped, so the operating system caches it
    is_opaque = False  # its items come from the user's code, so `stored_bytes` lacks them

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, ids: Array, shared: Shared) -> Tensor | Iterator[Tensor]:
        """Copies of some items: as one tensor, or one by one."""
        raise NotImplementedError

    def describe(self, id: int) -> str:
        """How error messages refer to an item."""
        return f"item {id}"

    def stored_bytes(self, ids: Array) -> Iterator[Any]:
        """The raw bytes of some items, for a checksum. That is cheaper than decoding them, and machine-independent."""
        return iter(())


class ArraySource(Source):
    """The rows of an array in memory or in a memory-mapped file, which pickles as its path."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape = array, array.shape[1:]
        self._file = _mapped_file(array)
        self.is_mapped = self._file is not None

    def __len__(self) -> int:
        return len(self._array)

    def read(self, ids: Array, shared: Shared) -> Tensor:
        rows = np.asarray(self._array)[ids]
        return torch.from_numpy(np.ascontiguousarray(rows, rows.dtype.newbyteorder("=")))

    def describe(self, id: int) -> str:
        return f"item {id}" if self._file is None else f"item {id} of {self._file.filename}"

    def stored_bytes(self, ids: Array) -> Iterator[Any]:
        n_rows = 1 + BYTES_PER_READ // (1 + self._array[:1].nbytes)
        return (self.read(ids[start : start + n_rows], {}).numpy() for start in range(0, len(ids), n_rows))

    def __copy__(self) -> ArraySource:
        twin = ArraySource(self._array)  # `__reduce__` would map the file again
        twin.shape = self.shape
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        array, file, declared = self._array, self._file, {"shape": self.shape}
        if file is None or file.filename is None or file.mode == "c":  # its changes are not in the file
            return ArraySource, (array if file is None else np.array(array),), declared  # joblib would map it anew
        offset = file.offset + array.ctypes.data - file.ctypes.data
        return _mapped_again, (file.filename, array.shape, array.dtype, offset, array.strides), declared


def _mapped_file(array: Any) -> np.memmap[Any, Any] | None:
    """The user's file behind an array. joblib's temporary files only carry arrays from memory to its workers."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return None
    return None if Path(array.filename or "").parent.name.startswith("joblib_memmapping_folder") else array


def _mapped_again(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> ArraySource:
    return ArraySource(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides))


class ListSource(Source):
    """Tensors in memory, whose sizes may differ."""

    def __init__(self, items: Sequence[Tensor]) -> None:
        self._items = items
        shapes = {item.shape for item in items if item.numel()}
        if len(set(map(len, shapes))) > 1:
            raise DataError(f"The rows need the same number of axes, got the shapes {listing(map(tuple, shapes), 4)}.")
        self.shape = common_shape(list(shapes))

    def __len__(self) -> int:
        return len(self._items)

    def read(self, ids: Array, shared: Shared) -> Iterator[Tensor]:
        return (self._items[id].clone() for id in ids.tolist())

    def stored_bytes(self, ids: Array) -> Iterator[Any]:
        for item in self.read(ids, {}):
            yield np.array(item.shape, np.int64)
            yield item.flatten().view(torch.uint8).numpy()


class DatasetSource(Source):
    """One element of each item of a map-style dataset."""

    is_opaque = True

    def __init__(self, dataset: Any, key: int | str | None) -> None:
        self._dataset, self._key = dataset, key

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, ids: Array, shared: Shared) -> Iterator[Tensor]:
        key = (id(self._dataset), ids.tobytes())
        if key not in shared:
            shared[key] = [self._dataset[number] for number in ids.tolist()]
        return (as_tensor(self._element(item)) for item in shared[key])

    def describe(self, id: int) -> str:
        return f"item {id} of the {type(self._dataset).__name__}"

    def _element(self, item: Any) -> Any:
        if self._key is not None:
            return item[self._key]
        if isinstance(item, Mapping):
            raise DataError(f"It is a dict. Pass one of {listing(item)} to as_lazy_tensor as key=.")
        return item[0] if isinstance(item, tuple) else item


class FileSource(Source):
    """One `.npy` file for each item."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = np.array(paths, np.dtypes.StringDType())

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, ids: Array, shared: Shared) -> Iterator[Tensor]:
        return map(self._decoded, self._paths[ids].tolist())

    def describe(self, id: int) -> str:
        return f"the file {self._paths[id]}"

    def stored_bytes(self, ids: Array) -> Iterator[Any]:
        for path in self._paths[ids]:
            with suppress(OSError):  # reading reports it, with its row
                yield Path(path).read_bytes()

    def _decoded(self, path: str) -> Tensor:
        return as_tensor(np.load(path, allow_pickle=False))


class ImageSource(FileSource):
    """Image files as `(channels, height, width)`, turned upright as their EXIF data say."""

    def __init__(self, paths: Sequence[str], mode: str, background: float | None) -> None:
        super().__init__(paths)
        self._mode, self._background, self.shape = mode, background, (IMAGE_CHANNELS[mode], None, None)
        require("PIL", "Reading images")

    def _decoded(self, path: str) -> Tensor:
        from torchpipes.data.lazy.images import read_image  # it needs Pillow

        return as_tensor(read_image(path, self._mode, self._background))


def as_tensor(item: Any) -> Tensor:
    """A copy of a tensor, an array, numbers or a Pillow image."""
    if isinstance(item, Tensor):
        return item.detach().as_subclass(Tensor).to("cpu", copy=True)
    array = np.asarray(item)
    if array.dtype.kind not in "biuf":
        raise DataError(f"A tensor holds numbers, got {type(item).__name__} with {array.dtype} values.")
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    is_image = hasattr(item, "getbands")
    return torch.atleast_3d(tensor).permute(2, 0, 1).contiguous() if is_image else tensor


def common_shape(shapes: Sequence[RowShape | None]) -> RowShape | None:
    """The shape that has None where these differ."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) != 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known, strict=True))


def fits(shape: Sequence[int | None], wanted: RowShape) -> bool:
    """Whether two shapes agree wherever both know a size."""
    return len(shape) == len(wanted) and all(a == b or None in (a, b) for a, b in zip(shape, wanted, strict=True))
