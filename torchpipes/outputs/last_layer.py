"""What a network's last layer gives. Built-in layers declare it; for a user's layer, autograd's record tells."""

from typing import Literal

import torch

# "members" is an ensemble's head, which gives any value for each of its members.
Gives = Literal["any_value", "members", "probabilities", "log_probabilities", "non_negative", "other"]

_BY_OPERATION: dict[str, Gives] = {
    **dict.fromkeys(("Addmm", "Mm", "Mv", "Dot"), "any_value"),
    **dict.fromkeys(("Softmax", "Sigmoid"), "probabilities"),
    **dict.fromkeys(("LogSoftmax", "Log"), "log_probabilities"),
    **dict.fromkeys(("Relu", "Softplus", "Exp", "Abs"), "non_negative"),
}
_RESHAPING = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone")


def probed(output: torch.Tensor) -> Gives:
    """What an output is, by the operations that computed it. A sum of linear layers gives any value too."""
    if set(_last_operations(output, (*_RESHAPING, "Add"))) == {"any_value"}:
        return "any_value"
    return _last_operations(output, _RESHAPING)[0]


def _last_operations(output: torch.Tensor, through: tuple[str, ...]) -> list[Gives]:
    found: list[Gives] = []
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        name = "" if node is None else node.name().partition("Backward")[0]
        if node is None or name not in through:
            found.append(_BY_OPERATION.get(name, "other"))
        elif node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return found
