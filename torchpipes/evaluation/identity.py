"""What must stay the same for a storage's scores to be comparable with new ones."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchpipes.data.column import Array, Column
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.graph.graph import Graph
from torchpipes.params import Configurable
from torchpipes.training.identity import SAMPLED_DATASET_ROWS, SAMPLED_ROWS
from torchpipes.training.randomness import seeded


def digests(**parts: Any) -> dict[str, str]:
    """A checksum of each part that is the same in every process."""
    texts = {name: re.sub(r"0x[0-9a-fA-F]+", "", " ".join(_words(part))) for name, part in parts.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}


def _hashed(value: Array | torch.Tensor) -> str:
    array = value if isinstance(value, np.ndarray) else value.detach().cpu().numpy()
    return hashlib.sha256(array.tobytes()).hexdigest()


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, np.ndarray | torch.Tensor):
        yield _hashed(value)
    elif (parts := _parts(value)) is None:
        yield repr(value)
    else:
        for part in parts:
            yield from _words(part)


def _values(column: Column) -> list[Any]:
    """As in a checkpoint: a checksum of lazy tensors, some rows to show the steps, and more of a dataset's."""
    if (loader := column.loader) is None:
        return [column.read()]
    ids = column.read()
    sample = ids[at_most(SAMPLED_DATASET_ROWS if loader.source.is_opaque else SAMPLED_ROWS, len(ids))]
    with seeded(0):
        rows = [_hashed(loader.read(one, lambda _: "A row")[0]) for one in sample.reshape(-1, 1)]
    return [ids, loader.checksum(ids), rows]


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Task):
        hashed = pd.util.hash_pandas_object(value.truth(), index=False).to_numpy()
        features = {name: (column.kind, column.levels, *_values(column)) for name, column in value.columns.items()}
        return [repr(value), hashed, value.weights, value.groups, features]
    if isinstance(value, Graph):
        return [value.edges, value.pipeops]
    if isinstance(value, Configurable):
        values = {name: one for name, one in value.param_set.values.items() if not name.endswith("progress")}
        return [type(value), value.id, value.config, values]
    if isinstance(value, type):  # the methods count if they are the user's
        is_library = value.__module__.partition(".")[0] in ("torch", "sklearn")
        has_own_code = not is_library and (not value.__module__.startswith("torchpipes") or "_token" in vars(value))
        members = [one for one in vars(value).values() if has_own_code and isinstance(one, FunctionType)]
        return [value.__qualname__, members, vars(value).get("module_generator")]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return list(value) if isinstance(value, list | tuple) else None
