"""The flat, live view of the parameters of an object and its parts."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from pydantic.fields import FieldInfo

from torchpipes.errors import ParamError, suggestion
from torchpipes.params.schema import ParamVals, describe_type, short_repr
from torchpipes.params.tuning import check_tunable

if TYPE_CHECKING:
    import pandas as pd

    from torchpipes.params.configurable import Configurable

_UNSET = object()


class Slot(NamedTuple):
    """Where one parameter's value is stored: the object that owns it, and its name there."""

    owner: Configurable
    name: str
    is_alias: bool = False  # a second name for a parameter that is listed under another

    @property
    def field(self) -> FieldInfo:
        return self.owner._schema().model_fields[self.name]

    @property
    def is_set(self) -> bool:
        return self.name in self.owner._values

    @property
    def has_value(self) -> bool:
        return self.is_set or not self.field.is_required()

    @property
    def value(self) -> Any:
        if self.is_set:
            return _detached(self.owner._values[self.name])
        return self.field.get_default(call_default_factory=True)


class _RestatedSlot(Slot):
    changes: dict[str, Any]

    @property
    def field(self) -> FieldInfo:
        field = copy.copy(super().field)
        for name, value in self.changes.items():
            setattr(field, name, value)
        return field


def restated(slot: Slot, **changes: Any) -> Slot:
    """A nested part's parameter, with a `default` or `description` that the enclosing object overrides."""
    twin = _RestatedSlot(*slot)
    twin.changes = {"default_factory": None, **changes} if "default" in changes else changes
    return twin


class ParamSet:
    """A live view of an object's parameters by name, nested ones as `<prefix>.<name>`.

    Ops, graphs and learners have one as `param_set`. Changes go straight to the objects that own the parameters.

    Args:
        owner: The object's id, for messages.
        slots: A function that lists each parameter's name and where its value is stored.
        frozen: The names of the constructor arguments, which cannot be set.

    Example:
        >>> graph = tp.nn("linear", out_features=8) >> tp.nn("dropout")
        >>> param_set: tp.ParamSet = graph.param_set.set_values(dropout__p=0.1)
        >>> param_set.get_values()
        {'linear.out_features': 8, 'linear.bias': True, 'dropout.p': 0.1}
    """

    def __init__(
        self, owner: str, slots: Callable[[], Iterable[tuple[str, Slot]]], frozen: Collection[str] = ()
    ) -> None:
        self._owner = owner
        self._slots = slots
        self._frozen = frozen

    def ids(self) -> list[str]:
        """The names of all parameters."""
        return list(self._listed())

    @property
    def values(self) -> MutableMapping[str, Any]:
        """The values that were set. Assigning checks and sets one; `del` unsets it."""
        return _SetValues(self)

    @values.setter
    def values(self, values: Mapping[str, Any]) -> None:
        self.set_values({**dict.fromkeys(self.values, _UNSET), **values})

    def get_values(self) -> dict[str, Any]:
        """The values that were set, and the defaults of the others."""
        return {name: slot.value for name, slot in self._listed().items() if slot.has_value}

    def set_values(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> Self:
        """Check and set values: all of them, or none if one is invalid. `a__b` stands for `a.b`."""
        if not isinstance(values, Mapping | None):
            raise ParamError(f"{self._owner}: values must come as a dict by name, got {short_repr(values)}.")
        slots = dict(self._slots())
        updated: dict[Configurable, dict[str, Any]] = {}
        for name, value in {**(values or {}), **named}.items():
            slot = self._find(name, slots)
            own = updated.setdefault(slot.owner, dict(slot.owner._values))
            if value is _UNSET:
                own.pop(slot.name, None)
            else:
                own[slot.name] = _detached(value)
        checked = [check_tunable(owner._schema(), own, owner.id) for owner, own in updated.items()]
        for (owner, own), result in zip(updated.items(), checked, strict=True):
            owner._values = own
            owner._checked = result if isinstance(result, ParamVals) else None
        return self

    def table(self) -> pd.DataFrame:
        """One row a parameter: its type, default, the value that was set, and its description."""
        import pandas as pd

        rows = {
            name: (
                describe_type(slot.field),
                describe_default(slot.field),
                short_repr(slot.value) if slot.is_set else "",
                slot.field.description or "",
            )
            for name, slot in self._listed().items()
        }
        return pd.DataFrame(list(rows.values()), list(rows), ["type", "default", "value", "description"])

    def __getitem__(self, name: str) -> Any:
        slot = self._find(name, dict(self._slots()))
        if not slot.has_value:
            raise ParamError(f"{self._owner}: {name} is not set, and has no default.")
        return slot.value

    def __setitem__(self, name: str, value: Any) -> None:
        self.set_values({name: value})

    def __contains__(self, name: object) -> bool:
        return _dotted(name) in dict(self._slots())

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def __repr__(self) -> str:
        table = f"\n{self.table()[['type', 'default', 'value']].to_string()}" if len(self) else " (empty)"
        return f"<ParamSet of {self._owner}>{table}"

    def _listed(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self._slots() if not slot.is_alias}

    def _find(self, name: str, slots: dict[str, Slot]) -> Slot:
        if slot := slots.get(_dotted(name)):
            return slot
        if name in self._frozen:
            raise ParamError(f"{self._owner}: {name} is a constructor argument, and cannot change later.")
        hint = suggestion(_dotted(name), [*slots, *self._frozen])
        if _dotted(name).rpartition(".")[2] in ("in_features", "in_channels"):
            hint = "Input sizes are inferred from the shapes, so leave it out."
        raise ParamError(f"{self._owner}: there is no parameter {name!r}. {hint}")


class _SetValues(MutableMapping[str, Any]):
    def __init__(self, param_set: ParamSet) -> None:
        self._param_set = param_set
        self._slots = dict(param_set._slots())

    def __getitem__(self, name: str) -> Any:
        slot = self._slots[_dotted(name)]
        if not slot.is_set:
            raise KeyError(name)
        return slot.value

    def __setitem__(self, name: str, value: Any) -> None:
        self._param_set[name] = value

    def __delitem__(self, name: str) -> None:
        self._param_set[name] = _UNSET

    def __iter__(self) -> Iterator[str]:
        return (name for name, slot in self._slots.items() if slot.is_set and not slot.is_alias)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def describe_default(field: FieldInfo) -> str:
    """A field's default as it is printed."""
    return "required" if field.is_required() else short_repr(field.get_default(call_default_factory=True))


def _dotted(name: object) -> str:
    return str(name).replace("__", ".")


def _detached(value: Any) -> Any:
    """A copy of plain containers, arrays and modules, so that editing the user's list does not edit the parameter."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    torch = sys.modules.get("torch")  # if it is not loaded, no value is one of its
    if torch and isinstance(value, torch.Tensor) and not value.is_leaf:
        return value.detach().clone()
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        return value.copy()
    if isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor | torch.nn.Module)):
        return copy.deepcopy(value)
    return value
