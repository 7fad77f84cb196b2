"""`pipeop_torch`: an op from a torch module and, if wanted, a shape rule."""

import copyreg
import pickle
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import cloudpickle
import torch

from torchpipes import params
from torchpipes.data.task import Task
from torchpipes.errors import GraphError, ParamError, listing
from torchpipes.graph.channel import VARARG, channel_names
from torchpipes.graph.ids import valid_id
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.origins import is_generated
from torchpipes.params.signature import (
    call_with_declared,
    named_arguments,
    params_from_signature,
    signature_of,
    takes_any_keyword,
)
from torchpipes.shapes import Shapes

Channels = int | str | Sequence[str]
SUPPLIED = ("shapes_in", "task")  # arguments of a module that come from the graph


def pipeop_torch(
    id: str,
    module: Callable[..., torch.nn.Module],
    *,
    shapes_out: Callable[..., ShapesOut] | None = None,
    param_set: type[params.Params] | None = None,
    in_channels: Channels | None = None,
    out_channels: Channels = 1,
) -> type[PipeOpTorch]:
    """Make an op class from a torch module class.

    Args:
        id: The default id. Start it with `nn_` and register the class under it for `nn(...)` to find it.
        module: Its `__init__` may declare `shapes_in` and `task`. The other arguments are the op's
            parameters, with their annotations' types and bounds and their defaults.
        shapes_out: Declares any of `shapes_in`, `param_vals` and `task`, and returns one shape for
            each output. Without it, shapes are traced on meta tensors, which have no data.
        param_set: A `Params` subclass, in place of the inferred parameters.
        in_channels: Names or a count, where 0 takes any number. By default, the arguments of
            `forward` that have no default.
        out_channels: Names or a count. `forward` returns several outputs in order, or as a dict.

    Returns:
        A subclass of `PipeOpTorch`. Call it with parameter values to get an op.

    Example:
        >>> import torch
        >>> Shuffle = tp.pipeop_torch("nn_shuffle", torch.nn.PixelShuffle)
        >>> Shuffle(upscale_factor=2).shapes_out((None, 12, 8, 8))
        {'output': (None, 3, 16, 16)}
    """
    if isinstance(module, torch.nn.Module) or not callable(module):
        raise GraphError(f"{id}: pass the module's class, so that each network gets fresh weights; got {module!r}.")
    check_shape_rule(id, shapes_out)
    words = valid_id(id).removeprefix("nn_").split("_")
    namespace = {
        "__doc__": module.__doc__,
        "default_id": id,
        "module_generator": module,
        "shape_rule": shapes_out,
        "Params": module_params(id, module, param_set),
        "inname": input_channels(id, module, in_channels),
        "outname": output_channels(id, out_channels),
    }
    options = {
        "shapes_out": shapes_out,
        "param_set": param_set,
        "in_channels": in_channels,
        "out_channels": out_channels,
    }
    name = "PipeOpTorch" + "".join(word.capitalize() for word in words)
    return made_class(name, _FromModule, namespace, pipeop_torch, (id, module), options)


def check_shape_rule(id: str, rule: Callable[..., Any] | None) -> None:
    """Raise unless the rule needs only arguments that it can be given."""
    if rule is None:
        return
    if not callable(rule):
        raise GraphError(f"{id}: shapes_out must be a function, got {rule!r}.")
    if unknown := [name for name in _required(rule) if name not in (*SUPPLIED, "param_vals")]:
        raise GraphError(f"{id}: shapes_out may take shapes_in, param_vals and task, but it needs {listing(unknown)}.")


def apply_shape_rule(
    rule: Callable[..., ShapesOut] | None, shapes_in: Shapes, param_vals: params.ParamVals, task: Task | None
) -> ShapesOut:
    """Call a rule with the arguments that it declares. Without a rule, ask for tracing."""
    if rule is None:
        return NotImplemented  # type: ignore[no-any-return]
    offered = {"shapes_in": shapes_in, "param_vals": param_vals, "task": task}
    return rule(**offered) if takes_any_keyword(rule) else call_with_declared(rule, offered)


def module_params(
    id: str, module: Callable[..., Any], declared: type[params.Params] | None, without: tuple[str, ...] = SUPPLIED
) -> type[params.Params]:
    """The parameters of a module: the declared ones if they suit its signature, or else inferred ones."""
    if declared is None:
        hidden = ("inplace",) if _is_off_by_default(module, "inplace") else ()
        return params_from_signature(module, without + hidden)
    if not (isinstance(declared, type) and issubclass(declared, params.Params)):
        raise ParamError(f"{id}: param_set must be a subclass of torchpipes.Params, got {declared!r}.")
    extra = [name for name in declared.model_fields if name not in named_arguments(module)]
    if extra and not takes_any_keyword(module):
        raise ParamError(f"{id}: param_set has {listing(extra)}, which the module does not take.")
    if lacking := [name for name in _required(module) if name not in (*without, *declared.model_fields)]:
        raise ParamError(f"{id}: the module needs {listing(lacking)}, which param_set lacks.")
    return declared


def function_params(id: str, function: Callable[..., Any], declared: type[params.Params] | None) -> type[params.Params]:
    """The parameters of a function whose first argument is the input tensor."""
    try:
        first = tuple(named_arguments(function))[:1]
    except ValueError:  # most of torch's own functions have no signature
        return declared or params.Params
    return module_params(id, function, declared, first)


def input_channels(id: str, module: Any, given: Channels | None) -> tuple[str, ...]:
    """The input channels, checked against `forward`."""
    if not hasattr(module, "forward"):  # a function that returns a module
        return _channels(id, "input", 1 if given is None else given)
    arguments = list(signature_of(module.forward).parameters.values())[isinstance(module, type) :]
    if by_keyword := [p.name for p in arguments if p.kind is p.KEYWORD_ONLY and p.default is p.empty]:
        raise GraphError(f"{id}: tensors go to forward by position, but it needs {listing(by_keyword)} by keyword.")
    positional = [p for p in arguments if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = tuple(p.name for p in positional if p.default is p.empty)
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in arguments)
    if given is None:
        return (VARARG,) if is_variadic or not positional else required or (positional[0].name,)
    names = _channels(id, "input", given)
    if names != (VARARG,) and (len(names) < len(required) or (len(names) > len(positional) and not is_variadic)):
        raise GraphError(
            f"{id}: forward takes {listing(p.name for p in positional)}, so it cannot have {len(names)} inputs."
        )
    return names


def output_channels(id: str, given: Channels) -> tuple[str, ...]:
    """The output channels."""
    names = _channels(id, "output", given)
    if VARARG in names:
        raise GraphError(f"{id}: out_channels must be names or a count from 1, got {given!r}.")
    return names


def _channels(id: str, stem: str, given: Channels) -> tuple[str, ...]:
    if isinstance(given, int) and given >= 0:
        return channel_names(stem, given)
    names = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Sequence) else ()
    if not names or len(set(names)) < len(names) or (VARARG in names and len(names) > 1):
        raise GraphError(f"{id}: the {stem} channels must be a count or distinct names, got {given!r}.")
    return names


def _required(function: Callable[..., Any]) -> list[str]:
    return [name for name, argument in named_arguments(function).items() if argument.default is argument.empty]


def _is_off_by_default(function: Callable[..., Any], name: str) -> bool:
    argument = named_arguments(function).get(name)
    return argument is not None and argument.default is False


class _FromModule(PipeOpTorch):
    shape_rule: ClassVar[Callable[..., ShapesOut] | None]

    def _shapes_out(self, shapes_in: Shapes, param_vals: params.ParamVals, task: Task | None) -> ShapesOut:
        return apply_shape_rule(type(self).shape_rule, shapes_in, param_vals, task)

    def _shape_dependent_params(
        self, shapes_in: Shapes, param_vals: params.ParamVals, task: Task | None
    ) -> dict[str, Any]:
        declared = named_arguments(type(self).module_generator)
        supplied = zip(SUPPLIED, (shapes_in, task), strict=True)
        return {**param_vals, **{name: value for name, value in supplied if name in declared}}


class _MadeClass(type):
    """The type of the classes that `pipeop_torch` and its like make. They pickle as the call that made them."""


_made_classes: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def made_class[T](
    name: str, base: type[T], namespace: dict[str, Any], maker: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> type[T]:
    """A subclass of `base` that pickles as `maker(*arguments, **options)`."""
    made = _MadeClass(name, (base,), {**namespace, "_maker": maker, "_arguments": arguments, "_options": options})
    return _remember(made, uuid.uuid4().hex)  # type: ignore[no-any-return]


def _remember(made: Any, token: str) -> Any:
    made._token = token
    _made_classes[token] = made
    return made


def _reduce_class(made: Any) -> Any:
    if not is_generated(made):  # a subclass, written as usual
        return made.__qualname__
    options = cloudpickle.dumps(made._options)  # a rule may be a lambda
    return _restore_class, (made._token, made._maker, made._arguments, options)


def _restore_class(token: str, maker: Any, arguments: tuple[Any, ...], options: bytes) -> Any:
    if (known := _made_classes.get(token)) is not None:
        return known
    return _remember(maker(*arguments, **pickle.loads(options)), token)


copyreg.pickle(_MadeClass, _reduce_class)
