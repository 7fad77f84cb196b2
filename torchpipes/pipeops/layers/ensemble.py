"""Layers for an ensemble of `k` members in one network, which share most weights (TabM, Gorishniy et al., 2025).

Their tensors are `(batch, k, features)`. Those are large, so the backward pass in `record` reuses the buffers that
the forward pass no longer needs.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.graph.weightless import FLOATS
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, builtin, known_size
from torchpipes.pipeops.layers.merge import VariadicLayer
from torchpipes.pipeops.layers.numeric import uniform_weights
from torchpipes.shapes import Dim, Shape, Shapes, assert_known_dims, assert_ndim, common_size
from torchpipes.tape import Grads, Recorded, Tape, grad_of, new_buffer, rule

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

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat([one.flatten(1) for one in inputs], dim=1).unsqueeze(1) * self.weight

    @rule(stacked=True)
    def record(self, tape: Tape, *xs: Tensor) -> Recorded:
        parts, weight = [x.flatten(1) for x in xs], self.weight.unsqueeze(1)
        joined = tape.by_fit(tape.result((len(parts[0]), weight.shape[-1]), torch.cat, parts, 1)).unsqueeze(2)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy, terms = tape.by_fit(dy), tape.by_fit(new_buffer(dy.shape))
            if (grad := self.weight.grad) is not None:
                tape.call(torch.mul, dy, joined, out=terms)
                tape.call(torch.sum, terms, 1, out=grad)
            if not any(wanted):
                return [None] * len(xs)
            tape.call(torch.mul, dy, weight, out=terms)
            by_part = terms.flatten(0, 1).split([part.shape[1] for part in parts], -1)
            return [
                tape.result(part.shape, torch.sum, own, 1).view(x.shape) if is_wanted else None
                for x, part, own, is_wanted in zip(xs, parts, by_part, wanted, strict=True)
            ]

        return tape.elementwise(torch.mul, joined, weight).flatten(0, 1), backward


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

    def forward(self, input: Tensor) -> Tensor:
        scaled = input if self.input_scale is None else input * self.input_scale
        return torch.addcmul(self.bias, F.linear(scaled, self.weight), self.output_scale)

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        given, weight = tape.by_fit(x), self.weight
        before = None if self.input_scale is None else self.input_scale.unsqueeze(1)
        after, bias = self.output_scale.unsqueeze(1), self.bias.unsqueeze(1)
        scaled = given if before is None else tape.elementwise(torch.mul, given, before)
        mapped = new_buffer((*given.shape[:-1], weight.shape[1]))
        tape.matmul_into(tape.rows(mapped), tape.rows(scaled), weight.mT)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = tape.by_fit(dy)
            tape.sum_into(self.bias.grad, 1, dy)
            _record_factor_grad(tape, mapped, dy, self.output_scale.grad)
            tape.call(torch.mul, dy, after, out=mapped)
            tape.matmul_into(self.weight.grad, tape.rows(mapped).mT, tape.rows(scaled))
            if before is None and not wanted[0]:
                return [None]
            by_scaled = new_buffer(given.shape) if before is None else scaled
            tape.matmul_into(tape.rows(by_scaled), tape.rows(mapped), weight)
            if before is None:
                return [by_scaled.view(x.shape)]
            dx = tape.elementwise(torch.mul, by_scaled, before).view(x.shape) if wanted[0] else None
            _record_factor_grad(tape, by_scaled, given, grad_of(self.input_scale))
            return [dx]

        return tape.elementwise(torch.addcmul, bias, mapped, after).flatten(0, 1), backward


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

    def forward(self, input: Tensor) -> Tensor:
        return (input.transpose(0, 1) @ self.weight.transpose(1, 2)).transpose(0, 1).contiguous() + self.bias

    @rule()
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        weight, by_member = self.weight, x.transpose(0, 1)
        mapped = tape.matmul(weight, by_member.mT)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            own = tape.copy_of(dy.transpose(0, 1))
            if (grad := self.weight.grad) is not None:
                tape.call(torch.bmm, own.mT, by_member, out=grad)
            tape.sum_into(self.bias.grad, 0, dy)
            if not wanted[0]:
                return [None]
            dx = new_buffer(x.shape)
            tape.call(torch.bmm, own, weight, out=dx.transpose(0, 1))
            return [dx]

        return tape.elementwise(torch.add, mapped.permute(2, 0, 1), self.bias), backward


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


def _record_factor_grad(tape: Tape, spare: Tensor, other: Tensor, grad: Tensor | None) -> None:
    """The sum over the batch of `spare * other`, which overwrites `spare`."""
    if grad is not None:
        tape.call(spare.mul_, other)
        tape.call(torch.sum, spare, 1, out=grad)
