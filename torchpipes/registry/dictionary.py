"""A dictionary of factories: the built-in ones, those of installed plug-ins, and the user's."""

from __future__ import annotations

import copy
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from torchpipes.errors import RegistryError, suggestion

if TYPE_CHECKING:
    import pandas as pd

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry[T]:
    """Maps keys to classes or functions that make a fresh object on each look-up.

    A package adds keys through entry points in the group `torchpipes.<name>`. The user's keys
    come before built-in ones, and those before a plug-in's.
    """

    def __init__(self, name: str, provider: str, kind: str = "object") -> None:
        self.name = name
        self._kind = kind  # the name of the class of what it makes
        self._provider = provider  # the module, or the folder of modules, whose import declares the built-in keys
        self._declared: dict[str, Callable[..., T]] = {}
        self.added: dict[str, Callable[..., T]] = {}  # by the user

    def add(self, key: str, factory: Callable[..., T] | T, *, overwrite: bool = False) -> None:
        """Register a class, a function, or an object that each look-up copies.

        Adding a key again replaces it. A built-in key needs `overwrite=True`.
        """
        if not isinstance(key, str) or not key:
            raise RegistryError(f"A key must be a non-empty string, got {key!r}.")
        if key in self._builtins and not overwrite:
            raise RegistryError(f"{key!r} is built in. Choose another key, or pass overwrite=True.")
        if self._kind == "PipeOp" and hasattr(factory, "forward"):
            raise RegistryError(f"A torch module is not an op. Register pipeop_torch({key!r}, ModuleClass).")
        self.added[key] = _as_factory(factory)

    def remove(self, key: str) -> None:
        """Remove a key that was added. If it replaced a built-in entry, that one is restored."""
        if self.added.pop(key, None) is None:
            raise RegistryError(f"{key!r} was not added to the {self.name}. {suggestion(key, self.added)}")

    def builtin(self, factory: Factory, key: str | None = None) -> Factory:
        """Declare one of the package's own entries. The default key is a class's `default_id` or a function's name."""
        key = key or (vars(factory)["default_id"] if isinstance(factory, type) else factory.__name__)
        self._declared[key] = factory
        return factory

    def get(self, key: str, /, *args: Any, **kwargs: Any) -> T:
        """A fresh object for `key`, made with the given arguments."""
        return self[key](*args, **kwargs)

    def could_make(self, value: object) -> bool:
        """Whether a value is of the kind that this registry makes."""
        return any(base.__name__ == self._kind for base in type(value).__mro__)

    def keys(self) -> list[str]:
        """All keys, sorted."""
        return sorted({*self.added, *self._builtins, *self._plugins})

    def table(self) -> pd.DataFrame:
        """One row a key: where it comes from, its parameters and what it does."""
        import pandas as pd

        rows = [self._describe(key) for key in self]
        return pd.DataFrame(rows, columns=["key", "source", "parameters", "description"])

    def __getitem__(self, key: str) -> Callable[..., T]:
        if not isinstance(key, str):
            raise RegistryError(f"A key of the {self.name} is a string, got a {type(key).__name__}.")
        factory = self.added.get(key) or self._builtins.get(key)
        if factory is not None:
            return factory
        if key not in self._plugins:
            raise RegistryError(f"There is no {key!r} among the {self.name}. {suggestion(key, self)}")
        plugin = self._plugins[key]
        try:
            return _as_factory(plugin.load())
        except Exception as error:
            raise RegistryError(f"The plug-in {plugin.value!r} for {key!r} fails to load: {error}") from error

    def __contains__(self, key: object) -> bool:
        return key in self.added or key in self._builtins or key in self._plugins

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} {self.name}: {', '.join(self)}>"

    @cached_property
    def _builtins(self) -> dict[str, Callable[..., T]]:
        provider = importlib.import_module(self._provider)
        for module in pkgutil.walk_packages(getattr(provider, "__path__", []), f"{self._provider}."):
            importlib.import_module(module.name)
        return self._declared

    @cached_property
    def _plugins(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=f"torchpipes.{self.name}")}

    def _describe(self, key: str) -> tuple[str, str, str, str]:
        source = "user" if key in self.added else "built-in" if key in self._builtins else "plug-in"
        try:
            factory = self[key]
        except RegistryError as error:
            return key, source, "", str(error)
        names: list[str] = getattr(factory, "argument_names", list)()
        return key, source, ", ".join(names), inspect.cleandoc(factory.__doc__ or "").partition("\n")[0]


def _as_factory(entry: Any) -> Callable[..., Any]:
    if callable(entry):
        return entry  # type: ignore[no-any-return]
    if entry is None or isinstance(entry, str | ModuleType):
        raise RegistryError(f"An entry must be a class, a function or an object to copy, got {entry!r}.")
    prototype = copy.deepcopy(entry)  # later edits to the original must not reach the registry

    def make(**changes: Any) -> Any:
        return prototype.clone(**changes) if changes else copy.deepcopy(prototype)

    make.__doc__ = prototype.__doc__
    return make
