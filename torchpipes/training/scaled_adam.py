"""AdamW with a learning rate for each kind of weight. Importing this module registers all built-in optimizers."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from pydantic import Field, PositiveFloat

from torchpipes.errors import ParamError, listing
from torchpipes.registry.lookups import mlr3torch_optimizers
from torchpipes.training.optimizers import AdamW


@mlr3torch_optimizers.builtin
class ScaledAdamW(AdamW):
    """AdamW whose rate and decay differ among the weights, which patterns such as `"*.bias"` choose by name."""

    default_id = "adamw_scaled"

    class Params(AdamW.Params):
        lr_factors: dict[str, PositiveFloat] = Field(
            default_factory=dict, description="By pattern, factors for `lr`. The first that matches counts."
        )
        no_decay: tuple[str, ...] = Field((), description="Patterns of the weights that do not decay.")
        by_fan_in: tuple[str, ...] = Field(
            (),
            description="Patterns of the matrices whose steps are divided by the root of their number of inputs, "
            "as in the neural tangent parametrization. Their decay is not.",
        )

    def generate(self, parameters: Mapping[str, torch.nn.Parameter]) -> torch.optim.Optimizer:
        values = dict(self.param_vals)
        if values.pop("param_groups") is not None:
            raise ParamError(f'{self.id} makes its own groups. For param_groups, pass optimizer="adamw".')
        factors, no_decay, by_fan_in = (values.pop(name) for name in ("lr_factors", "no_decay", "by_fan_in"))
        if unused := [one for one in factors if not any(fnmatchcase(name, one) for name in parameters)]:
            raise ParamError(f"{self.id}: lr_factors has {listing(unused)}, but the weights are {listing(parameters)}.")
        groups: dict[tuple[float, float], dict[str, Any]] = {}
        for name, weight in parameters.items():
            factor = next((factor for pattern, factor in factors.items() if fnmatchcase(name, pattern)), 1.0)
            root = max(weight.shape[1:].numel(), 1) ** 0.5 if _matches(name, by_fan_in) else 1.0
            lr, decay = values["lr"] * factor / root, 0.0 if _matches(name, no_decay) else values["weight_decay"] * root
            groups.setdefault((lr, decay), {"params": [], "lr": lr, "weight_decay": decay})["params"].append(weight)
        return self._make(list(groups.values()), values)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
