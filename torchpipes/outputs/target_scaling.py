"""Whether a regression's target is standardised. What a user's loss allows is found by trying it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from torchpipes.data.splits import at_most
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, advice, ignoring_warnings
from torchpipes.outputs.decoder import Decoder
from torchpipes.outputs.last_layer import Gives
from torchpipes.outputs.loss import LossFunction, TorchLoss
from torchpipes.outputs.members import of_one_member
from torchpipes.outputs.numbers import Numbers
from torchpipes.runtime.randomness import seeded

_FAR = 100  # a factor between the target and the outputs of a fresh network, which are about 1
_MAX_TRIED_ROWS = 256
_ERRORS = (-1, 1, -4, 4)  # in standard deviations

LossAdapter = Callable[[LossFunction], LossFunction]


@dataclass(frozen=True)
class Regression:
    """The training rows, their encoded target, the loss, and what the network gives."""

    task: Task
    target: Tensor
    loss: TorchLoss
    gives: Gives
    gives_one_tensor: bool


def with_target_scaling(
    decoder: Decoder, fit: Regression, wanted: Literal["auto"] | bool, began_unscaled: bool
) -> tuple[Decoder, LossAdapter | None]:
    """The decoder under a value of `scale_target`, and what then goes around the loss."""
    if wanted is False or not isinstance(fit.task.output, Numbers):
        return decoder, None
    takes = fit.loss.takes
    standard = Decoder.standardising(fit.target, fit.task.weights)
    scaled = replace(decoder, center=standard.center, scale=standard.scale)
    ends_linearly = fit.gives in ("any_value", "members")
    can_try = takes is None and fit.gives_one_tensor
    if wanted is True:
        if reason := _against_scaling(fit, _Trial(fit, scaled) if can_try else None):
            raise ParamError(f"scale_target cannot be True: {reason}. Leave it out.")
        return scaled, None
    if takes == "any_units" and ends_linearly:
        return scaled, None
    assert standard.center is not None and standard.scale is not None
    size = float(standard.center.hypot(standard.scale).max())
    if began_unscaled or not size or 1 / _FAR <= size <= _FAR:
        return decoder, None
    if takes == "log_rates":
        if not (ends_linearly and (standard.center > 0).all()):
            return decoder, None
        from_mean = _Units(torch.ones_like(standard.center), standard.center.log(), size)
        return replace(decoder, center=from_mean.offset, scale=from_mean.scale), from_mean.around
    if can_try and ends_linearly and (units := _Trial(fit, scaled).units()):
        return scaled, units.around
    if fit.gives == "non_negative" and (standard.center > 0).all():
        divided = replace(decoder, center=0 * standard.center, scale=standard.center)  # which keeps predictions above 0
        if takes == "any_units":
            return divided, None
        if can_try and (units := _Trial(fit, divided).units_of_ratios()):
            return divided, units.around
    _warn_of_a_far_target(fit, size, ends_linearly)
    return decoder, None


@dataclass(frozen=True)
class _Units:
    """From standardised values to those that a loss gets, and what its result is divided by."""

    scale: Tensor
    offset: Tensor
    divisor: float = 1.0

    def around(self, loss: LossFunction) -> LossFunction:
        return _InUnits(loss, self)


class _InUnits(torch.nn.Module):
    """A loss that keeps its meaning, thresholds included, while the network works on a standardised target."""

    scale: Tensor
    offset: Tensor

    def __init__(self, function: LossFunction, units: _Units) -> None:
        super().__init__()
        self.function, self._divisor = function, units.divisor
        self.register_buffer("scale", units.scale.float())
        self.register_buffer("offset", units.offset.float())

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output * self.scale + self.offset, target * self.scale + self.offset) / self._divisor


_STANDARD = _Units(*torch.tensor([1, 0], dtype=torch.float64, device="cpu"))


class _Trial:
    """A user's loss on some standardised targets, and outputs that are made up from them."""

    def __init__(self, fit: Regression, decoder: Decoder) -> None:
        assert decoder.center is not None and decoder.scale is not None
        self._own = _Units(decoder.scale.where(decoder.scale > 0, 1), decoder.center)
        self._target = decoder.encode(fit.target[at_most(_MAX_TRIED_ROWS, len(fit.target))])
        with seeded(0):
            self._loss = of_one_member(fit.loss).generate(fit.task)

    def units(self) -> _Units | None:
        """The units to compute the loss in, if it is least where the output equals the target."""
        centered = replace(self._own, offset=_STANDARD.offset)  # float32 is then exact enough for timestamps
        units = centered if self._is_same_in(self._own, centered) else self._own
        halved = (self._target - (self._own.offset / self._own.scale).float()) / 2
        *rises, when_halved = self._rises(units, halved)
        if _are_rises(rises) and not when_halved < 0:
            # Optimizers expect gradients near 1. The least rise, since a clamp or a pole can make others huge.
            return replace(units, divisor=min(rise for rise in rises if rise))
        # A loss such as log(cosh(error)) overflows in the target's units, and can only be meant for standard ones.
        return _STANDARD if self._takes_differences() and _are_rises(self._rises(_STANDARD)) else None

    def units_of_ratios(self) -> _Units | None:
        """The target's own units, if the loss prefers the mean to outputs that are many times larger or smaller."""
        outputs = [torch.full_like(self._target, ratio) for ratio in (1, 2, _FAR**-2, _FAR**2)]
        at_mean, doubled, *far = self._means(outputs, self._own)
        if not all(at_mean < one < torch.inf for one in far):
            return None
        return replace(self._own, divisor=abs(doubled - at_mean) or 1.0)

    def against_standard_units(self) -> str:
        """What the loss would get wrong on a standardised target, if that is certain."""
        if self._takes_differences() or self._mean(self._target, _STANDARD) is None:
            return ""
        if not all(rise >= 0 for rise in self._rises(_STANDARD)[:2]):
            return "would be undefined or not least where the output equals the target, as under a log link"
        is_relative = self._is_same_in(_STANDARD, replace(_STANDARD, scale=2 * _STANDARD.scale))
        return "measures relative errors, which centring the target would change" if is_relative else ""

    def _takes_differences(self) -> bool:
        return self._is_same_in(_STANDARD, replace(_STANDARD, offset=_STANDARD.offset + 3))

    def _is_same_in(self, first: _Units, second: _Units) -> bool:
        outputs = [self._target.double() + error for error in _ERRORS]
        found = [(self._mean(one, first), self._mean(one, second)) for one in outputs]
        return all(a is not None and b is not None and abs(a - b) <= 1e-3 * min(abs(a), abs(b)) for a, b in found)

    def _rises(self, units: _Units, *more: Tensor) -> list[float]:
        """How much each error, and each further output, adds to the loss of an exact output. NaN if it fails."""
        outputs = [self._target, *(self._target + error for error in _ERRORS), *more]
        exact, *others = self._means(outputs, units)
        return [other - exact for other in others]

    def _means(self, outputs: list[Tensor], units: _Units) -> list[float]:
        return [torch.nan if (mean := self._mean(one, units)) is None else mean for one in outputs]

    def _mean(self, output: Tensor, units: _Units) -> float | None:
        """None if the loss raises."""
        given = [(one.double() * units.scale + units.offset).to(output.dtype) for one in (output, self._target)]
        try:
            with seeded(0), ignoring_warnings():
                return self._loss(*given).double().mean().item()
        except Exception:
            return None


def _are_rises(rises: list[float]) -> bool:
    """Small errors may be free, but large ones must cost something."""
    return all(0 <= rise < torch.inf for rise in rises) and min(rises[-2:]) > 0


def _against_scaling(fit: Regression, trial: _Trial | None) -> str:
    if fit.loss.takes == "log_rates":
        return f"{fit.loss.id} takes counts"
    if fit.gives in ("non_negative", "probabilities"):
        return "the last layer gives no negative values, so no prediction could be below the target's mean"
    reason = trial and trial.against_standard_units()
    return f"the loss {fit.loss.id} {reason}" if reason else ""


def _warn_of_a_far_target(fit: Regression, size: float, ends_linearly: bool) -> None:
    cause = (
        f"the loss {fit.loss.id} does not seem to compare one output with the target in the same units"
        if ends_linearly
        else "the last layer is not linear"
    )
    head = 'nn("head")'
    other_fix = f", or end with {advice(graph=head, preset='a linear layer')}" if fit.loss.takes == "any_units" else ""
    warnings.warn(
        f"The target's values are about {size:.2g} in size, which a network may learn badly. They are not scaled, "
        f"because {cause}; predictions are the network's outputs as they are, so under a log link they are "
        f"logarithms. Give the target in a unit that makes it about 1{other_fix}. "
        "scale_target=False turns this warning off.",
        stacklevel=2,
    )
