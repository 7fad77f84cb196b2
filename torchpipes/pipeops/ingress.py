"""The ops at which features become a network's inputs."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.data.column import CATEGORIES, NUMBERS, Codebook, Column, Kind
from torchpipes.data.inputs import Input
from torchpipes.data.lazy.input import LENGTHS, LazyInput
from torchpipes.data.lazy.loader import Loader, Stage
from torchpipes.data.lazy.sources import RowShape, fits
from torchpipes.data.task import Task
from torchpipes.errors import DataError, ParamError, ShapeError, listing
from torchpipes.graph.descriptor import ModelDescriptor, input_descriptors
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.preprocessing.base import trained_columns
from torchpipes.registry.lookups import mlr_pipeops
from torchpipes.shapes import Dim, Shape
from torchpipes.training.randomness import seeded


class PipeOpTorchIngress(PipeOp):
    """Takes the features of its kinds, even if there are none, and starts a network with them."""

    kinds: ClassVar[tuple[Kind, ...]]
    dtype: ClassVar[torch.dtype]

    input_types = (Task, Task)
    output_types = (ModelDescriptor, Task)

    @property
    def took_lazy(self) -> bool:
        """Whether the trained op took a lazy column in their place."""
        return isinstance(self.state.get("lazy_feature"), str)

    def _train(self, inputs: list[Task]) -> list[ModelDescriptor]:
        taken = {name: column for name, column in inputs[0].columns.items() if column.kind in self.kinds}
        self.state = {name: self._learn(column) for name, column in taken.items()}
        return input_descriptors([self.id], [Shape((None, len(taken)), self.dtype)], self._predict(inputs)[0])

    def _predict(self, inputs: list[Task]) -> list[Task]:
        found = trained_columns(inputs[0], self.state, self.kinds)
        columns = {name: self._apply(column, self.state[name]) for name, column in found.items()}
        return [inputs[0].with_input(self.id, Input(columns, self.dtype))]

    def _learn(self, column: Column) -> Any:
        return None

    def _apply(self, column: Column, learned: Any) -> Column:
        return column


@mlr_pipeops.builtin
class IngressNum(PipeOpTorchIngress):
    """The numeric and integer features, as float32 of the shape `(batch, features)`."""

    default_id = "torch_ingress_num"
    kinds, dtype = NUMBERS, torch.float32

    class Config(params.Params):
        lazy: bool = Field(False, description="One lazy tensor column of that shape may stand in their place.")

    def _train(self, inputs: list[Task]) -> list[ModelDescriptor]:
        kinds = inputs[0].feature_types
        if not (self.config.lazy and "lazy_tensor" in kinds.values()):
            return super()._train(inputs)
        self.state, descriptor = _lazy_start(self.id, inputs[0], floats=True)
        name, shape = self.state["lazy_feature"], self.state["shape"]
        if others := [other for other, kind in kinds.items() if kind in NUMBERS]:
            raise DataError(
                f"This takes the lazy tensor {name!r} or numbers such as {listing(others, 3)}, not both. Select "
                'one kind, or build a graph with po("torch_ingress_ltnsr") beside po("torch_ingress_num").'
            )
        if len(shape) != 1 or shape[0] is None:
            raise ShapeError(
                f"The lazy tensor {name!r} needs the shape (None, features), got {(None, *shape)}. "
                'po("trafo_reshape") flattens it; or build a graph with po("torch_ingress_ltnsr").'
            )
        return [descriptor]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return (
            [_with_lazy_input(self.id, inputs[0], self.state, "predict")]
            if self.took_lazy
            else super()._predict(inputs)
        )


@mlr_pipeops.builtin
class IngressCateg(PipeOpTorchIngress):
    """The categorical and logical features, as int64 codes of the shape `(batch, features)`.

    A feature of k levels has the codes 0 to k - 1. A level that is missing, new, or absent from
    the training rows has the code k.
    """

    default_id = "torch_ingress_categ"
    kinds, dtype = CATEGORIES, torch.int64

    def _learn(self, column: Column) -> Codebook:
        return Codebook.of_seen(column)

    def _apply(self, column: Column, learned: Codebook) -> Column:
        return column.recode(learned, ())


@mlr_pipeops.builtin
class IngressLazy(PipeOp):
    """One lazy tensor column: floats as float32, bytes as float32 from 0 to 1, and other whole numbers as int64.

    Sizes that the column does not know are read from the first row. If axis 1 is unknown, the rows are sequences,
    which each batch pads with zeros to its longest.
    """

    default_id = "torch_ingress_ltnsr"

    input_types = (Task, Task)
    output_types = (ModelDescriptor, Task)

    class Params(params.Params):
        shape: Literal["infer"] | tuple[PositiveInt | None, ...] | None = Field(
            None, description='`(None, ...)`, with None for each size that varies. "infer": all from the first row.'
        )
        feature: str | None = Field(None, description="The column, if there are several.")
        scale_bytes: bool = Field(True, description="If False, bytes are codes, as other whole numbers are.")

    def _train(self, inputs: list[Task]) -> list[ModelDescriptor]:
        self.state, descriptor = _lazy_start(self.id, inputs[0], **self.param_vals)
        return [descriptor]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [_with_lazy_input(self.id, inputs[0], self.state, "predict")]


def _lazy_start(
    id: str, task: Task, shape: Any = None, feature: str | None = None, scale_bytes: bool = True, floats: bool = False
) -> tuple[dict[str, Any], ModelDescriptor]:
    """What an ingress op keeps of a lazy column, and the start of the network."""
    name = _lazy_feature(task, feature)
    if isinstance(shape, tuple) and shape[:1] != (None,):
        raise ParamError(f"shape starts with None for the rows, as in (None, 3, 32, 32), got {shape}.")
    (in_training, dtype), (in_prediction, _) = (_looked_at(task, name, stage, shape) for stage in ("train", "predict"))
    if in_training != in_prediction:
        raise ShapeError(
            f"The rows of {name!r} have the shape {in_training} in training, but {in_prediction} in prediction. Add an "
            'op for that stage, such as po("augment_center_crop", size=..., stages="predict"), or pass a shape '
            "with None for the sizes that differ."
        )
    is_float = floats or dtype.is_floating_point or (dtype == torch.uint8 and scale_bytes)
    state = {"lazy_feature": name, "shape": in_training, "is_float": is_float}
    task = _with_lazy_input(id, task, state, "train")
    if in_training[:1] != (None,):
        return state, input_descriptors([id], [Shape((None, *in_training), task.inputs[id].dtype)], task)[0]
    length = Dim("length" if id == IngressLazy.default_id else f"{id}_length")
    shapes = [Shape((None, length, *in_training[1:]), task.inputs[id].dtype), Shape((None,), torch.int64)]
    values, lengths = input_descriptors([id, id + LENGTHS], shapes, task)
    return state, replace(values, lengths={length.expr: lengths.source})


def _lazy_feature(task: Task, wanted: str | None) -> str:
    if wanted is not None:
        task = task.select([wanted])
    names = [name for name, kind in task.feature_types.items() if kind == "lazy_tensor"]
    if len(names) != 1:
        fix = "Give each an ingress op, with id= and feature=" if names else "Make a column with as_lazy_tensor"
        raise DataError(f"One lazy tensor feature is needed, but there are: {listing(names)}. {fix}.")
    return names[0]


def _looked_at(task: Task, name: str, stage: Stage, wanted: Any) -> tuple[RowShape, torch.dtype]:
    """The shape that all rows must have, and the first one's dtype."""
    column = task.columns[name]
    if not task.nrow:
        raise DataError(f"The task {task.id!r} has no rows to read the shape of {name!r} from.")
    loader = _loader(column, stage)
    with seeded(0), torch.no_grad():
        row = loader.read(np.array(column.read(slice(1))), lambda _: f"The row {task.index[0]} of {name!r}")[0]
    shape, known = tuple(row.shape), loader.shape
    if known is not None and not fits(shape, known):
        raise ShapeError(f"The rows of {name!r} were declared to have the shape {known}, but the first has {shape}.")
    if isinstance(wanted, tuple) and not fits(shape, wanted[1:]):
        raise ShapeError(f"shape is {wanted}, but the first row of {name!r} has {shape} in the stage {stage!r}.")
    is_sequence = wanted is None and known is not None and known[:1] == (None,)
    found = wanted[1:] if isinstance(wanted, tuple) else (None, *shape[1:]) if is_sequence else shape
    return found, row.dtype


def _loader(column: Column, stage: Stage) -> Loader:
    assert column.loader is not None
    return replace(column.loader, stage=stage)


def _with_lazy_input(id: str, task: Task, state: dict[str, Any], stage: Stage) -> Task:
    [(name, column)] = trained_columns(task, [state["lazy_feature"]], ["lazy_tensor"]).items()
    columns = {name: replace(column, loader=_loader(column, stage))}
    return task.with_input(id, LazyInput(columns, torch.float32 if state["is_float"] else torch.int64, state["shape"]))
