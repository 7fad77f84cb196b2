"""Declaring parameters, and checking values against a declaration."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, get_args

import pydantic
from pydantic.fields import FieldInfo

from torchpipes.errors import Error, ParamError, ignoring_warnings

Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
Fraction = Annotated[float, pydantic.Field(gt=0, lt=1)]


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(pydantic.BaseModel)


class _ParamsMeta(ModelMetaclass):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A parameter may be called `validate` or `copy`: we never call those methods of the model.
        with ignoring_warnings("Field name .* shadows an attribute"):
            # Or pydantic would keep this frame's variables, which cannot be pickled.
            return super().__new__(cls, *args, **{"__pydantic_reset_parent_namespace__": False, **kwargs})


class Params(pydantic.BaseModel, metaclass=_ParamsMeta):
    """Base for declaring parameters: each pydantic field is one, and is required unless it has a default.

    A `model_validator` can relate several fields. It runs when the values are used, so that
    they can be set one at a time.

    Example:
        >>> import pydantic
        >>> class Noise(tp.PipeOp):
        ...     class Params(tp.Params):
        ...         sd: pydantic.PositiveFloat = 0.1
        >>> Noise().param_vals, Noise(sd=0.5).param_vals
        ({'sd': 0.1}, {'sd': 0.5})
    """

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True, protected_namespaces=()
    )

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _refuse_coercion(cls, value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        # pydantic's strict mode would do this too, but also refuses numpy numbers and lists for tuples.
        result = validate(value)
        _check_conversion(value, result)
        return result


def _check_conversion(value: Any, result: Any) -> None:
    if isinstance(value, bool | str) and type(result) in (int, float):
        raise ValueError("input should be a number")
    if isinstance(value, str) and isinstance(result, bool):
        raise ValueError("input should be True or False")
    if isinstance(result, float) and result != result:
        raise ValueError("input should not be NaN")
    is_converted_row = isinstance(value, list | tuple) and isinstance(result, list | tuple) and result is not value
    if is_converted_row and len(value) == len(result):
        for item, converted in zip(value, result, strict=True):
            _check_conversion(item, converted)


class ParamVals(Mapping[str, Any]):
    """Checked parameter values with defaults filled in: a read-only mapping with attribute access.

    An op has one as `param_vals`, and shape rules are given one.

    Args:
        values: The values by name.

    Example:
        >>> values = tp.ParamVals({"out_features": 8, "bias": True})
        >>> values.out_features, values["bias"]
        (8, True)
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There is no parameter {name!r} among {list(self)}.")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{name!r} is read-only here. Parameters change through param_set.set_values().")

    def __repr__(self) -> str:
        return repr(vars(self))


def check_values(schema: type[Params], values: Mapping[str, Any], owner: str) -> ParamVals | ParamError:
    """Raise for an invalid value. If the values are only incomplete, return the error for later."""
    try:
        return ParamVals(vars(schema.model_validate(values)))
    except pydantic.ValidationError as error:
        problems = error.errors(include_url=False)
    invalid = [p for p in problems if p["loc"] and (p["type"] != "missing" or len(p["loc"]) > 1)]
    if invalid:
        name = str(invalid[0]["loc"][0])
        for problem in invalid:
            if isinstance(cause := problem.get("ctx", {}).get("error"), Error):
                raise type(cause)(f"{owner}: {name}: {cause}")
        given = values.get(name, invalid[0]["input"])  # a default may be invalid too
        rules = dict.fromkeys(_rule(p["msg"]) for p in invalid if p["loc"][0] == name)
        raise ParamError(f"{owner}: {name}={short_repr(given)} is invalid: {', or '.join(rules)}.")
    if missing := [str(p["loc"][0]) for p in problems if p["loc"]]:
        return ParamError(f"{owner}: {', '.join(missing)} must be set, as in {missing[0]}=...")
    return ParamError(f"{owner}: {_rule(problems[0]['msg'])}.")


def _rule(message: str) -> str:
    message = message.removeprefix("Value error, ").rstrip(".")
    return message[:1].lower() + message[1:]


def short_repr(value: Any) -> str:
    """A value as it appears in messages and printed ops."""
    if type(value).__name__ == "DataFrame":  # it would print on several lines
        value = value.to_numpy().tolist()
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = 60
    return printer.repr(value)


def format_values(values: Mapping[str, Any]) -> str:
    """Values as keyword arguments: `a=1, b='x'`."""
    return ", ".join(f"{name}={short_repr(values[name])}" for name in values)


_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


def describe_type(field: FieldInfo) -> str:
    """A field's type and bounds, such as `float >= 0, <= 1`."""
    bounds = [
        f"{sign} {getattr(item, name)}"
        for item in field.metadata
        for name, sign in _BOUNDS.items()
        if getattr(item, name, None) is not None
    ]
    return f"{_type_name(field.annotation)} {', '.join(bounds)}".strip()


def _type_name(annotation: Any) -> str:
    arguments = get_args(annotation)
    if annotation is type(None):
        return "None"
    if annotation is Ellipsis:
        return "..."
    name = getattr(annotation, "__name__", "Union" if arguments else repr(annotation))
    if name == "Annotated":
        return describe_type(FieldInfo.from_annotation(annotation))
    if name in ("Union", "Optional"):
        return " | ".join(map(_type_name, arguments))
    if name == "Literal":
        return " | ".join(map(repr, arguments))
    if arguments and name != "Callable":
        return f"{name}[{', '.join(map(_type_name, arguments))}]"
    return re.sub(r"^\w+\.", "", name)
