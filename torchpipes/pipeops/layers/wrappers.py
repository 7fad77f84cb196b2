"""Any function or module class as a layer, in one line."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any

import pydantic
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from torchpipes import params
from torchpipes.errors import ParamError
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.params import ParamVals
from torchpipes.params.signature import call_with_declared, named_arguments
from torchpipes.pipeops.custom import (
    apply_shape_rule,
    check_shape_rule,
    input_channels,
    module_params,
    output_channels,
)
from torchpipes.pipeops.layers.base import (
    OptionalTask,
    builtin,
    known_size,
)
from torchpipes.shapes import (
    Shapes,
)

# The arguments by which torch's layers ask for an input size, and the axis that has it.
_INPUT_SIZES = {
    **dict.fromkeys(("in_features", "input_size", "d_model", "embed_dim", "normalized_shape"), -1),
    **dict.fromkeys(("in_channels", "num_features", "num_channels"), 1),
}


class _Wrapper(PipeOpTorch):
    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        check_shape_rule(self.id, self.config.shapes_out)
        return apply_shape_rule(self.config.shapes_out, shapes_in, param_vals, task)


class Function(torch.nn.Module):
    """Calls a function on its input."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        super().__init__()
        self.function, self.keywords = function, dict(keywords)

    def forward(self, input: torch.Tensor) -> Any:
        return self.function(input, **self.keywords)

    def extra_repr(self) -> str:
        return str(getattr(self.function, "__name__", ""))


@builtin
class FunctionLayer(_Wrapper):
    """A function of one tensor: `nn("fn", torch.exp)`. Its further arguments are the parameters."""

    default_id = "nn_fn"

    class Config(params.Params):
        fn: Callable[..., Any]
        param_set: type[params.Params] | None = Field(None, description="In place of the inferred parameters.")
        shapes_out: Callable[..., Any] | None = Field(None, description="A shape rule. By default, tracing.")

    def _schema(self) -> type[params.Params]:
        function, declared = self.config.fn, self.config.param_set
        if isinstance(function, torch.nn.Module | type):
            raise ParamError(f'{self.id} takes a function. For a module, use nn("module", ModuleClass, ...).')
        if inspect.isbuiltin(function):  # torch's own have no signature
            return declared or params.Params
        return module_params(self.id, function, declared, tuple(named_arguments(function))[:1])

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Function(self.config.fn, param_vals)


@cache
def _with_optional_sizes(schema: type[params.Params]) -> type[params.Params]:
    sizes: dict[str, Any] = {
        name: (Any, Field(None, description="By default, from the input's shape."))
        for name, field in schema.model_fields.items()
        if name in _INPUT_SIZES and field.is_required()
    }
    return pydantic.create_model("Params", __base__=schema, **sizes)


@builtin
class ModuleLayer(_Wrapper):
    """Any torch module class: `nn("module", torch.nn.InstanceNorm1d, affine=True)`.

    The arguments of `__init__` are the parameters. An input size with one of torch's usual names,
    such as `in_features`, `in_channels` or `num_features`, is filled in. Of a module that exists
    already, each network gets a copy, with the weights that it had when the op was made.
    """

    default_id = "nn_module"

    class Config(params.Params):
        module: Annotated[Callable[..., Any], pydantic.AfterValidator(copy.deepcopy)]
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
        if isinstance(self.config.module, torch.nn.Module):
            return params.Params
        return _with_optional_sizes(module_params(self.id, self.config.module, self.config.param_set))

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        module: Any = self.config.module
        if isinstance(module, torch.nn.Module):
            return copy.deepcopy(module).to(torch.get_default_device())
        arguments = dict(param_vals)
        for name, axis in _INPUT_SIZES.items():
            if name in arguments and arguments[name] is None:
                arguments[name] = known_size(shapes_in[0], axis, name)
        made: torch.nn.Module = call_with_declared(module, {"shapes_in": shapes_in, "task": task}, **arguments)
        return made
