"""Optimizers: descriptions with parameters, which make a torch optimizer for a network."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import pydantic
import torch
from pydantic import NonNegativeFloat

from torchpipes import params
from torchpipes.errors import ParamError, listing
from torchpipes.params.signature import named_arguments, params_from_signature
from torchpipes.registry.lookups import mlr3torch_optimizers, t_opt
from torchpipes.training.internals import new_optimizer

Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]


class OptimizerParams(params.Params):
    param_groups: Callable[[dict[str, torch.nn.Parameter]], list[dict[str, Any]]] | None = pydantic.Field(
        None, description="From the parameters by name to torch's groups. Those left out form one more group."
    )


class TorchOptimizer(params.Configurable):
    """An optimizer. A subclass names its torch class in `generator` and declares its parameters."""

    generator: ClassVar[Callable[..., torch.optim.Optimizer]]
    Params: ClassVar[type[params.Params]] = OptimizerParams

    def generate(self, parameters: Mapping[str, torch.nn.Parameter]) -> torch.optim.Optimizer:
        """A new optimizer for these parameters."""
        values = dict(self.param_vals)
        grouping = values.pop("param_groups", None)
        groups = [] if grouping is None else [self._listed(group) for group in grouping(dict(parameters))]
        grouped = {id(parameter) for group in groups for parameter in group["params"]}
        if rest := [parameter for parameter in parameters.values() if id(parameter) not in grouped]:
            groups.append({"params": rest})
        try:
            return self._make(groups, values)
        except ValueError as error:
            raise ParamError(f"{self.id}: {error}") from error

    def _make(self, groups: list[dict[str, Any]], values: dict[str, Any]) -> torch.optim.Optimizer:
        return type(self).generator(groups, **values)

    def _listed(self, group: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(group, Mapping) or "params" not in group:
            raise ParamError(f'{self.id}: param_groups must return dicts with the key "params", got {group!r}.')
        if unknown := [name for name in group if name not in ("params", "name", *self._schema().model_fields)]:
            raise ParamError(f"{self.id}: a parameter group sets {listing(unknown)}, which the optimizer lacks.")
        members = group["params"]
        return {**group, "params": [members] if isinstance(members, torch.Tensor) else list(members)}


class _Fused(TorchOptimizer):
    """An optimizer that torch can run as one kernel, which halves the time of a small network's step."""

    def _make(self, groups: list[dict[str, Any]], values: dict[str, Any]) -> torch.optim.Optimizer:
        plain = all(p.is_floating_point() and p.is_contiguous() for group in groups for p in group["params"])
        return new_optimizer(type(self).generator, groups, {**values, "fused": plain or None})


class _AdamParams(OptimizerParams):
    lr: NonNegativeFloat = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegativeFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    amsgrad: bool = False


@mlr3torch_optimizers.builtin
class Adam(_Fused):
    """Adam."""

    default_id = "adam"
    generator = torch.optim.Adam
    Params = _AdamParams


@mlr3torch_optimizers.builtin
class AdamW(_Fused):
    """Adam with weight decay that is separate from the gradient."""

    default_id = "adamw"
    generator = torch.optim.AdamW

    class Params(_AdamParams):
        weight_decay: NonNegativeFloat = 0.01


@mlr3torch_optimizers.builtin
class Sgd(TorchOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    default_id = "sgd"
    generator = torch.optim.SGD

    class Params(OptimizerParams):
        lr: NonNegativeFloat = 0.001
        momentum: NonNegativeFloat = 0.0
        dampening: NonNegativeFloat = 0.0
        weight_decay: NonNegativeFloat = 0.0
        nesterov: bool = False


@mlr3torch_optimizers.builtin
class RmsProp(TorchOptimizer):
    """RMSprop."""

    default_id = "rmsprop"
    generator = torch.optim.RMSprop

    class Params(OptimizerParams):
        lr: NonNegativeFloat = 0.01
        alpha: params.Probability = 0.99
        eps: NonNegativeFloat = 1e-8
        weight_decay: NonNegativeFloat = 0.0
        momentum: NonNegativeFloat = 0.0
        centered: bool = False


@mlr3torch_optimizers.builtin
class Adagrad(TorchOptimizer):
    """Adagrad."""

    default_id = "adagrad"
    generator = torch.optim.Adagrad

    class Params(OptimizerParams):
        lr: NonNegativeFloat = 0.01
        lr_decay: NonNegativeFloat = 0.0
        weight_decay: NonNegativeFloat = 0.0
        initial_accumulator_value: NonNegativeFloat = 0.0
        eps: NonNegativeFloat = 1e-10


class WrappedOptimizer(TorchOptimizer):
    """An optimizer from any torch optimizer class, with the parameters of its signature."""

    class Config(params.Params):
        optimizer: Callable[..., torch.optim.Optimizer]

    def _make(self, groups: list[dict[str, Any]], values: dict[str, Any]) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.config.optimizer(groups, **values)
        return optimizer

    def _default_id(self) -> str:
        return str(getattr(self.config.optimizer, "__name__", "optimizer")).lower()

    def _schema(self) -> type[params.Params]:
        generator = self.config.optimizer
        return params_from_signature(generator, tuple(named_arguments(generator))[:1], OptimizerParams)


def as_torch_optimizer(optimizer: Any, **values: Any) -> TorchOptimizer:
    """An optimizer from a key, a `TorchOptimizer` or a torch optimizer class."""
    if isinstance(optimizer, torch.optim.Optimizer):
        raise ParamError(
            f"Each fit makes its own optimizer, so pass the class: "
            f"as_torch_optimizer(torch.optim.{type(optimizer).__name__}, lr=...)."
        )
    if isinstance(optimizer, type) and issubclass(optimizer, TorchOptimizer):
        return optimizer(**values)
    return WrappedOptimizer(optimizer, **values) if callable(optimizer) else t_opt(optimizer, **values)
