"""Categories as numbers, and pooling rare ones."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from torchpipes.data.arrays import Array
from torchpipes.data.column import CATEGORIES, Codebook, Column
from torchpipes.data.names import free_names
from torchpipes.errors import DataError
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpColumnwise, builtin

OTHER = ".OTHER"


def _contrasts(method: str, levels: Sequence[Hashable]) -> tuple[Array, Sequence[Hashable]]:
    """One row for each new feature, with its value for each level; and the features' suffixes."""
    size = len(levels)
    if method in ("one-hot", "treatment") or size < 2:
        first = method != "one-hot"
        return np.eye(size)[first:], levels[first:]
    if method == "sum":
        matrix = np.eye(size)[:-1] - np.eye(size)[-1]
    elif method == "helmert":
        matrix = (np.diag(np.arange(size)) - np.tri(size, k=-1))[1:]
    else:
        basis, triangle = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, size), size - 1))
        matrix = (basis * np.sign(np.diag(triangle))).T[1:]
    return matrix, range(1, size)


@builtin
class Encode(PipeOpColumnwise):
    """Categorical and logical features as numbers, named `<feature>.<level>`.

    A level that is missing, new, or absent from the training rows is all zeros.
    """

    default_id, kinds = "encode", CATEGORIES

    class Params(ColumnParams):
        method: Literal["one-hot", "treatment", "helmert", "poly", "sum"] = "one-hot"
        max_levels: PositiveInt = Field(256, description="A feature with more levels is refused.")

    def _fit_column(self, name: str, column: Column) -> tuple[Codebook, dict[str, Array]]:
        if len(column.levels) > (most := self.param_vals.max_levels):
            raise DataError(
                f"The feature {name!r} has {len(column.levels):,} levels, more than max_levels={most}. If it is an "
                f'id, drop it; else put po("collapsefactors", max_levels={most}) first.'
            )
        matrix, suffixes = _contrasts(self.param_vals.method, column.levels)
        with_neutral = np.pad(matrix, ((0, 0), (0, 1))).astype(np.float32)
        names = free_names([f"{name}.{suffix}" for suffix in suffixes])  # the levels 1 and "1" print alike
        return Codebook.of_seen(column), dict(zip(names, with_neutral, strict=True))

    def _transform_column(self, name: str, column: Column, learned: Any) -> Mapping[str, Column]:
        codebook, tables = learned
        codes = column.recode(codebook, ())
        return {new_name: codes.map(table.take) for new_name, table in tables.items()}


@builtin
class CollapseFactors(PipeOpColumnwise):
    """Pools rare levels, and at prediction new ones, into the level `.OTHER`."""

    default_id, kinds = "collapsefactors", ("factor", "ordered")

    class Params(ColumnParams):
        min_count: PositiveInt = Field(2, description="A level needs this many training rows to stay.")
        max_levels: Annotated[int, Field(ge=2)] = Field(64, description="The most levels, `.OTHER` included.")

    def _fit_column(self, name: str, column: Column) -> tuple[Codebook, list[Hashable]]:
        counts, n_slots = column.counts(), min(len(column.levels), self.param_vals.max_levels - 1)
        frequent = np.sort(np.argsort(-counts, kind="stable")[:n_slots])
        earlier_pool = OTHER if column.steps else None  # in a raw column, that is a label like any other
        kept = {
            column.levels[code]: slot
            for slot, code in enumerate(frequent.tolist())
            if counts[code] >= self.param_vals.min_count and column.levels[code] != earlier_pool
        }
        # Slots stay, used or not, so that all folds of a task have the same width.
        by_slot = {slot: level for level, slot in kept.items()}
        names = free_names([*(f".UNUSED{slot}" for slot in range(n_slots)), OTHER], kept)
        return Codebook(kept, n_slots), [by_slot.get(slot, name) for slot, name in enumerate(names)]

    def _transform_column(self, name: str, column: Column, learned: Any) -> Mapping[str, Column]:
        return {name: column.recode(*learned)}
