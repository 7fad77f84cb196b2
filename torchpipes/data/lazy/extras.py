"""The libraries of the extra `vision`, imported when they are needed."""

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    """A module, or an error that says what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{purpose} needs {error.name}. Install the extra "vision": pip install ".[vision]" in a clone.',
            name=error.name,
        ) from error
