"""What the layers after an ingress op were built for, without any row."""

from __future__ import annotations

from dataclasses import dataclass

from torchpipes.data.column import Kind
from torchpipes.graph.layer import Layer
from torchpipes.shapes import Shape


@dataclass(frozen=True, eq=False)
class Outline:
    """An input's shape, the kind and the number of levels of each feature there, and those that it takes."""

    shape: Shape
    features: dict[str, tuple[Kind, int]]
    taken: tuple[str, ...]

    @classmethod
    def of(cls, layer: Layer) -> Outline:
        """The outline of one of a network's inputs."""
        assert layer.task is not None
        features = {name: (column.kind, len(column.levels)) for name, column in layer.task.columns.items()}
        return cls(layer.shapes_out["output"], features, tuple(layer.task.inputs[layer.id].columns))
