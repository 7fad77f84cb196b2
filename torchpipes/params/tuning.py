"""`to_tune`: a range or a list of values that stands in the place of a parameter's value."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from torchpipes.errors import ParamError, listing
from torchpipes.params.schema import Params, ParamVals, check_values, describe_type, short_repr

_OPEN_BOUND_MARGIN = 1e-6


@dataclass(frozen=True, repr=False)
class TuneToken:
    """What `to_tune` returns."""

    lower: Any = None
    upper: Any = None
    levels: tuple[Any, ...] = ()
    logscale: bool = False
    internal: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.lower, int) and isinstance(self.upper, int)

    def completed(self, schema: type[Params], name: str, owner: str) -> "TuneToken":
        """The token with its bounds or levels filled in and typed as the parameter's. Raises if it does not fit."""
        field, token, culprit = schema.model_fields[name], self, f"{owner}: {name}={self!r}"
        if self.internal and name != "epochs":
            raise ParamError(f"{culprit} is invalid: early stopping tunes only epochs.")
        if self == TuneToken():
            token = replace(token, levels=_levels_of(field.annotation))
        if not token.levels:
            lower = _bound(field, "ge", "gt", +1) if self.lower is None else self.lower
            upper = _bound(field, "le", "lt", -1) if self.upper is None else self.upper
            if lower is None or upper is None:
                raise ParamError(f"{culprit} needs two bounds or a list of values: the type is {describe_type(field)}.")
            token = replace(token, lower=lower, upper=upper)
        for value in token.levels or (token.lower, token.upper):
            check_values(schema, {name: value}, owner)
        if token.levels:
            return token
        if token.lower >= token.upper:
            raise ParamError(f"{culprit} is invalid: the lower bound must be below the upper one.")
        if token.logscale and token.lower <= 0:
            raise ParamError(f"{culprit} is invalid: a log scale needs a lower bound above 0.")
        kind: Any = field.annotation
        typed = pydantic.TypeAdapter(kind, config={"arbitrary_types_allowed": True}).validate_python
        return replace(token, lower=typed(token.lower), upper=typed(token.upper))

    def __repr__(self) -> str:
        if self.levels:
            return f"to_tune([{', '.join(map(short_repr, self.levels))}])"
        given = [f"{name}={value}" for name, value in vars(self).items() if value is True or _is_number(value)]
        return f"to_tune({', '.join(given)})"


def to_tune(lower: Any = None, upper: Any = None, *, logscale: bool = False, internal: bool = False) -> TuneToken:
    """Mark a parameter for `tune` or `auto_tuner`, with the range or the values to search.

    Args:
        lower, upper: The bounds; one that is left out is the parameter's own. In place of both, a list of values,
            as in `to_tune(["relu", "gelu"])`. `to_tune()` takes all of the parameter's choices.
        logscale: Search the range on a logarithmic scale.
        internal: Let early stopping find the number of epochs, as in `epochs=to_tune(upper=200, internal=True)`.

    Returns:
        A placeholder to set as the parameter's value.

    Example:
        >>> learner = tp.lrn("classif.mlp", opt__lr=tp.to_tune(1e-4, 1e-1, logscale=True))
        >>> learner.param_set["opt.lr"]
        to_tune(lower=0.0001, upper=0.1, logscale=True)
    """
    if isinstance(lower, Iterable) and not isinstance(lower, str | Mapping | set):
        levels = tuple(lower.tolist() if hasattr(lower, "tolist") else lower)
        if not levels or upper is not None or logscale or internal:
            raise ParamError("to_tune takes a list of one value at least, and then no other argument.")
        return TuneToken(levels=levels)
    for bound in (lower, upper):
        if bound is not None and not (_is_number(bound) and math.isfinite(bound)):
            raise ParamError(f"to_tune takes finite numbers as bounds, or a list of values, got {bound!r}.")
    lower, upper = (bound.item() if hasattr(bound, "item") else bound for bound in (lower, upper))
    return TuneToken(lower, upper, (), logscale, internal)


def check_tunable(schema: type[Params], values: Mapping[str, Any], owner: str) -> ParamVals | ParamError:
    """`check_values` for values that may hold tokens. Those count as incomplete."""
    tokens = tokens_in(values)
    for name, token in tokens.items():
        token.completed(schema, name, owner)
    checked = check_values(schema, {name: value for name, value in values.items() if name not in tokens}, owner)
    return _still_to_tune(tokens, owner) if tokens else checked


def tokens_in(values: Mapping[str, Any]) -> dict[str, TuneToken]:
    """The values that are tokens."""
    return {name: value for name, value in values.items() if isinstance(value, TuneToken)}


def refuse_tokens(values: Mapping[str, Any], owner: str) -> None:
    """Raise if one of the values is still to be tuned."""
    if tokens := tokens_in(values):
        raise _still_to_tune(tokens, owner)


def _still_to_tune(names: Iterable[str], owner: str) -> ParamError:
    return ParamError(
        f"{owner}: to_tune() is in the place of {listing(names)}. Set a value, or use tune or auto_tuner."
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _levels_of(annotation: Any) -> tuple[Any, ...]:
    """All values of a type, or none if they cannot be listed."""
    if get_origin(annotation) in (Union, UnionType):
        parts = [_levels_of(part) for part in get_args(annotation)]
        return tuple(level for part in parts for level in part) if all(parts) else ()
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return (False, True) if annotation is bool else (None,) if annotation is type(None) else ()


def _bound(field: FieldInfo, closed: str, open: str, inwards: int) -> Any:
    for constraint in field.metadata:
        if (bound := getattr(constraint, closed, None)) is not None:
            return bound
        if (bound := getattr(constraint, open, None)) is not None:
            return bound + inwards * (1 if field.annotation is int else _OPEN_BOUND_MARGIN)
    return None
