"""What must stay the same for a storage's scores to be comparable with new ones."""

import hashlib
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchpipes.data.arrays import Array
from torchpipes.data.column import Column
from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.errors import listing
from torchpipes.graph.graph import Graph
from torchpipes.origins import is_generated, package_of
from torchpipes.params import Configurable
from torchpipes.pipeops.preprocessing.spacing import Respace
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.description import Description, Node, contradiction, describe
from torchpipes.runtime.randomness import seeded
from torchpipes.training.identity import SAMPLED_DATASET_ROWS, SAMPLED_ROWS

_NOT_IN_FIRST_FORMAT = re.compile(r"progress$|\brespace(_\d+)?\.")


def digests(**parts: Any) -> dict[str, str]:
    """A checksum of each part that is the same in every process."""
    texts = {name: re.sub(r"0x[0-9a-fA-F]+", "", " ".join(_words(part))) for name, part in parts.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}


@dataclass(frozen=True)
class SearchIdentity:
    """What a search is made from. A storage has digests of the `data`, and a description of the `code`."""

    data: dict[str, Any]
    code: dict[str, Any]

    def description(self) -> Description:
        return {path: fact for name in self.code for path, fact in self._description_of(name).items()}

    def difference(self, stored_digests: dict[str, str], stored_description: Description) -> str | None:
        """How a storage's search differs from this one, if it does."""
        parts = {name: part for name, part in (self.data | self.code).items() if name in stored_digests}
        changed = [name for name, digest in digests(**parts).items() if digest != stored_digests[name]]
        if certain := [name for name in changed if name in self.data or not _has_bytecode(parts[name])]:
            return f"it differs in {listing(certain)}"
        for name in self.code:
            if found := contradiction(stored_description, self._description_of(name)):
                return f"it differs in {name!r}, as {found}"
        if changed:
            warnings.warn(
                f"This storage of version 0.1 knows {listing(changed)} only by a checksum of your compiled code, which "
                "differs now, as it does under any other Python. The search goes on. If you have changed that part "
                "yourself, the scores do not compare: use a new path.",
                stacklevel=2,
            )
        return None

    def _description_of(self, name: str) -> Description:
        return describe({name: self.code[name]}, _graph_or_task)


def _graph_or_task(value: Any) -> Node | None:
    if isinstance(value, Graph):
        ops = {f".{id}": op for id, op in value.pipeops.items()}
        return Node("a graph", {" (wiring)": sorted(map(repr, value.edges)), " (ops)": sorted(ops), **ops})
    return Node("a task", {" (data)": digests(task=value)["task"]}) if isinstance(value, Task) else None


def _has_bytecode(value: Any) -> bool:
    return isinstance(value, CodeType) or any(map(_has_bytecode, _parts(value) or ()))


def _without_respace(graph: Graph) -> list[Any]:
    """The edges and ops that version 0.1 had, whose `ppl("robustify")` lacked that op."""
    ops = {id: op for id, op in graph.pipeops.items() if not isinstance(op, Respace)}
    after = {edge.src_id: edge for edge in graph.edges if edge.src_id not in ops}
    edges = [
        edge._replace(dst_id=then.dst_id, dst_channel=then.dst_channel) if (then := after.get(edge.dst_id)) else edge
        for edge in graph.edges
        if edge.src_id in ops
    ]
    return [edges, ops]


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
    with seeded(0, borrowing=needed_by(loader)):
        rows = [_hashed(loader.read(one, lambda _: "A row")[0]) for one in sample.reshape(-1, 1)]
    return [ids, loader.checksum(ids), rows]


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Task):
        hashed = pd.util.hash_pandas_object(value.truth(), index=False).to_numpy()
        features = {name: (column.kind, column.levels, *_values(column)) for name, column in value.columns.items()}
        return [repr(value), hashed, value.weights, value.groups, features]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return list(value) if isinstance(value, list | tuple) else _parts_in_first_format(value)


def _parts_in_first_format(value: Any) -> list[Any] | None:
    """The first storages have digests of the learner and the measures, and no description. This must not change."""
    if isinstance(value, Graph):
        return _without_respace(value)
    if isinstance(value, Configurable):
        values = {name: one for name, one in value.param_set.values.items() if not _NOT_IN_FIRST_FORMAT.search(name)}
        return [type(value), value.id, value.config, values]
    if isinstance(value, type):  # the methods count if they are the user's
        is_library = package_of(value) in ("torch", "sklearn") or package_of(value).startswith("torchpipes")
        has_own_code = not is_library or is_generated(value)
        members = [one for one in vars(value).values() if has_own_code and isinstance(one, FunctionType)]
        return [value.__qualname__, members, vars(value).get("module_generator")]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    return [value.func, value.args, value.keywords] if isinstance(value, partial) else None
