"""Learning-rate schedules, on torch's schedulers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.optim import lr_scheduler

from torchpipes import params
from torchpipes.errors import LoadError, ParamError
from torchpipes.params.signature import named_arguments, params_from_signature
from torchpipes.registry.lookups import mlr3torch_callbacks
from torchpipes.training.callback import TorchCallback

builtin = mlr3torch_callbacks.builtin
_WHOLE_FIT = Field(None, description="By default, the whole fit.")


class _ByEpoch(params.Params):
    step_on_epoch: bool = Field(True, description="Advance after each epoch, and not after each step.")


class _ByStep(params.Params):
    step_on_epoch: bool = Field(False, description="Advance after each epoch, and not after each step.")


class WholeFitByStep(_ByStep):
    total_steps: PositiveInt | None = _WHOLE_FIT


class Scheduler(TorchCallback):
    """A subclass names a torch scheduler in `generator`, and the argument that is the schedule's length."""

    generator: ClassVar[Callable[..., Any]]
    length_argument: ClassVar[str | None] = None
    steers = is_passive = True

    def on_begin(self) -> None:
        arguments = dict(self.param_vals)
        self._by_epoch = arguments.pop("step_on_epoch", True)
        self._length = None
        if (name := self.length_argument) is not None:
            planned = self.ctx.total_epochs if self._by_epoch else self.ctx.total_steps
            self._length = arguments[name] = arguments[name] or max(planned, 1)
        try:
            self.scheduler = self._make(arguments)
        except ValueError as error:
            raise ParamError(f"{self.id}: {error}") from error
        if self._follows_score and (self.ctx.plan.valid is None or not self._by_epoch):
            raise ParamError(f"{self.id} follows each epoch's validation score. Set validate, as in validate=0.2.")

    def on_batch_end(self) -> None:
        if not self._by_epoch:
            self._advance()

    def on_epoch_end(self) -> None:
        if self._by_epoch:
            self._advance()

    def state_dict(self) -> Any:
        return {"length": self._length, **self.scheduler.state_dict()} if hasattr(self, "scheduler") else None

    def load_state_dict(self, state: Any) -> None:
        if (length := state.pop("length")) != self._length:
            raise LoadError(
                f"{self.id} was planned for a length of {length}, not {self._length}. Resume with the same epochs, "
                f"or plan for more from the start with {self.length_argument}."
            )
        self.scheduler.load_state_dict(state)

    def _make(self, arguments: dict[str, Any]) -> Any:
        return type(self).generator(self.ctx.optimizer, **arguments)

    @property
    def _follows_score(self) -> bool:
        return isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)

    def _advance(self) -> None:
        if not self._follows_score:
            self.scheduler.step()
        elif self.ctx.last_scores_valid is not None and not math.isnan(score := self.ctx.leading_score):
            self.scheduler.step(score)


@builtin
class Step(Scheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    default_id, generator = "lr_step", lr_scheduler.StepLR

    class Params(_ByEpoch):
        step_size: PositiveInt
        gamma: PositiveFloat = 0.1


@builtin
class MultiStep(Scheduler):
    """Multiplies the rate by `gamma` after each of the epochs `milestones`."""

    default_id, generator = "lr_multi_step", lr_scheduler.MultiStepLR

    class Params(_ByEpoch):
        milestones: tuple[PositiveInt, ...]
        gamma: PositiveFloat = 0.1


@builtin
class Exponential(Scheduler):
    """Multiplies the rate by `gamma` after each epoch."""

    default_id, generator = "lr_exponential", lr_scheduler.ExponentialLR

    class Params(_ByEpoch):
        gamma: PositiveFloat


@builtin
class Constant(Scheduler):
    """Holds the rate at `factor` times its value for the first `total_iters` epochs."""

    default_id, generator = "lr_constant", lr_scheduler.ConstantLR

    class Params(_ByEpoch):
        factor: params.Fraction = 1 / 3
        total_iters: PositiveInt = 5


@builtin
class Linear(Scheduler):
    """Moves the rate in a line from `start_factor` to `end_factor` times its value: a warm-up or a decay."""

    default_id, generator, length_argument = "lr_linear", lr_scheduler.LinearLR, "total_iters"

    class Params(_ByEpoch):
        start_factor: float = Field(1 / 3, gt=0, le=1)
        end_factor: params.Probability = 1.0
        total_iters: PositiveInt | None = _WHOLE_FIT


@builtin
class Polynomial(Scheduler):
    """Lowers the rate to 0 along a power of the time that is left."""

    default_id, generator, length_argument = "lr_polynomial", lr_scheduler.PolynomialLR, "total_iters"

    class Params(_ByEpoch):
        power: PositiveFloat = 1.0
        total_iters: PositiveInt | None = _WHOLE_FIT


@builtin
class CosineAnnealing(Scheduler):
    """Lowers the rate to `eta_min` along half a cosine."""

    default_id, generator, length_argument = "lr_cosine_annealing", lr_scheduler.CosineAnnealingLR, "T_max"

    class Params(_ByEpoch):
        T_max: PositiveInt | None = _WHOLE_FIT
        eta_min: NonNegativeFloat = 0.0


@builtin
class WarmRestarts(Scheduler):
    """Cosine annealing that starts over after `T_0` epochs, with each round `T_mult` times as long."""

    default_id, generator = "lr_cosine_warm_restarts", lr_scheduler.CosineAnnealingWarmRestarts

    class Params(_ByEpoch):
        T_0: PositiveInt
        T_mult: PositiveInt = 1
        eta_min: NonNegativeFloat = 0.0


class _FunctionParams(_ByEpoch):
    lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]] = Field(
        description="A function of the number of finished epochs, or one for each parameter group."
    )


@builtin
class Lambda(Scheduler):
    """Sets the rate to its first value times `lr_lambda(epoch)`."""

    default_id, generator, Params = "lr_lambda", lr_scheduler.LambdaLR, _FunctionParams


@builtin
class Multiplicative(Scheduler):
    """Multiplies the rate by `lr_lambda(epoch)` after each epoch."""

    default_id, generator, Params = "lr_multiplicative", lr_scheduler.MultiplicativeLR, _FunctionParams


@builtin
class OneCycle(Scheduler):
    """Raises the rate to `max_lr` and lowers it again, step by step, with the momentum moving against it."""

    default_id, generator, length_argument = "lr_one_cycle", lr_scheduler.OneCycleLR, "total_steps"

    class Params(WholeFitByStep):
        max_lr: PositiveFloat | list[PositiveFloat]
        pct_start: params.Probability = 0.3
        anneal_strategy: Literal["cos", "linear"] = "cos"
        cycle_momentum: bool = True
        base_momentum: params.Probability = 0.85
        max_momentum: params.Probability = 0.95
        div_factor: PositiveFloat = 25.0
        final_div_factor: PositiveFloat = 1e4

    def _advance(self) -> None:
        if self.scheduler.last_epoch + 1 < self.scheduler.total_steps:  # after the cycle, its last rate stays
            super()._advance()


@builtin
class Cyclic(Scheduler):
    """Moves the rate up and down between `base_lr` and `max_lr`, step by step."""

    default_id, generator = "lr_cyclic", lr_scheduler.CyclicLR

    class Params(_ByStep):
        base_lr: PositiveFloat
        max_lr: PositiveFloat
        step_size_up: PositiveInt = 2000
        step_size_down: PositiveInt | None = None
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
        gamma: PositiveFloat = 1.0
        cycle_momentum: bool = True


@builtin
class ReduceOnPlateau(Scheduler):
    """Multiplies the rate by `factor` when the first validation measure, or else the loss, stops improving."""

    default_id, generator = "lr_reduce_on_plateau", lr_scheduler.ReduceLROnPlateau
    needs_validation = True

    class Params(params.Params):
        mode: Literal["min", "max"] | None = Field(None, description="By default, the measure's direction.")
        factor: params.Fraction = 0.1
        patience: NonNegativeInt = 10
        threshold: NonNegativeFloat = 1e-4
        threshold_mode: Literal["rel", "abs"] = "rel"
        cooldown: NonNegativeInt = 0
        min_lr: NonNegativeFloat = 0.0
        eps: NonNegativeFloat = 1e-8

    def _make(self, arguments: dict[str, Any]) -> Any:
        return super()._make({**arguments, "mode": arguments["mode"] or ("min" if self.ctx.minimizes else "max")})


class WrappedScheduler(Scheduler):
    """Any torch scheduler class, with the parameters of its signature."""

    class Config(params.Params):
        scheduler: Callable[..., Any]

    def _make(self, arguments: dict[str, Any]) -> Any:
        return self.config.scheduler(self.ctx.optimizer, **arguments)

    def _default_id(self) -> str:
        return "lr_scheduler"

    def _schema(self) -> type[params.Params]:
        generator = self.config.scheduler
        return params_from_signature(generator, tuple(named_arguments(generator))[:1], _ByEpoch)


def as_lr_scheduler(scheduler: Callable[..., Any], step_on_epoch: bool = True, **values: Any) -> TorchCallback:
    """A learning rate schedule from any of torch's schedulers.

    Args:
        scheduler: Its class, or a function of the optimizer that makes one.
        step_on_epoch: Advance it after each epoch, and not after each step.
        values: Its other arguments, which become parameters.

    Returns:
        A callback.

    Example:
        >>> import torch
        >>> tp.as_lr_scheduler(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9).param_set["gamma"]
        0.9
    """
    return WrappedScheduler(scheduler, step_on_epoch=step_on_epoch, **values)
