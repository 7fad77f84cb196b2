"""Any function or module class as a layer, in one line."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes import params
from torchpipes.errors import ParamError
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import ParamVals
from torchpipes.params.signature import call_with_declared, params_from_signature
from torchpipes.pipeops.custom import (
    apply_shape_rule,
    check_shape_rule,
    function_params,
    input_channels,
    module_params,
    output_channels,
)
from torchpipes.pipeops.layers.base import OptionalTask, builtin, known_size
from torchpipes.shapes import Shapes

# The arguments by which torch's layers ask for an input size, and the input and the axis that have it.
_INPUT_SIZES = {
    **dict.fromkeys(("in_features", "in1_features", "input_size", "d_model", "embed_dim", "normalized_shape"), (0, -1)),
    **dict.fromkeys(("in_channels", "num_features", "num_channels"), (0, 1)),
    "in2_features": (1, -1),
}
_RECURRENT = (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU)
_RETURNS_PAIR = {kind.forward for kind in (*_RECURRENT, torch.nn.MultiheadAttention)}


class _Wrapper(PipeOpTorch):
    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        check_shape_rule(self.id, self.config.shapes_out)
        return apply_shape_rule(self.config.shapes_out, shapes_in, param_vals, task)

    def _gives(self, of_inputs: Sequence[Gives | None], param_vals: ParamVals) -> Gives | None:
        return None


class Function(torch.nn.Module):
    """Calls a function on its input."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        super().__init__()
        self.function, self.keywords = function, dict(keywords)

    @property
    def random_in_eval(self) -> bool:
        return getattr(self.function, "random_in_eval", False)

    def forward(self, input: torch.Tensor) -> Any:
        return self.function(input, **self.keywords)

    def extra_repr(self) -> str:
        return str(getattr(self.function, "__name__", ""))


@builtin
class FunctionLayer(_Wrapper):
    """A function of one tensor: `nn("fn", torch.exp)`. Its further arguments are the parameters."""

    default_id = "nn_fn"
    _several_outputs = 'Pick one, as in x.max(1).values, or use nn("module", ModuleClass, n_outputs=...).'

    class Config(params.Params):
        fn: Callable[..., Any]
        param_set: type[params.Params] | None = Field(None, description="In place of the inferred parameters.")
        shapes_out: Callable[..., Any] | None = Field(None, description="A shape rule. By default, tracing.")

    @property
    def param_vals(self) -> ParamVals:
        try:
            return super().param_vals
        except ParamError as error:
            raise ParamError(
                f'{error} Only the first argument is an input; for several, use nn("module", ModuleClass).'
            ) from None

    def _schema(self) -> type[params.Params]:
        if isinstance(self.config.fn, torch.nn.Module | type):
            raise ParamError(f'{self.id} takes a function. For a module, use nn("module", ModuleClass, ...).')
        return function_params(self.id, self.config.fn, self.config.param_set)

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Function(self.config.fn, param_vals)


class _RnnParams(params.Params):
    nonlinearity: Literal["tanh", "relu"] = "tanh"


def _recurrent_params(kind: type) -> type[params.Params]:
    """The parameters of a recurrent layer, read from `RNNBase`, since its subclasses take `*args` and `**kwargs`."""
    without = ("mode",) if kind is torch.nn.LSTM else ("mode", "proj_size")
    return params_from_signature(torch.nn.RNNBase, without, _RnnParams if kind is torch.nn.RNN else params.Params)


@cache
def _with_graph_defaults(schema: type[params.Params]) -> type[params.Params]:
    fields: dict[str, Any] = {
        name: (Any, Field(None, description="By default, from the input's shape."))
        for name, field in schema.model_fields.items()
        if name in _INPUT_SIZES and field.is_required()
    }
    if "batch_first" in schema.model_fields:  # torch's default would mix the rows of a batch without an error
        fields["batch_first"] = (bool, True)
    return pydantic.create_model("Params", __base__=schema, **fields)


def _copied(module: Any) -> Any:
    """A deep copy. Lazy weights are made anew on the default device: torch can neither copy nor move all of them."""
    tensors = (*module.parameters(), *module.buffers()) if isinstance(module, torch.nn.Module) else ()
    lazy: Any = filter(torch.nn.parameter.is_lazy, tensors)
    device = torch.get_default_device()
    return copy.deepcopy(module, {id(one): type(one)(one.requires_grad, device, one.dtype) for one in lazy})


@builtin
class ModuleLayer(_Wrapper):
    """Any torch module class: `nn("module", torch.nn.InstanceNorm1d, affine=True)`.

    The arguments of `__init__` are the parameters. An input size with one of torch's usual names,
    such as `in_features`, `in_channels` or `num_features`, is filled in, and `batch_first` is True.
    torch's recurrent and attention layers give their output alone, without states or weights. Of a
    module that exists already, each network gets a copy, with the weights that it had when the op was made.
    """

    default_id = "nn_module"
    _several_outputs = "Declare several outputs with n_outputs=."

    class Config(params.Params):
        module: Annotated[Callable[..., Any], pydantic.AfterValidator(_copied)]
        param_set: type[params.Params] | None = Field(None, description="In place of the inferred parameters.")
        shapes_out: Callable[..., Any] | None = Field(None, description="A shape rule. By default, tracing.")
        n_inputs: NonNegativeInt | tuple[str, ...] | None = Field(None, description="By default, from `forward`.")
        n_outputs: PositiveInt | tuple[str, ...] = Field(1, description="A count, or names.")

    @property
    def inname(self) -> Sequence[str]:
        return input_channels(self.id, self.config.module, self.config.n_inputs)

    @property
    def outname(self) -> Sequence[str]:
        return output_channels(self.id, self.config.n_outputs)

    def _schema(self) -> type[params.Params]:
        module, declared = self.config.module, self.config.param_set
        if isinstance(module, torch.nn.Module):
            return params.Params
        if module in _RECURRENT and declared is None:
            return _with_graph_defaults(_recurrent_params(module))
        return _with_graph_defaults(module_params(self.id, module, declared))

    def _call_module(self, module: Callable[..., Any], inputs: Sequence[Any], param_vals: ParamVals) -> Any:
        forward = getattr(self.config.module, "forward", None)
        is_pair = getattr(forward, "__func__", forward) in _RETURNS_PAIR
        return module(*inputs)[0] if is_pair and len(self.output) == 1 else module(*inputs)

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        module: Any = self.config.module
        if isinstance(module, torch.nn.Module):
            copied: torch.nn.Module = _copied(module)
            return copied.to(torch.get_default_device())
        arguments = dict(param_vals)
        for name, (position, axis) in _INPUT_SIZES.items():
            if name in arguments and arguments[name] is None:
                arguments[name] = known_size(shapes_in[position], axis, name)
        made: torch.nn.Module = call_with_declared(module, {"shapes_in": shapes_in, "task": task}, **arguments)
        return made
