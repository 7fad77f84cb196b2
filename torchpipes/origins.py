"""Whose code something is: this package's, torch's, another installed package's, or the user's."""

import sys
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any


def package_of(value: Any) -> str:
    """The top-level package that defines a function, a class, or an object's class."""
    if type(value) is FunctionType:  # a decorator takes over `__module__`
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str((value if isinstance(value, type) else type(value)).__module__).partition(".")[0]


def is_generated(kind: type) -> bool:
    """Whether `pipeop_torch` or its like made this class around a user's code."""
    return "_token" in vars(kind)


def is_ours(instance: object) -> bool:
    """Whether an object's class comes with this package."""
    return package_of(instance) == "torchpipes" and not is_generated(type(instance))


def is_from_torch(value: Any) -> bool:
    return package_of(value) == "torch"


def is_users_code(instance: object) -> bool:
    """Whether an object's class is neither torch's nor ours."""
    return not (is_from_torch(instance) or is_ours(instance))


@cache
def is_installed(package: str) -> bool:
    """Whether a package is Python's, ours or pip's, and so not among the files that the user edits."""
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    in_packages = package != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(folders)
    return in_packages or package in sys.stdlib_module_names or package in ("torch", "torchpipes")
