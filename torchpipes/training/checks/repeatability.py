"""A trial of whether layers give the same output each time in eval mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchpipes.errors import GraphError
from torchpipes.origins import is_users_code
from torchpipes.runtime.modules import evaluating, run_by_layer, tensors_in
from torchpipes.runtime.randomness import draws_from_generators, seeded

_TRIES = 64  # for a layer that draws, since dropout at a low rate often drops nothing from a few rows
_SUSPECTS = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d, torch.jit.ScriptModule)


def check_repeatable(network: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Raise if a layer stays random, unless it says that it does."""

    def checked(id: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not _varies(layer, args, kwargs):
            return layer(*args, **kwargs)
        culprit = id or f"The module {type(layer).__name__}"
        raise GraphError(
            f"{culprit} stays random in eval mode, so a row's prediction would differ from call to call. "
            "Draw only in training: in a torch module, write F.dropout(x, p, self.training). "
            "If it is meant, as for MC dropout, give the module or function the attribute random_in_eval = True."
        )

    if _is_suspect(network):
        with seeded(0, inputs[0].device), evaluating(network):
            run_by_layer(network, [one.clone() for one in inputs], checked)


def _is_suspect(layer: nn.Module) -> bool:
    return any(
        is_users_code(one) or isinstance(one, _SUSPECTS) or hasattr(one, "random_in_eval") for one in layer.modules()
    )


def _varies(layer: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Only outputs count: a draw may have no effect, or be another thread's."""
    if not _is_suspect(layer) or any(getattr(one, "random_in_eval", False) for one in layer.modules()):
        return False

    def outputs() -> list[Tensor]:
        result = layer(*(one.clone() if isinstance(one, Tensor) else one for one in args), **kwargs)
        return [one.clone() for one in tensors_in(result)]

    draws = draws_from_generators(outputs)[1]
    first = outputs()
    return not all(all(map(_agree, first, outputs())) for _ in range(_TRIES if draws else 2))


def _agree(first: Tensor, second: Tensor) -> bool:
    """Up to the rounding of kernels that sum in any order."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)
