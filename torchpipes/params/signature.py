"""Parameters inferred from the signature of a class or function."""

import inspect
import sys
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, ForwardRef, Optional, get_args

import pydantic

from torchpipes.errors import ParamError
from torchpipes.params.schema import Params


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, where an annotation may name what is imported only for type checkers."""
    if sys.version_info < (3, 14):  # the Python of the GPU tests
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def named_arguments(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments of a class or function, less `*args` and `**kwargs`."""
    arguments = signature_of(function).parameters
    return {name: p for name, p in arguments.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    """Whether a class or function has `**kwargs`."""
    return any(p.kind is p.VAR_KEYWORD for p in signature_of(function).parameters.values())


def call_with_declared(function: Callable[..., Any], offered: dict[str, Any], /, **given: Any) -> Any:
    """Call `function` with `given`, and with those of the `offered` arguments that it names."""
    declared = named_arguments(function)
    return function(**given, **{name: value for name, value in offered.items() if name in declared})


@lru_cache(maxsize=1024)
def params_from_signature(
    function: Callable[..., Any], without: Collection[str] = (), base: type[Params] = Params
) -> type[Params]:
    """One parameter for each named argument, with its annotation's type and bounds and its default."""
    fields: dict[str, Any] = {}
    for name, argument in named_arguments(function).items():
        if name in without:
            continue
        if name.startswith("_"):
            if argument.default is argument.empty:
                raise ParamError(f"The argument {name!r} of {function!r} needs a default or a public name.")
            continue
        annotation = _annotation(argument, function)
        if argument.default is None:
            annotation = Optional[annotation]  # noqa: UP045 (`|` fails on some annotations)
        fields[name] = (annotation, ... if argument.default is argument.empty else argument.default)
    return pydantic.create_model("Params", __base__=base, **fields)


def _has_unknown_name(annotation: Any) -> bool:
    return isinstance(annotation, ForwardRef) or any(map(_has_unknown_name, get_args(annotation)))


def _annotation(argument: inspect.Parameter, function: Callable[..., Any]) -> Any:
    if argument.annotation is argument.empty or _has_unknown_name(argument.annotation):
        return Any
    if not isinstance(argument.annotation, str):
        return argument.annotation
    source = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    namespace = getattr(source, "__globals__", None) or vars(sys.modules[function.__module__])
    try:
        return eval(argument.annotation, namespace)  # as typing.get_type_hints does, but one at a time
    except NameError:  # imported only for type checkers
        return Any
