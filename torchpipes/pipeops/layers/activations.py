"""Activation functions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.errors import ParamError, ShapeError
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.graph.weightless import NUMBERS
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import FeatureWise, FloatLayer, OptionalTask, ShapeKeeping, builtin
from torchpipes.pipeops.layers.padding import FilledLayer
from torchpipes.shapes import Shape, Shapes, assert_ndim, assert_not_batch_dim, common_size, valid_axis
from torchpipes.shapes.relations import divides
from torchpipes.tape import Grads, Recorded, Tape, new_buffer, record_layer, rule, rule_for


class _OnNumbers(ShapeKeeping):
    """An activation that PyTorch also has for integers, but not for booleans."""

    input_dtypes = (NUMBERS,)


@builtin
class Relu(_OnNumbers):
    """`max(x, 0)`."""

    default_id, module_generator = "nn_relu", torch.nn.ReLU
    gives = "non_negative"


@builtin
class Relu6(_OnNumbers):
    """`min(max(x, 0), 6)`."""

    default_id, module_generator = "nn_relu6", torch.nn.ReLU6


@builtin
class Selu(ShapeKeeping, FloatLayer):
    """An ELU that is scaled to keep mean 0 and variance 1."""

    default_id, module_generator = "nn_selu", torch.nn.SELU


@builtin
class Sigmoid(ShapeKeeping):
    """`1 / (1 + exp(-x))`."""

    default_id, module_generator = "nn_sigmoid", torch.nn.Sigmoid
    gives = "probabilities"


@builtin
class LogSigmoid(ShapeKeeping, FloatLayer):
    """`log(sigmoid(x))`."""

    default_id, module_generator = "nn_log_sigmoid", torch.nn.LogSigmoid


@builtin
class HardSigmoid(ShapeKeeping, FloatLayer):
    """`x / 6 + 1 / 2`, held between 0 and 1."""

    default_id, module_generator = "nn_hardsigmoid", torch.nn.Hardsigmoid


@builtin
class Tanh(ShapeKeeping):
    """The hyperbolic tangent."""

    default_id, module_generator = "nn_tanh", torch.nn.Tanh


@builtin
class TanhShrink(_OnNumbers):
    """`x - tanh(x)`."""

    default_id, module_generator = "nn_tanhshrink", torch.nn.Tanhshrink


@builtin
class SoftSign(_OnNumbers):
    """`x / (1 + abs(x))`."""

    default_id, module_generator = "nn_softsign", torch.nn.Softsign


@builtin
class Silu(ShapeKeeping, FloatLayer):
    """`x * sigmoid(x)`."""

    default_id, module_generator = "nn_silu", torch.nn.SiLU


@builtin
class Mish(ShapeKeeping, FloatLayer):
    """`x * tanh(softplus(x))`."""

    default_id, module_generator = "nn_mish", torch.nn.Mish


@builtin
class Elu(ShapeKeeping, FloatLayer):
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""

    default_id, module_generator = "nn_elu", torch.nn.ELU

    class Params(params.Params):
        alpha: float = 1.0


@builtin
class Celu(ShapeKeeping, FloatLayer):
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""

    default_id, module_generator = "nn_celu", torch.nn.CELU

    class Params(params.Params):
        alpha: PositiveFloat = 1.0


@builtin
class LeakyRelu(ShapeKeeping, FloatLayer):
    """`x` above 0, and `negative_slope * x` below."""

    default_id, module_generator = "nn_leaky_relu", torch.nn.LeakyReLU

    class Params(params.Params):
        negative_slope: float = 0.01


@builtin
class Gelu(ShapeKeeping, FloatLayer):
    """`x` times the normal distribution function of `x`."""

    default_id, module_generator = "nn_gelu", torch.nn.GELU

    class Params(params.Params):
        approximate: Literal["none", "tanh"] = "none"


@builtin
class HardShrink(ShapeKeeping, FloatLayer):
    """0 within `lambd` of 0, and `x` beyond."""

    default_id, module_generator = "nn_hardshrink", torch.nn.Hardshrink

    class Params(params.Params):
        lambd: float = 0.5


@builtin
class SoftShrink(ShapeKeeping, FloatLayer):
    """`x`, moved towards 0 by up to `lambd`."""

    default_id, module_generator = "nn_softshrink", torch.nn.Softshrink

    class Params(params.Params):
        lambd: NonNegativeFloat = 0.5


@builtin
class SoftPlus(ShapeKeeping, FloatLayer):
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x` exceeds `threshold`."""

    default_id, module_generator = "nn_softplus", torch.nn.Softplus
    gives = "non_negative"

    class Params(params.Params):
        beta: PositiveFloat = 1.0
        threshold: float = 20.0


@builtin
class Threshold(_OnNumbers):
    """`x` above `threshold`, and `value` elsewhere."""

    default_id, module_generator = "nn_threshold", torch.nn.Threshold

    class Params(params.Params):
        threshold: float
        value: float


@builtin
class HardTanh(_OnNumbers):
    """`x`, held between `min_val` and `max_val`."""

    default_id, module_generator = "nn_hardtanh", torch.nn.Hardtanh

    class Params(params.Params):
        min_val: float = -1.0
        max_val: float = 1.0

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        if param_vals.min_val >= param_vals.max_val:
            raise ParamError(f"{self.id}: min_val must be below max_val, got {param_vals}.")


@builtin
class RandomRelu(ShapeKeeping, FloatLayer):
    """A leaky ReLU whose slope is drawn between `lower` and `upper` in training, and is their mean after."""

    default_id, module_generator = "nn_rrelu", torch.nn.RReLU

    class Params(params.Params):
        lower: float = 1 / 8
        upper: float = 1 / 3

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        if param_vals.lower > param_vals.upper:
            raise ParamError(f"{self.id}: lower must not be above upper, got {param_vals}.")


@builtin
class ParametricRelu(ShapeKeeping, FloatLayer):
    """A leaky ReLU that learns its slope: one for all, or one for each entry of axis 1."""

    default_id, module_generator = "nn_prelu", torch.nn.PReLU

    class Params(params.Params):
        num_parameters: PositiveInt = 1
        init: float = 0.25

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        if param_vals.num_parameters > 1:
            assert_ndim(shape, min=2)
            common_size([param_vals.num_parameters, shape[1]], "num_parameters and the size of axis 1")


BlendedActivation = Literal["relu", "selu", "mish", "silu", "gelu"]
_BLENDED = {
    kind.__name__.lower(): kind for kind in (torch.nn.ReLU, torch.nn.SELU, torch.nn.Mish, torch.nn.SiLU, torch.nn.GELU)
}


class ParametricActivation(torch.nn.Module):
    """Each unit learns a blend between its input and the activation of it."""

    def __init__(self, n_features: int, activation: str) -> None:
        super().__init__()
        self.activation: torch.nn.Module = _BLENDED[activation]()
        self.weight = torch.nn.Parameter(torch.ones(n_features))

    def forward(self, input: Tensor) -> Any:
        return input + self.weight * (self.activation(input) - input)

    @rule(stacked=True, applies=lambda layer: rule_for(layer.activation) is not None)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        rows, weight = tape.rows(x), self.weight.unsqueeze(1)
        activated, activation_backward = record_layer(tape, self.activation, rows)
        change = tape.elementwise(torch.sub, activated, rows)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = tape.rows(dy)
            if (grad := self.weight.grad) is not None:
                tape.call(change.mul_, dy)
                tape.call(torch.sum, change, 1, out=grad)
            if not wanted[0]:
                return [None]
            [dx] = activation_backward(dy, wanted)
            tape.call(torch.lerp, dy, dx, weight, out=dx)
            return [dx.view(x.shape) if dx is not None else None]

        return tape.elementwise(torch.addcmul, rows, change, weight).view(x.shape), backward


@builtin
class Blend(FeatureWise):
    """`x + a * (activation(x) - x)`, with a learned `a`, at first 1, for each entry of the last axis."""

    default_id, module_generator = "nn_parametric_activation", ParametricActivation

    class Params(params.Params):
        activation: BlendedActivation = "selu"


@builtin
class Softmax(FilledLayer, ShapeKeeping, FloatLayer):
    """Turns the values along `dim` into shares that sum to 1."""

    default_id, neutral = "nn_softmax", float("-inf")
    gives: ClassVar[Gives] = "probabilities"
    module_generator: ClassVar[Callable[..., torch.nn.Module]] = torch.nn.Softmax

    class Params(params.Params):
        dim: int = -1

    def _check(self, shape: Shape, param_vals: ParamVals) -> None:
        valid_axis(param_vals.dim, shape)

    def _mixed_axes(self, shape: Shape, param_vals: ParamVals) -> list[int]:
        return [valid_axis(param_vals.dim, shape)]


@builtin
class LogSoftmax(Softmax):
    """The logarithm of the softmax along `dim`."""

    default_id, module_generator = "nn_log_softmax", torch.nn.LogSoftmax
    gives = "log_probabilities"


class ReGLU(torch.nn.Module):
    """A gated activation: the first half of the last axis, times the ReLU of the second.

    It is the module of `nn("reglu")`, and a choice for the FT-Transformer's `ffn_activation`.

    Example:
        >>> import torch
        >>> tp.ReGLU()(torch.tensor([[2.0, 3.0, -1.0, 4.0]]))
        tensor([[ 0., 12.]])
    """

    def forward(self, input: Tensor) -> Tensor:
        value, gate = input.chunk(2, dim=-1)
        return value * F.relu(gate)

    @rule()
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        value, gate = x.chunk(2, -1)
        opened = tape.elementwise(torch.threshold, gate, 0, 0)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dx = new_buffer(x.shape)
            by_value, by_gate = dx.chunk(2, -1)
            tape.call(torch.mul, dy, opened, out=by_value)
            tape.call(torch.mul, dy, value, out=by_gate)
            tape.call(torch.ops.aten.threshold_backward.grad_input, by_gate, opened, 0, grad_input=by_gate)
            return [dx]

        return tape.elementwise(torch.mul, value, opened), backward


class GEGLU(torch.nn.Module):
    """A gated activation: the first half of the last axis, times the GELU of the second.

    It is the module of `nn("geglu")`, and a choice for the FT-Transformer's `ffn_activation`.

    Example:
        >>> import torch
        >>> tp.GEGLU()(torch.ones(2, 8)).shape
        torch.Size([2, 4])
    """

    def forward(self, input: Tensor) -> Tensor:
        value, gate = input.chunk(2, dim=-1)
        return value * F.gelu(gate)


class _Gated(FloatLayer):
    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        axis = valid_axis(dict(param_vals).get("dim", -1), shape)
        assert_not_batch_dim(axis, shape)
        if not divides(2, shape[axis]):
            raise ShapeError(f"Axis {axis} is split in halves, so its size must be even, got {shape[axis]}.")
        return [shape.resized(axis, shape[axis] // 2)]


@builtin
class Glu(_Gated):
    """The first half of the axis `dim`, times the sigmoid of the second. Halves that axis."""

    default_id, module_generator = "nn_glu", torch.nn.GLU

    class Params(params.Params):
        dim: int = -1


@builtin
class ReluGated(_Gated):
    """The first half of the last axis, times the ReLU of the second. Halves that axis."""

    default_id, module_generator = "nn_reglu", ReGLU


@builtin
class GeluGated(_Gated):
    """The first half of the last axis, times the GELU of the second. Halves that axis."""

    default_id, module_generator = "nn_geglu", GEGLU
