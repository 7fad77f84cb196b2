"""The libraries of the extra `vision`, imported when they are needed."""

import importlib
from typing import Any

from torchpipes.errors import needs_extra


def require(module: str, purpose: str) -> Any:
    """A module, or an error that says what to install."""
    with needs_extra("vision", purpose):
        return importlib.import_module(module)
