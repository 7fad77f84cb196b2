"""Nested Python values as JSON, with their tensors stored separately."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from torchpipes.errors import SaveError

MAX_DEPTH = 160

Describe = Callable[[Any], tuple[str, Mapping[str, Any]] | None]  # a tag and fields for a non-plain value
Makers = Mapping[str, Callable[..., Any]]  # by tag; each takes the fields by name

_SCALARS = (type(None), bool, int, float, str)
_PLAIN = frozenset({*_SCALARS, list, tuple, set, dict, torch.Tensor})


class Encoder:
    """Makes JSON of values. What JSON lacks becomes `{tag: content}`, and tensors collect in `tensors`."""

    def __init__(self, describe: Describe | None = None) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._describe = describe
        self._storages: set[int] = set()

    def encode(self, value: Any, path: str = "", depth: int = 0) -> Any:
        """JSON for a value. Errors name it by `path`."""
        if depth > MAX_DEPTH:
            raise SaveError(f"{path[:200]} is nested more than {MAX_DEPTH} levels deep.")
        if type(value) not in _PLAIN and (described := self._described(value, path)):
            return {described[0]: self._fields(described[1], path, depth)}
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, torch.Tensor):
            return {"tensor": self._store_tensor(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self._store_tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, Mapping):
            if not isinstance(value, Counter) and all(type(key) is str for key in value):
                return {"map": self._fields(value, path, depth)}
            pairs = [[self.encode(part, f"{path}/{key}", depth + 1) for part in (key, value[key])] for key in value]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple | set):
            items = [self.encode(item, path, depth + 1) for item in value]
            return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
        raise SaveError(
            f"{path} holds a {type(value).__name__}. Only numbers, text, tensors, arrays, and lists and dicts of "
            "them can be stored."
        )

    def _described(self, value: Any, path: str) -> tuple[str, Mapping[str, Any]] | None:
        try:
            return None if self._describe is None else self._describe(value)
        except SaveError as error:
            error.args, error.culprit = (f"{error}\n  It is at {path or '/'}.",), value
            raise

    def _fields(self, fields: Mapping[str, Any], path: str, depth: int) -> dict[str, Any]:
        return {name: self.encode(value, f"{path}/{name}", depth + 1) for name, value in fields.items()}

    def _store_tensor(self, tensor: torch.Tensor) -> str:
        key, tensor = str(len(self.tensors)), tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        self.tensors[key] = tensor.clone() if storage in self._storages else tensor  # safetensors refuses shared memory
        self._storages.add(storage)
        return key


def decode(data: Any, tensors: dict[str, torch.Tensor], makers: Makers, depth: int = 0) -> Any:
    """The value that was encoded. Each tensor is taken out of `tensors`, so a file cannot use one many times."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")

    def inner(item: Any) -> Any:
        return decode(item, tensors, makers, depth + 1) if isinstance(item, list | dict) else item

    if isinstance(data, list):
        return [inner(item) for item in data]
    if not isinstance(data, dict):
        return data
    [(tag, content)] = data.items()
    if tag == "float":
        return float(content)
    if tag in ("tensor", "array"):
        return tensors.pop(content) if tag == "tensor" else tensors.pop(content).numpy()
    if tag in ("tuple", "set"):
        return (tuple if tag == "tuple" else set)([inner(item) for item in content])
    if tag in ("dict", "counter"):
        pairs = {inner(key): inner(value) for key, value in content}
        return pairs if tag == "dict" else Counter(pairs)
    if tag != "map" and tag not in makers:
        raise ValueError(f"it holds a {tag[:40]!r}, which this version of torchpipes does not know")
    fields = {name: inner(value) for name, value in content.items()}
    return fields if tag == "map" else makers[tag](**fields)
