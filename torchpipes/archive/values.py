"""Nested Python values as JSON, with their tensors set aside."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 64


def encode(value: Any, tensors: dict[str, torch.Tensor], path: str = "", depth: int = 0) -> Any:
    """JSON for a value. What JSON lacks becomes `{tag: content}`; tensors are added to `tensors`."""
    if depth > MAX_DEPTH:
        raise TypeError(f"{path} is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        key = str(len(tensors))
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"tensor" if isinstance(value, torch.Tensor) else "array": key}
    if isinstance(value, Mapping):
        pairs = [[encode(part, tensors, f"{path}/{key}", depth + 1) for part in (key, value[key])] for key in value]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [encode(item, tensors, path, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    raise TypeError(
        f"{path} holds a {type(value).__name__}. Only numbers, text, tensors, arrays, and lists and dicts of "
        "them can be stored."
    )


def decode(data: Any, tensors: Mapping[str, torch.Tensor], depth: int = 0) -> Any:
    """The value that `encode` was given."""
    if depth > 3 * MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(data, list):
        return [decode(item, tensors, depth + 1) for item in data]
    if not isinstance(data, dict):
        return data
    [(tag, content)] = data.items()
    if tag in ("tensor", "array"):
        return tensors[content] if tag == "tensor" else tensors[content].numpy()
    if tag == "counter":
        return Counter(dict(decode(content, tensors, depth + 1)))
    makers: dict[str, Any] = {"float": float, "dict": dict, "tuple": tuple, "set": set}
    return makers[tag](decode(content, tensors, depth + 1))
