"""Linear layers, dropout and the identity."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, ShapeKeeping, builtin
from torchpipes.shapes import Dim, Shapes, assert_known_dims


@builtin
class Linear(FloatLayer):
    """A linear map of the last axis: `(..., in) -> (..., out_features)`."""

    default_id, module_generator = "nn_linear", torch.nn.Linear
    gives = "any_value"

    class Params(params.Params):
        out_features: PositiveInt
        bias: bool = True

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        assert_known_dims(shapes_in[0], -1, "the input features")
        return [shapes_in[0].resized(-1, param_vals.out_features)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, in_features=shapes_in[0][-1])


@builtin
class Head(FloatLayer):
    """The last linear layer, as wide as the task needs: `(batch, in) -> (batch, task.output_dim)`."""

    default_id, module_generator = "nn_head", torch.nn.Linear
    gives = "any_value"

    class Params(params.Params):
        bias: bool = True

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        if len(shape) != 2:
            raise ShapeError(
                f'The input must be (batch, features), got {shape}. Put nn("flatten") or nn("mean") first.'
            )
        assert_known_dims(shape, -1, "the input features")
        return [shape.resized(-1, Dim() if task is None else task.output_dim)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        if task is None:
            raise ShapeError('The width of a head comes from the task. Pass task=, or use nn("linear").')
        return dict(param_vals, in_features=shapes_in[0][-1], out_features=task.output_dim)


@builtin
class Dropout(ShapeKeeping, FloatLayer):
    """In training, sets each value to 0 with probability `p`, and scales the others up."""

    default_id, module_generator = "nn_dropout", torch.nn.Dropout

    class Params(params.Params):
        p: params.Probability = 0.5

    def _gives(self, of_inputs: Sequence[Gives | None], param_vals: ParamVals) -> Gives | None:
        return "other" if param_vals.p else of_inputs[0]


@builtin
class Identity(PipeOpTorch):
    """A layer that returns its input."""

    default_id, module_generator = "nn_identity", torch.nn.Identity
    only_moves_data = True

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return shapes_in
