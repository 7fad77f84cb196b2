"""The ops at which features become a network's inputs."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.data.column import CATEGORIES, NUMBERS, Codebook, Column, Kind
from torchpipes.data.inputs import Input
from torchpipes.data.lazy.loader import Loader, Stage, Step
from torchpipes.data.lazy.sources import RowShape, fits
from torchpipes.data.lazy_input import LENGTHS, LazyInput
from torchpipes.data.task import Task
from torchpipes.errors import DataError, GraphError, ParamError, ShapeError, advice, listing
from torchpipes.graph.descriptor import ModelDescriptor, input_descriptors
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.preprocessing.base import trained_columns
from torchpipes.registry.lookups import mlr_pipeops
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.randomness import draws_from_generators, seeded
from torchpipes.shapes import Dim, Shape


class PipeOpTorchIngress(PipeOp):
    """Takes the features of its kinds, even if there are none, and starts a network with them."""

    kinds: ClassVar[tuple[Kind, ...]]
    dtype: ClassVar[torch.dtype]

    input_types = (Task, Task)
    output_types = (ModelDescriptor, Task)

    @property
    def took_lazy(self) -> bool:
        """Whether the trained op took a lazy column too."""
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
        lazy: bool = Field(False, description="One lazy tensor column of that shape may come before them.")

    def _train(self, inputs: list[Task]) -> list[ModelDescriptor]:
        kinds = inputs[0].feature_types
        if not (self.config.lazy and "lazy_tensor" in kinds.values()):
            return super()._train(inputs)
        state = _lazy_state(inputs[0], floats=True)
        name, shape = state["lazy_feature"], state["shape"]
        if len(shape) != 1 or shape[0] is None:
            raise ShapeError(
                f"The lazy tensor {name!r} needs the shape (None, features), got {(None, *shape)}. "
                + _flattening_advice(shape)
            )
        numbers = [other for other, kind in kinds.items() if kind in NUMBERS]
        self.state = state | {"shape": (shape[0] + len(numbers),), "numbers": numbers}
        return [_lazy_start(self.id, inputs[0], self.state)]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        if self.took_lazy:
            return [_with_lazy_input(self.id, inputs[0], self.state, "predict")]
        return super()._predict(inputs)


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
        feature: str | tuple[Any, ...] | None = Field(None, description="The column, if there are several.")
        scale_bytes: bool = Field(True, description="If False, bytes are codes, as other whole numbers are.")

    def _train(self, inputs: list[Task]) -> list[ModelDescriptor]:
        self.state = _lazy_state(inputs[0], **self.param_vals)
        return [_lazy_start(self.id, inputs[0], self.state)]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [_with_lazy_input(self.id, inputs[0], self.state, "predict")]


def _flattening_advice(row: RowShape) -> str:
    if None in row:
        preset = "Give as_lazy_tensor flat rows of one length, or build a graph for sequences."
        return advice(graph='Rows of varying length go into po("torch_ingress_ltnsr").', preset=preset)
    return advice(
        graph=f'po("trafo_reshape", shape=(-1, {math.prod(filter(None, row))})) flattens it; '
        'po("torch_ingress_ltnsr") takes it as it is.',
        preset='Give as_lazy_tensor flat rows, or for images use a learner such as "classif.backbone".',
    )


def _lazy_state(
    task: Task, shape: Any = None, feature: str | None = None, scale_bytes: bool = True, floats: bool = False
) -> dict[str, Any]:
    """The state of an ingress op for a lazy column: its name, the shape of a row, and how values are converted."""
    name = _lazy_feature(task, feature)
    if isinstance(shape, tuple) and shape[:1] != (None,):
        raise ParamError(f"shape starts with None for the rows, as in (None, 3, 32, 32), got {shape}.")
    item = _first_row(task, name, replace(_loader(task.columns[name], "train"), steps=()))
    for stage in ("train", "predict"):
        _loader(task.columns[name], stage).shape_after(tuple(item.shape))  # a dataset's shape is only known now
    in_training, dtype = _shape_and_dtype(task, name, "train", shape)
    in_prediction, _ = _shape_and_dtype(task, name, "predict", shape)
    if in_training != in_prediction:
        raise ShapeError(
            f"The rows of {name!r} have the shape {in_training} in training, but {in_prediction} in prediction. Add an "
            'op for that stage, such as po("augment_center_crop", size=..., stages="predict"), or pass a shape '
            "with None for the sizes that differ."
        )
    _check_rows_independent(item, _loader(task.columns[name], "predict").active_steps)
    is_float = floats or dtype.is_floating_point or (dtype == torch.uint8 and scale_bytes)
    takes_bytes = is_float and item.dtype == torch.uint8
    return {"lazy_feature": name, "shape": in_training, "is_float": is_float, "takes_bytes": takes_bytes}


def _lazy_start(id: str, task: Task, state: dict[str, Any]) -> ModelDescriptor:
    task, row = _with_lazy_input(id, task, state, "train"), state["shape"]
    if row[:1] != (None,):
        return input_descriptors([id], [Shape((None, *row), task.inputs[id].dtype)], task)[0]
    length = Dim("length" if id == IngressLazy.default_id else f"{id}_length")
    shapes = [Shape((None, length, *row[1:]), task.inputs[id].dtype), Shape((None,), torch.int64)]
    values, lengths = input_descriptors([id, id + LENGTHS], shapes, task)
    return replace(values, lengths={length.expr: lengths.source})


def _lazy_feature(task: Task, wanted: str | None) -> str:
    if wanted is not None:
        task = task.select([wanted])
    names = [name for name, kind in task.feature_types.items() if kind == "lazy_tensor"]
    if len(names) != 1:
        several = advice(graph="Give each an ingress op, with id= and feature=", preset="Keep one, with task.select")
        fix = several if names else "Make a column with as_lazy_tensor"
        raise DataError(f"One lazy tensor feature is needed, but there are: {listing(names)}. {fix}.")
    return names[0]


def _shape_and_dtype(task: Task, name: str, stage: Stage, wanted: Any) -> tuple[RowShape, torch.dtype]:
    """The shape that all rows must have, and the first one's dtype."""
    loader = _loader(task.columns[name], stage)
    row = _first_row(task, name, loader)
    shape, known = tuple(row.shape), loader.shape
    if known is not None and not fits(shape, known):
        raise ShapeError(f"The rows of {name!r} were declared to have the shape {known}, but the first has {shape}.")
    if isinstance(wanted, tuple) and not fits(shape, wanted[1:]):
        raise ShapeError(f"shape is {wanted}, but the first row of {name!r} has {shape} in the stage {stage!r}.")
    is_sequence = wanted is None and known is not None and known[:1] == (None,)
    found = wanted[1:] if isinstance(wanted, tuple) else (None, *shape[1:]) if is_sequence else shape
    return found, row.dtype


def _first_row(task: Task, name: str, loader: Loader) -> torch.Tensor:
    if not task.nrow:
        raise DataError(f"The task {task.id!r} has no rows to read the shape of {name!r} from.")
    ids = np.array(task.columns[name].read(slice(1)))
    with seeded(0, borrowing=needed_by(loader)), torch.no_grad():
        return loader.read(ids, lambda _: f"The row {task.index[0]} of {name!r}")[0]


@torch.no_grad()
def _check_rows_independent(row: torch.Tensor, steps: list[Step]) -> None:
    for step in steps:
        result, is_random = draws_from_generators(partial(step.on_row, row.clone()), needed_by(step))
        if not (is_random or step.rowwise) and _mixes_rows(step, row, result):
            raise GraphError(
                f"{step.id} mixes the rows of a batch, so a row's prediction would depend on its batch. "
                "Its function gets a batch: pass rowwise=True for one that takes a row."
            )
        row = result


def _mixes_rows(step: Step, row: torch.Tensor, alone: torch.Tensor) -> bool:
    """Whether a step's result for a row depends on the other rows of the batch, as that of `x - x.mean()` does."""
    if not torch.equal(alone, step.on_row(row.clone())):  # it is random, with its own generator
        return False
    try:
        paired = [step(torch.stack([row, other]))[0] for other in (torch.zeros_like(row), torch.ones_like(row))]
    except (DataError, ShapeError):  # it may refuse made-up rows
        return False
    return not all(
        one.shape == alone.shape and torch.allclose(one.double(), alone.double(), 1e-3, 1e-4) for one in paired
    )


def _loader(column: Column, stage: Stage) -> Loader:
    assert column.loader is not None
    return replace(column.loader, stage=stage)


def _with_lazy_input(id: str, task: Task, state: dict[str, Any], stage: Stage) -> Task:
    [(name, column)] = trained_columns(task, [state["lazy_feature"]], ["lazy_tensor"]).items()
    columns = {name: replace(column, loader=_loader(column, stage))}
    numbers = trained_columns(task, state.get("numbers", ()), NUMBERS)
    shape = (state["shape"][0] - len(numbers),) if numbers else state["shape"]
    dtype = torch.float32 if state["is_float"] else torch.int64
    return task.with_input(id, LazyInput(columns | numbers, dtype, shape, state.get("takes_bytes", False)))
