"""Op ids. They become attribute names and `state_dict` keys of the network, so they must be valid as those."""

import keyword
import unicodedata
from collections import Counter
from collections.abc import Container
from functools import cache

import torch

from torchpipes.errors import GraphError

_MAX_LENGTH = 200


def valid_id(id: object) -> str:
    """Return `id`, or raise if it cannot name a layer."""
    if not isinstance(id, str) or not id.isidentifier() or unicodedata.normalize("NFKC", id) != id:
        problem = "is not an identifier: use letters, digits and underscores"
    elif len(id) > _MAX_LENGTH:
        id, problem = id[:20] + "...", f"is longer than {_MAX_LENGTH} characters"
    elif "__" in id:
        problem = "has '__', which stands for the dot in parameter names"
    elif keyword.iskeyword(id) or id == "self":
        problem = "is a Python keyword"
    elif id in _module_attributes():
        problem = "is an attribute of the network's torch module"
    else:
        return id
    raise GraphError(f"The id {id!r} {problem}. Pass another as id=.")


@cache
def _module_attributes() -> frozenset[str]:
    return frozenset(dir(torch.fx.GraphModule({}, torch.fx.Graph())))


def duplicate_id(id: str) -> GraphError:
    """The error for two ops that want one id."""
    return GraphError(f"Two ops have the id {id!r}. Give one another id=, or leave id= out to have them numbered.")


class Numbering:
    """Hands out `relu`, `relu_1`, `relu_2`, ..., passing over names that are taken."""

    def __init__(self) -> None:
        self._next: Counter[str] = Counter()

    def free_name(self, base: str, taken: Container[str]) -> str:
        """The first of these names that is not in `taken`."""
        while True:
            number = self._next[base]
            name = f"{base.rstrip('_')}_{number}" if number else base
            if name not in taken:
                return name
            self._next[base] += 1
