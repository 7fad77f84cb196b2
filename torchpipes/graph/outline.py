"""A description, without any data, of the inputs that a network was built for."""

from dataclasses import dataclass

from torchpipes.data.column import Kind
from torchpipes.graph.recipe import Recipe
from torchpipes.shapes import Shape


@dataclass(frozen=True, eq=False)
class Outline:
    """An input's shape, the kind and level count of each feature at its ingress op, and the features that it takes."""

    shape: Shape
    features: dict[str, tuple[Kind, int]]
    taken: tuple[str, ...]


def outlines_of(recipe: Recipe) -> dict[str, Outline]:
    """The outline of each ingress op's input. The extra input with the lengths of padded rows needs none."""
    outlines = {}
    for layer in recipe.inputs:
        if layer.task is not None and layer.id in layer.task.inputs:
            features = {name: (column.kind, len(column.levels)) for name, column in layer.task.columns.items()}
            taken = tuple(layer.task.inputs[layer.id].columns)
            outlines[layer.id] = Outline(layer.shapes_out["output"], features, taken)
    return outlines
