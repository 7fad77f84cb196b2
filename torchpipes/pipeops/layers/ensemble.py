"""Layers for `k` networks in one, which share most weights (TabM, Gorishniy et al., 2025).

Their tensors are `(batch, k, features)`.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.graph.weightless import FLOATS
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, builtin, known_size
from torchpipes.pipeops.layers.merge import VariadicLayer
from torchpipes.pipeops.layers.numeric import uniform_weights
from torchpipes.shapes import Dim, Shape, Shapes, assert_known_dims, assert_ndim, common_size
from torchpipes.tape.tape import member_rule, rule
from torchpipes.training.steps.layer_rules import ensemble as ensemble_rules

ScaleInit = Literal["random-signs", "normal"]


class EnsembleScale(torch.nn.Module):
    """Joins its inputs, and gives each member the result times factors of its own."""

    work_per_value = 1

    def __init__(self, widths: Sequence[int], k: int, initialization: ScaleInit) -> None:
        super().__init__()
        draws = torch.randn(k, len(widths))
        features = torch.tensor(
            [number for number, width in enumerate(widths) for _ in range(width)], dtype=torch.int64
        )
        draws = draws if initialization == "normal" else torch.ones_like(draws).copysign(draws)
        self.weight = torch.nn.Parameter(draws.index_select(1, features))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([one.flatten(1) for one in inputs], dim=1).unsqueeze(1) * self.weight


@builtin
class ScaleMembers(VariadicLayer):
    """Starts an ensemble: `(batch, features)` or `(batch, features, d)`, side by side, `-> (batch, k, width)`.

    Each member multiplies the entries by learned factors. They start with one draw for each member and feature.
    """

    default_id, module_generator = "nn_ensemble_scale", EnsembleScale
    input_dtypes = (FLOATS,)

    class Params(params.Params):
        k: PositiveInt = Field(32, description="The number of members.")
        initialization: ScaleInit = "random-signs"

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        batch = common_size([shape[0] for shape in shapes_in if shape], "The batch sizes")
        return [(batch, param_vals.k, sum(_feature_widths(shapes_in)))]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, widths=_feature_widths(shapes_in))


def _feature_widths(shapes: Shapes) -> list[int]:
    widths: list[int] = []
    for shape in shapes:
        assert_ndim(shape, (2, 3))
        widths += [known_size(shape, 2, "a feature") if len(shape) == 3 else 1] * known_size(shape, 1, "the features")
    return widths


class _OnMembers(FloatLayer):
    def _resized(self, shape: Shape, width: Any) -> ShapesOut:
        if len(shape) != 3:
            raise ShapeError(f'The input must be (batch, k, features), got {shape}. Put nn("ensemble_scale") first.')
        assert_known_dims(shape, 1, "the members")
        assert_known_dims(shape, 2, "the input features")
        return [shape.resized(-1, width)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, k=shapes_in[0][1], in_features=shapes_in[0][2])


class BatchEnsembleLinear(torch.nn.Module):
    """One weight matrix, with each member's own input factors, output factors and bias."""

    def __init__(self, k: int, in_features: int, out_features: int, scale_input: bool) -> None:
        super().__init__()
        self.work_per_value = in_features
        self.weight = uniform_weights(out_features, in_features, fan_in=in_features)
        self.input_scale = torch.nn.Parameter(torch.ones(k, in_features)) if scale_input else None
        self.output_scale = torch.nn.Parameter(torch.ones(k, out_features))
        self.bias = torch.nn.Parameter(uniform_weights(out_features, fan_in=in_features).detach().repeat(k, 1))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        scaled = input if self.input_scale is None else input * self.input_scale
        return torch.addcmul(self.bias, F.linear(scaled, self.weight), self.output_scale)


@builtin
class LinearBatchEnsemble(_OnMembers):
    """A shared linear map between each member's own factors: `(batch, k, in) -> (batch, k, out_features)`.

    At the start, it is the same map for all members.
    """

    default_id, module_generator = "nn_batch_ensemble_linear", BatchEnsembleLinear

    class Params(params.Params):
        out_features: PositiveInt
        scale_input: bool = Field(True, description='Needless right after `nn("ensemble_scale")`.')

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return self._resized(shapes_in[0], param_vals.out_features)


class EnsembleLinear(torch.nn.Module):
    """A linear map for each member."""

    def __init__(self, k: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.work_per_value = in_features
        self.weight = uniform_weights(k, out_features, in_features, fan_in=in_features)
        self.bias = uniform_weights(k, out_features, fan_in=in_features)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return (input.transpose(0, 1) @ self.weight.transpose(1, 2)).transpose(0, 1).contiguous() + self.bias


@builtin
class EnsembleHead(_OnMembers):
    """A head for each member: `(batch, k, in) -> (batch, k, task.output_dim)`.

    A network that ends here trains on the mean of its members' losses. It predicts, and is validated on,
    the mean of their probabilities or values.
    """

    default_id, module_generator = "nn_ensemble_head", EnsembleLinear
    gives = "members"

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        return self._resized(shapes_in[0], Dim() if task is None else task.output_dim)

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        if task is None:
            raise ShapeError("The width of a head comes from the task. Pass task=.")
        return dict(super()._shape_dependent_params(shapes_in, param_vals, task), out_features=task.output_dim)


member_rule(EnsembleScale)(ensemble_rules.record_scale)
member_rule(BatchEnsembleLinear)(ensemble_rules.record_shared_linear)
rule(EnsembleLinear)(ensemble_rules.record_own_linears)
