"""A user's own function as a step of lazy tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field

from torchpipes import params
from torchpipes.errors import GraphError, ParamError, ShapeError, listing
from torchpipes.graph.ids import valid_id
from torchpipes.graph.weightless import rehearsal
from torchpipes.params import ParamVals
from torchpipes.pipeops.custom import apply_shape_rule, check_shape_rule, function_params, made_class
from torchpipes.pipeops.preprocessing.base import ColumnParams, builtin
from torchpipes.pipeops.transforms.base import AugmentParams, PipeOpPreprocTorch, Stages, TrafoParams, Transform
from torchpipes.shapes import Shape, ShapeLike, Shapes, is_known
from torchpipes.shapes.shape import is_single_shape

ShapeRule = Callable[..., Any] | Literal["infer"] | None

_STAND_INS = (48, 67)  # for unknown sizes, in two trials


class _PredictParams(ColumnParams):
    stages: Stages = "predict"


class _UnstagedParams(ColumnParams):
    stages: Stages


_BY_STAGES = {"both": TrafoParams, "train": AugmentParams, "predict": _PredictParams, None: _UnstagedParams}


def pipeop_preproc_torch(
    id: str,
    fn: Callable[..., torch.Tensor],
    *,
    shapes_out: ShapeRule = None,
    param_set: type[params.Params] | None = None,
    rowwise: bool = False,
    stages_init: Stages | None = None,
) -> type[PipeOpPreprocTorch]:
    """Make an op class that applies a function to lazy tensors when they are read.

    Args:
        id: The default id. With `trafo_` the op acts in both stages, and with `augment_` in training alone.
        fn: Takes a batch, whose bytes have become floats. Its further arguments are the op's parameters.
        shapes_out: A rule that declares any of `shapes_in` and `param_vals`, on shapes with the batch axis;
            or "infer", to try the function. Without it, the ingress op reads the shape from the first row.
        param_set: A `Params` subclass, in place of the inferred parameters.
        rowwise: Call `fn` on each row, without the batch axis, so that each gets its own random draws.
        stages_init: The default of the parameter `stages`, for any other id.

    Returns:
        A subclass of `PipeOpPreprocTorch`. Call it with parameter values to get an op.

    Example:
        >>> Scale = tp.pipeop_preproc_torch("trafo_scale", lambda batch, factor: factor * batch)
        >>> task = tp.as_task_regr({"x": tp.as_lazy_tensor([[1, 2], [3, 4]]), "y": [0, 1]}, "y")
        >>> tp.materialize(Scale(factor=10).train([task])[0].data()["x"])
        [tensor([10, 20]), tensor([30, 40])]
    """
    if stages_init not in _BY_STAGES:
        raise ParamError(f"{id}: stages_init must be one of {listing(_BY_STAGES)}, got {stages_init!r}.")
    check_shape_rule(id, None if shapes_out == "infer" else shapes_out)
    stages = stages_init or {"trafo": "both", "augment": "train"}.get(valid_id(id).partition("_")[0])
    namespace = {
        "__doc__": fn.__doc__,
        "default_id": id,
        "function": fn,
        "shape_rule": shapes_out,
        "rowwise": rowwise,
        "is_random": id.startswith("augment"),
        "Params": _step_params(id, fn, param_set, _BY_STAGES[stages]),
    }
    options = {
        "fn": fn,
        "shapes_out": shapes_out,
        "param_set": param_set,
        "rowwise": rowwise,
        "stages_init": stages_init,
    }
    name = "PipeOpPreprocTorch" + "".join(word.capitalize() for word in id.split("_"))
    return made_class(name, _FromFunction, namespace, pipeop_preproc_torch, (id,), options)


def _step_params(id: str, fn: Any, declared: type[params.Params] | None, base: type) -> type[params.Params]:
    if isinstance(fn, type) or not callable(fn):
        raise GraphError(f"{id}: pass a function of a tensor, or a transform such as v2.GaussianBlur(3); got {fn!r}.")
    own = function_params(id, fn, declared)
    if clashes := [name for name in own.model_fields if name in TrafoParams.model_fields]:
        raise ParamError(f"{id}: the function takes {listing(clashes)}, as the op itself does. Rename that argument.")
    return base if own is params.Params else type(own)("Params", (own, base), {})  # type: ignore[misc]


def _shape_by(rule: ShapeRule, op: PipeOpPreprocTorch, shape: Shape, values: ParamVals) -> ShapeLike | None:
    if rule is None:
        return None
    if rule == "infer":
        return _inferred_shape(op._function(values), op.rowwise, shape)
    result: Any = apply_shape_rule(rule, Shapes(["input"], [shape]), values, None)
    return result if result is None or is_single_shape(result) else result[0]  # type: ignore[no-any-return]


def _inferred_shape(function: Transform, rowwise: bool, shape: Shape) -> ShapeLike:
    """Infer the output shape from two trial runs. Sizes that change with the unknown ones are unknown."""
    found = []
    for stand_in in _STAND_INS:
        row = [size if is_known(size) else stand_in for size in shape[1:]]
        try:
            with rehearsal(function):
                found.append(function(torch.rand(row)).shape if rowwise else function(torch.rand(2, *row)).shape[1:])
        except Exception as error:
            raise ShapeError(f"The function fails on floats of the shape {tuple(row)}: {error}") from error
    if len(found[0]) != len(found[1]):
        raise ShapeError("The number of the function's output axes changes with an unknown size.")
    return (shape[0], *(first if first == second else None for first, second in zip(*found, strict=True)))


class _FromFunction(PipeOpPreprocTorch):
    function: ClassVar[Callable[..., torch.Tensor]]
    shape_rule: ClassVar[ShapeRule]

    def _function(self, values: ParamVals) -> Transform:
        return partial(self._call, **values)

    def _call(self, tensor: torch.Tensor, /, **values: Any) -> torch.Tensor:
        return type(self).function(tensor, **values)  # by way of the class, which pickles even with a lambda

    def _shape_out(self, shape: Shape, values: ParamVals) -> ShapeLike | None:
        return _shape_by(type(self).shape_rule, self, shape, values)


@builtin
class PreprocTorch(PipeOpPreprocTorch):
    """A function as a step of lazy tensors, in one line. Its further arguments are the parameters."""

    default_id = "preproc_torch"

    class Config(params.Params):
        fn: Callable[..., Any]
        rowwise: bool = Field(False, description="Call it on each row, without the batch axis.")
        shapes_out: ShapeRule = Field(None, description='A shape rule, or "infer". By default, from the first row.')
        param_set: type[params.Params] | None = Field(None, description="In place of the inferred parameters.")

    @property
    def rowwise(self) -> bool:  # type: ignore[override]
        return bool(self.config.rowwise)

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return bool(self.param_vals.stages != "both")

    def _schema(self) -> type[params.Params]:
        return _step_params(self.id, self.config.fn, self.config.param_set, TrafoParams)

    def _function(self, values: ParamVals) -> Transform:
        return partial(self.config.fn, **values)

    def _shape_out(self, shape: Shape, values: ParamVals) -> ShapeLike | None:
        return _shape_by(self.config.shapes_out, self, shape, values)
