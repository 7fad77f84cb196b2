"""Optimizers: descriptions with parameters, which make a torch optimizer for a network."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from torchpipes import params
from torchpipes.errors import ParamError, listing
from torchpipes.params.signature import named_arguments, params_from_signature
from torchpipes.registry.lookups import mlr3torch_optimizers, t_opt
from torchpipes.runtime.internals import new_optimizer

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerParams(params.Params):
    param_groups: Callable[[dict[str, torch.nn.Parameter]], list[dict[str, Any]]] | None = Field(
        None, description="From the parameters by name to torch's groups. Those left out form one more group."
    )


class TorchOptimizer(params.Configurable):
    """An optimizer. A subclass names its torch class in `generator` and declares its parameters.

    Example:
        >>> import torch
        >>> class Adamax(tp.TorchOptimizer):
        ...     generator = torch.optim.Adamax
        ...     class Params(tp.TorchOptimizer.Params):
        ...         lr: float = 0.002
        >>> tp.lrn("classif.mlp", optimizer=Adamax).param_set["opt.lr"]
        0.002
    """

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
        weights = group["params"]
        return {**group, "params": [weights] if isinstance(weights, torch.Tensor) else list(weights)}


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
class ScaledAdamW(AdamW):
    """AdamW whose rate and decay differ among the weights, which patterns such as `"*.bias"` choose by name."""

    default_id = "adamw_scaled"

    class Params(AdamW.Params):
        lr_factors: dict[str, PositiveFloat] = Field(
            default_factory=dict, description="By pattern, factors for `lr`. The first that matches counts."
        )
        decay_factors: dict[str, NonNegativeFloat] = Field(
            default_factory=dict, description="Likewise, factors for `weight_decay`."
        )
        by_fan_in: tuple[str, ...] = Field(
            (),
            description="Patterns of the matrices whose steps are divided by the root of their number of inputs, "
            "as in the neural tangent parametrization. Their decay is not.",
        )

    def generate(self, parameters: Mapping[str, torch.nn.Parameter]) -> torch.optim.Optimizer:
        values = dict(self.param_vals)
        if values.pop("param_groups") is not None:
            raise ParamError(f'{self.id} makes its own groups. For param_groups, pass optimizer="adamw".')
        factors, decays, by_fan_in = (values.pop(name) for name in ("lr_factors", "decay_factors", "by_fan_in"))
        if unused := [one for one in factors if not any(fnmatchcase(name, one) for name in parameters)]:
            raise ParamError(f"{self.id}: lr_factors has {listing(unused)}, but the weights are {listing(parameters)}.")
        groups: dict[tuple[float, float], dict[str, Any]] = {}
        for name, weight in parameters.items():
            root = max(weight.shape[1:].numel(), 1) ** 0.5 if _matches(name, by_fan_in) else 1.0
            lr, decay = (
                values["lr"] * _factor(name, factors) / root,
                values["weight_decay"] * _factor(name, decays) * root,
            )
            groups.setdefault((lr, decay), {"params": [], "lr": lr, "weight_decay": decay})["params"].append(weight)
        return self._make(list(groups.values()), values)


def _factor(name: str, by_pattern: Mapping[str, float]) -> float:
    return next((factor for pattern, factor in by_pattern.items() if fnmatchcase(name, pattern)), 1.0)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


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
    """Convert to an optimizer.

    Args:
        optimizer: A key, a `TorchOptimizer`, or a torch optimizer class, whose arguments become parameters.
        values: Its parameters, and `id`.

    Returns:
        A new `TorchOptimizer`, from which each fit makes its own torch optimizer.

    Example:
        >>> import torch
        >>> tp.as_torch_optimizer(torch.optim.NAdam, lr=0.01).param_set["lr"]
        0.01
    """
    if isinstance(optimizer, torch.optim.Optimizer):
        raise ParamError(
            f"Each fit makes its own optimizer, so pass the class: "
            f"as_torch_optimizer(torch.optim.{type(optimizer).__name__}, lr=...)."
        )
    if isinstance(optimizer, type) and issubclass(optimizer, TorchOptimizer):
        return optimizer(**values)
    return WrappedOptimizer(optimizer, **values) if callable(optimizer) else t_opt(optimizer, **values)
