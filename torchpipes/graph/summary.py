"""A table of a network's layers, made without allocating a weight."""

import math
from typing import Any

import pandas as pd
import torch

from torchpipes.graph.layer import Layer, Source
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.weightless import Probe, module_for_counting, probes_of, stand_in_for
from torchpipes.shapes import Shape, is_known
from torchpipes.shapes.dim import BatchSymbol
from torchpipes.shapes.shape import symbols_in


class Summary:
    """One row for each output of each layer. Print it, show it in a notebook, or take `to_frame()`.

    Sizes in memory are in bytes; that of an output is for one row of the batch, and 0 for a view.
    What depends on an unknown size, or cannot be foreseen, is None, and is printed as `?`.
    """

    def __init__(self, recipe: Recipe) -> None:
        layers = [*recipe.inputs, *recipe.layers]
        sources = [Source(layer, channel) for layer in layers for channel in layer.shapes_out]
        # What is the same for two values of the unknown sizes does not depend on them.
        stand_in = stand_in_for([source.shape for source in sources])
        probes = zip(probes_of(sources, stand_in), probes_of(sources, 2 * stand_in), strict=True)
        weights = {layer: _weights(layer, stand_in) for layer in layers}
        self._rows = [
            {**_place(source), **weights.pop(source.layer, _NO_WEIGHTS), **_layout(source.shape, *pair)}
            for source, pair in zip(sources, probes, strict=True)
        ]
        self.n_params: int = sum(row["params"] for row in self._rows)
        self.weight_bytes: int = sum(row["weight_bytes"] for row in self._rows)

    def to_frame(self) -> pd.DataFrame:
        """The table, indexed by op id, or by `<id>.<channel>` for an op with several outputs."""
        return pd.DataFrame(self._rows, dtype=object).set_index("op").astype({"params": int, "weight_bytes": int})

    def __repr__(self) -> str:
        shown = self._shown()
        rows = [list(shown.columns), *shown.to_numpy().tolist()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        aligned = [str.rjust if name in ("params", "weights", "per row") else str.ljust for name in rows[0]]
        lines = [
            "  ".join(pad(cell, width) for pad, cell, width in zip(aligned, row, widths, strict=True)).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, self._totals()])

    def _repr_html_(self) -> str:
        return f"{self._shown().to_html(index=False, justify='left')}<p>{self._totals()}</p>"

    def _totals(self) -> str:
        return f"{self.n_params:,} parameters, {_bytes(self.weight_bytes)}"

    def _shown(self) -> pd.DataFrame:
        def shown(row: dict[str, Any]) -> dict[str, str]:
            strides = "?" if row["strides"] is None else str(row["strides"]).replace("None", "?")
            return {
                "op": row["op"],
                "from": ", ".join(row["inputs"]),
                "shape": str(row["shape"]),
                "dtype": str(row["dtype"] or "?").removeprefix("torch."),
                "params": f"{row['params']:,}",
                "weights": _bytes(row["weight_bytes"]),
                "per row": _bytes(row["output_bytes"]),
                "memory": row["memory"] or ("?" if row["inputs"] else "input"),
                "contiguous": {True: "yes", False: "no", None: "?"}[row["contiguous"]],
                "strides": strides,
                "offset": "?" if row["offset"] is None else str(row["offset"]),
            }

        return pd.DataFrame(map(shown, self._rows))


_NO_WEIGHTS = {"params": 0, "weight_bytes": 0}


def _short_name(source: Source) -> str:
    return source.layer.label if len(source.layer.shapes_out) == 1 else source.name


def _place(source: Source) -> dict[str, Any]:
    inputs = [_short_name(one) for one in source.layer.sources]
    return {"op": _short_name(source), "inputs": inputs, "shape": source.shape}


def _weights(layer: Layer, stand_in: int) -> dict[str, int]:
    if layer.op is None:
        return _NO_WEIGHTS
    module = module_for_counting(layer, stand_in)
    parameters, buffers = (
        [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
        for tensors in (module.parameters(), module.buffers())
    )
    return {
        "params": sum(parameter.numel() for parameter in parameters),
        "weight_bytes": sum(tensor.nbytes for tensor in (*parameters, *buffers)),
    }


def _layout(shape: Shape, first: Probe, second: Probe) -> dict[str, Any]:
    def settled(one: Any, other: Any) -> Any:
        return one if one == other and first.knows_layout else None

    a, b = first.tensor, second.tensor
    one_row = shape.substitute({symbol: 1 for symbol in symbols_in([shape]) if isinstance(symbol, BatchSymbol)})
    n_bytes = math.prod(map(int, one_row)) * a.element_size() if all(map(is_known, one_row)) else None
    return {
        "dtype": a.dtype if first.knows_dtype else None,
        "output_bytes": 0 if first.is_view else n_bytes,
        "memory": {True: "view", False: "copy", None: None}[first.is_view],
        "contiguous": settled(a.is_contiguous(), b.is_contiguous()),
        "strides": tuple(map(settled, a.stride(), b.stride())) if first.knows_layout else None,
        "offset": settled(a.storage_offset(), b.storage_offset()),
    }


def _bytes(count: int | None) -> str:
    if count is None:
        return "?"
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count} B" if not power else f"{count / 1000**power:.1f} {' kMGT'[power]}B"
