"""Adam's update without the optimizer's own Python."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import add, itemgetter
from typing import Any

import torch
from torch import Tensor

from torchpipes.runtime.internals import count_up, fused_adam, is_step_customised, note_step, without_function_modes

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_LINE = 16  # values in a cache line
_HYPERPARAMETERS = itemgetter("lr", "betas", "weight_decay", "eps", "amsgrad", "maximize", "decoupled_weight_decay")
_Work = tuple[dict[str, Any], tuple[list[Tensor], ...]]


class DirectAdam:
    """Works on the optimizer's own groups and state, so schedulers and checkpoints see no difference.

    The `persistent` weights keep one gradient tensor for all steps, so the kernel's arguments are listed once.
    Given a `weight_buffer` of `flat_size` zeros, they move into it with their gradients and moments until
    `release`, and count as one tensor. That rounds the last bit differently, so only stacks do it.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, persistent: Collection[Tensor], weight_buffer: Tensor | None = None
    ) -> None:
        self._optimizer, self._persistent, self._weight_buffer = optimizer, persistent, weight_buffer
        self._listed: list[tuple[Any, _Work]] = []  # with their step counts as an array
        self._transient: list[tuple[dict[str, Any], list[tuple[Tensor, Tensor]]]] = []
        is_persistent = set(persistent)
        for group in optimizer.param_groups:
            if weights := [weight for weight in group["params"] if weight in is_persistent]:
                self._list(group, weights)
            if transient := [weight for weight in group["params"] if weight not in is_persistent]:
                self._transient.append((group, [(weight, weight.detach()) for weight in transient]))
        note_step(optimizer)

    @staticmethod
    def suits(optimizer: torch.optim.Optimizer) -> bool:
        """Whether this can stand in for the optimizer's step."""
        is_fused = all(
            group.get("fused") and isinstance(group["lr"], float) and isinstance(group["betas"], tuple)
            for group in optimizer.param_groups
        )
        return (
            type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and is_fused and not is_step_customised(optimizer)
        )

    def counted(self) -> Iterator[_Work]:
        """Count a step for all weights that have a gradient, and give what the kernel needs for them."""
        for array, work in self._listed:
            array += 1
            yield work
        for group, pairs in self._transient:
            rows = [
                (data, weight.grad, self._state(weight, group)) for weight, data in pairs if weight.grad is not None
            ]
            if rows:
                datas, grads, states = map(list, zip(*rows, strict=True))
                counts = [state["step"] for state in states]
                count_up(counts)
                yield group, (datas, grads, *_moments(states), counts)

    def release(self) -> None:
        """Give each weight and its state their own memory again."""
        for weight in self._persistent:
            state = self._optimizer.state[weight]
            state.update(
                {name: state[name].clone() for name in state if self._weight_buffer is not None or name == "step"}
            )
            if self._weight_buffer is not None:
                weight.data = weight.data.clone()

    def _state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self._optimizer.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update({name: torch.zeros_like(weight) for name in _MOMENTS[: 2 + group["amsgrad"]]})
        return state

    def _list(self, group: dict[str, Any], weights: list[Any]) -> None:
        states = [self._state(weight, group) for weight in weights]
        counts = torch.stack([state["step"] for state in states])
        for state, count in zip(states, counts, strict=True):
            state["step"] = count
        tensors = [[weight.detach() for weight in weights], [weight.grad for weight in weights], *_moments(states)]
        if self._weight_buffer is None:
            self._listed.append((counts.numpy(), (group, (*tensors, list(counts)))))
            return
        flats, views = zip(*map(self._joined, tensors), strict=True)
        for position, (weight, state) in enumerate(zip(weights, states, strict=True)):
            weight.data, weight.grad, *moments = (own[position] for own in views if own)
            state.update(zip(_MOMENTS, moments, strict=False))
        self._listed.append((counts.numpy(), (group, (*flats, [counts[0]]))))

    def _joined(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """One buffer with the values of some tensors, if there are any, and a view for each."""
        if not tensors or self._weight_buffer is None:
            return [], []
        sizes = list(map(_padded_size, tensors))
        flat, self._weight_buffer = self._weight_buffer[: sum(sizes)], self._weight_buffer[sum(sizes) :]
        parts = zip(flat.split(sizes), tensors, strict=True)
        return [flat], [part[: tensor.numel()].view_as(tensor).copy_(tensor) for part, tensor in parts]


def step_together(optimizers: Sequence[DirectAdam]) -> None:
    """Update all weights that have a gradient, with one kernel call for each set of hyperparameters."""
    calls: dict[Any, _Work] = {}
    with without_function_modes():
        for optimizer in optimizers:
            for group, tensors in optimizer.counted():
                key = _HYPERPARAMETERS(group)
                calls[key] = group, tuple(map(add, calls[key][1], tensors)) if key in calls else tensors
        for group, tensors in calls.values():
            fused_adam(group, *tensors)


def flat_size(weights: Iterable[Tensor]) -> int:
    """The length of a buffer for these weights, their gradients and their moments."""
    return (2 + len(_MOMENTS)) * sum(map(_padded_size, weights))


def _padded_size(tensor: Tensor) -> int:
    return -(-tensor.numel() // _LINE) * _LINE


def _moments(states: Sequence[dict[str, Tensor]]) -> list[list[Tensor]]:
    return [[state[name] for state in states if name in state] for name in _MOMENTS]
