"""The columns that one input of a network is made from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchpipes.data.arrays import Array
from torchpipes.data.column import Column
from torchpipes.errors import DataError, advice, listing

_CHUNK = 8192  # rows that are transformed at a time, so that they stay in the CPU cache


@dataclass(frozen=True, eq=False)
class Input:
    """Columns side by side, as float32 numbers or as int64 codes."""

    columns: Mapping[str, Column]
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        """A new tensor of the rows from `start` up to `stop`."""
        tensor = torch.empty(stop - start, len(self.columns), dtype=self.dtype, device="cpu")
        rows = tensor.numpy()
        by_column = np.empty((len(self.columns), min(_CHUNK, len(rows))), rows.dtype)
        for offset in range(0, len(rows), _CHUNK):
            part = slice(start + offset, min(start + offset + _CHUNK, stop))
            block = by_column[:, : part.stop - part.start]
            with np.errstate(all="ignore"):  # what goes wrong is reported below, by column
                for position, column in enumerate(self.columns.values()):
                    block[position] = column.read(part)
            if not np.isfinite(block).all():
                raise self._not_finite(block)
            rows[offset : offset + _CHUNK] = block.T
        return tensor

    def _not_finite(self, block: Array) -> DataError:
        with np.errstate(all="ignore"):
            missing = [name for name, column in self.columns.items() if column.is_missing().any()]
        names = [name for name, values in zip(self.columns, block, strict=True) if not np.isfinite(values).all()]
        if missing:
            fault, ops = "missing values", 'an imputer such as po("imputemedian")'
        else:
            fault = "values that are infinite, or too large for float32"
            ops = 'po("respace") >> po("imputemedian") >> po("scale")'
        fix = advice(graph=f"Put {ops} earlier in the graph, or drop those rows.", preset="Drop or correct those rows.")
        return DataError(f"The columns {listing(missing or names)} have {fault}. {fix}")
