"""The base of everything that has an id and parameters: ops, losses, optimizers, measures, learners."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from torchpipes.errors import ParamError, suggestion
from torchpipes.params import schema
from torchpipes.params.param_set import ParamSet, Slot, describe_default
from torchpipes.params.schema import ParamVals, check_values, describe_type, format_values
from torchpipes.params.tuning import check_tunable

_RESERVED = frozenset({"id", "param_vals", "shapes_in", "task", "self", "keys"})


class Configurable:
    """An object with an id, tunable parameters (`Params`) and frozen constructor arguments (`Config`).

    Positional arguments fill the fields of `Config` in order. Keywords name fields of either.
    """

    default_id: ClassVar[str]
    Params: ClassVar[type[schema.Params]] = schema.Params
    Config: ClassVar[type[schema.Params]] = schema.Params
    prediction_params: ClassVar[tuple[str, ...]] = ()  # a trained model follows these at once, without training

    def __init_subclass__(cls) -> None:
        for declaration in (cls.Params, cls.Config):
            if not (isinstance(declaration, type) and issubclass(declaration, schema.Params)):
                raise ParamError(f"{cls.__name__}: {declaration!r} must be a subclass of torchpipes.Params.")
        names = cls.argument_names()
        for name in names:
            if name in _RESERVED or "__" in name:
                raise ParamError(
                    f"{cls.__name__}: the name {name!r} is reserved, as are {sorted(_RESERVED)} "
                    "and names with '__'. Rename it."
                )
            if names.count(name) > 1:
                raise ParamError(f"{cls.__name__}: {name!r} is declared in both Config and Params.")

    def __init__(
        self, *args: Any, id: str | None = None, param_vals: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._id_is_explicit = id is not None
        self._config = self._read_config(id or getattr(self, "default_id", type(self).__name__), args, kwargs)
        self._id = self._valid_id(self._default_id() if id is None else id)
        self._values: dict[str, Any] = {}  # replaced and never changed, so that clones can share it
        self._checked: ParamVals | None = None
        self._parts = self._make_parts()
        if kwargs or param_vals:
            self.param_set.set_values(param_vals, **kwargs)

    @classmethod
    def argument_names(cls) -> list[str]:
        """The names of the constructor arguments, then those of the parameters."""
        return [*cls.Config.model_fields, *cls.Params.model_fields]

    @property
    def id(self) -> str:
        """The name. `clone(id=...)` gives a renamed copy."""
        return self._id

    @property
    def id_is_explicit(self) -> bool:
        """Whether the user chose the id. A graph numbers the others when they repeat."""
        return self._id_is_explicit

    @property
    def config(self) -> ParamVals:
        """The constructor arguments."""
        return self._config

    @property
    def param_set(self) -> ParamSet:
        """The parameters, those of nested parts included."""
        return ParamSet(self._id, self._slots, self.Config.model_fields)

    @property
    def param_vals(self) -> ParamVals:
        """The object's own parameter values, with defaults. Raises if a required one is not set."""
        if self._checked is None:
            checked = check_tunable(self._schema(), self._values, self._id)
            if isinstance(checked, ParamError):
                raise checked
            self._checked = checked
        return self._checked

    def clone(self, *, id: str | None = None, param_vals: Mapping[str, Any] | None = None, **values: Any) -> Self:
        """An independent copy, with another id or other parameter values if given."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._parts = {prefix: part.clone() for prefix, part in self._parts.items()}
        if id is not None:
            twin._id, twin._id_is_explicit = self._valid_id(id), True
        if values or param_vals:
            twin.param_set.set_values(param_vals, **values)
        return twin

    def suggest_id(self, id: str) -> None:
        """Use `id` in place of the default one, unless the user chose an id."""
        if not self._id_is_explicit:
            self._id = self._valid_id(id)

    def help(self) -> None:
        """Print what this does, and its constructor arguments and parameters with their types and defaults."""
        fields = {f"{name} (fixed)": field for name, field in self.Config.model_fields.items()}
        fields |= {name: slot.field for name, slot in self._slots() if not slot.is_alias}
        summary, _, _ = str(inspect.getdoc(type(self))).partition("\n\nExample:")  # it may be a base class's
        lines = [f"{self._id}: {summary}", ""]
        for name, field in fields.items():
            default = "" if field.is_required() else f" = {describe_default(field)}"
            lines.append(f"  {name}: {describe_type(field)}{default}")
            lines += [f"      {field.description}"] if field.description else []
        print("\n".join(lines).strip())

    def __copy__(self) -> Self:
        return self.clone()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._id}({format_values(self.param_set.values)})>"

    def _default_id(self) -> str:
        return getattr(self, "default_id", type(self).__name__.lower())

    def _valid_id(self, id: str) -> str:
        if not isinstance(id, str) or not id:
            raise ParamError(f"An id must be a non-empty string, got {id!r}.")
        return id

    def _schema(self) -> type[schema.Params]:
        return self.Params

    def _make_parts(self) -> dict[str, Any]:
        """Own copies of nested objects, by the prefix under which their parameters appear."""
        return {}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        for name in self._schema().model_fields:
            yield name, Slot(self, name)
        for prefix, part in self._parts.items():
            for name, slot in part._slots():
                yield prefix + name, slot

    def _read_config(self, owner: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ParamVals:
        """Take the constructor arguments out of `kwargs`."""
        names = list(self.Config.model_fields)
        if len(args) > len(names):
            raise ParamError(
                f"{owner}: only constructor arguments ({', '.join(names) or 'it has none'}) can be "
                f"positional. Pass the id and parameters by name. {suggestion('', self.Params.model_fields)}"
            )
        given = dict(zip(names, args, strict=False))
        for name in names:
            if name in kwargs:
                if name in given:
                    raise ParamError(f"{owner}: {name} is given twice.")
                given[name] = kwargs.pop(name)
        checked = check_values(self.Config, given, owner)
        if isinstance(checked, ParamError):
            raise checked
        return checked
