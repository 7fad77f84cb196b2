"""The base of the ops that transform lazy tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import pydantic
from torch import Tensor

from torchpipes import params
from torchpipes.data.column import Column
from torchpipes.data.lazy.loader import Stage, Step
from torchpipes.data.lazy.sources import RowShape
from torchpipes.data.task import Task
from torchpipes.errors import ShapeError
from torchpipes.params import ParamVals
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpPreprocess
from torchpipes.shapes import Shape, ShapeLike, is_known
from torchpipes.shapes.shape import shapes_by_name, share_batch

Stages = Literal["train", "predict", "both"]
Transform = Callable[[Tensor], Tensor]


class TrafoParams(ColumnParams):
    stages: Stages = pydantic.Field("both", description='Validation counts as "predict".')


class AugmentParams(ColumnParams):
    stages: Stages = pydantic.Field("train", description='Validation counts as "predict".')


class PipeOpPreprocTorch(PipeOpPreprocess):
    """Base of the ops that transform lazy tensors. A subclass defines `_function` and `_shape_out`.

    The op loads nothing. It appends a step to each lazy column, which runs when rows are read.

    Attributes:
        rowwise: The function takes one row, without the batch axis.
        is_random: The function draws random numbers, so its results are never cached for another epoch.

    Example:
        >>> class Negate(tp.PipeOpPreprocTorch):
        ...     def _function(self, values):
        ...         return lambda batch: -batch
        >>> task = tp.as_task_regr({"x": tp.as_lazy_tensor([[1, 2], [3, 4]]), "y": [0, 1]}, "y")
        >>> tp.materialize(Negate().train([task])[0].data()["x"])
        [tensor([-1, -2]), tensor([-3, -4])]
    """

    kinds = ("lazy_tensor",)
    rowwise: ClassVar[bool] = False
    is_random: ClassVar[bool] = False
    Params: ClassVar[type[params.Params]] = TrafoParams

    def shapes_out(self, shapes_in: Any, task: Task | None = None, stage: Stage = "train") -> dict[str, Any]:
        """The shape of a column after the op in a stage. None is a shape of which nothing is known."""
        [shape] = [None] if shapes_in is None else shapes_by_name(shapes_in, ["input"])
        if shape is None or self.param_vals.stages not in (stage, "both"):
            return {"output": shape and Shape(shape)}
        return {"output": self._checked_shape(shape, self._own_values())}

    def _function(self, values: ParamVals) -> Transform:
        """What to apply to a batch, or to a row."""
        raise NotImplementedError(f"{type(self).__name__} must define _function.")

    def _shape_out(self, shape: Shape, values: ParamVals) -> ShapeLike | None:
        """The shape of a batch afterwards, or None if that is unknown."""
        return shape

    def _own_values(self) -> ParamVals:
        return ParamVals({name: one for name, one in self.param_vals.items() if name not in TrafoParams.model_fields})

    def _checked_shape(self, shape: ShapeLike, values: ParamVals) -> Shape | None:
        try:
            result = self._shape_out(share_batch([shape])[0], values)
        except ShapeError as error:
            raise ShapeError(f"{self.id}: {error}") from error.__cause__
        return None if result is None else Shape(result)

    def _row_shape(self, values: ParamVals, row: RowShape) -> RowShape | None:
        shape = self._checked_shape((None, *row), values)
        return None if shape is None else tuple(size if is_known(size) else None for size in shape[1:])

    def _fit(self, task: Task) -> dict[str, Any]:
        return {"values": dict(self._own_values()), "stages": self.param_vals.stages}

    def _replacements(self, task: Task, is_training: bool) -> Mapping[str, Mapping[str, Column]]:
        values, stages = ParamVals(self.state["learned"]["values"]), self.state["learned"]["stages"]
        active: tuple[Stage, ...] = ("train", "predict") if stages == "both" else (stages,)
        rule = partial(self._row_shape, values)
        step = Step(self.id, self._function(values), rule, active, self.rowwise, self.is_random)
        return {name: {name: _extended(column, step, is_training)} for name, column in task.columns.items()}


def _extended(column: Column, step: Step, is_training: bool) -> Column:
    assert column.loader is not None
    steps = (*column.loader.steps, step)
    loaders = {stage: replace(column.loader, steps=steps, stage=stage) for stage in ("train", "predict")}
    for loader in loaders.values() if is_training else ():
        _ = loader.shape  # run the shape rules now, so that they do not fail only after training
    return replace(column, loader=loaders["train" if is_training else "predict"])
