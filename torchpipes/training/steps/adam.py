"""Adam's update without the optimizer's own Python, on one flat buffer where that is possible."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import add, itemgetter
from typing import Any

import torch
from torch import Tensor

from torchpipes.training.internals import count_up, fused_adam, has_step_hooks, note_step

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_LINE = 16  # values in a cache line
_HYPERPARAMETERS = itemgetter("lr", "betas", "weight_decay", "eps", "amsgrad", "maximize", "decoupled_weight_decay")
_Work = tuple[dict[str, Any], tuple[list[Tensor], ...]]


class DirectAdam:
    """Works on the optimizer's own groups and state, so schedulers and checkpoints see no difference.

    The `steady` weights have a gradient in every step. Until `release`, they, their gradients and their
    moments are views of flat buffers, and so cost as much Python as one tensor. Those are cut from
    `room`, which has `flat_size` zeros.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, steady: Collection[Tensor], room: Tensor | None = None
    ) -> None:
        self._optimizer, self._steady = optimizer, steady
        self._room = torch.zeros(flat_size(steady), dtype=torch.float32) if room is None else room
        self._flat: list[tuple[dict[str, Any], Any, tuple[list[Tensor], ...]]] = []
        self._loose: list[tuple[dict[str, Any], list[tuple[Tensor, Tensor]]]] = []
        self.weights: list[Tensor] = []  # all that is updated, for clipping
        is_steady = set(steady)
        for group in optimizer.param_groups:
            by_age: dict[float, list[Tensor]] = {}
            for weight in filter(is_steady.__contains__, group["params"]):
                by_age.setdefault(self._state(weight, group)["step"].item(), []).append(weight)
            for weights in by_age.values():
                self._flatten(group, weights)
            if loose := [weight for weight in group["params"] if weight not in is_steady]:
                self._loose.append((group, [(weight, weight.detach()) for weight in loose]))
                self.weights += loose
        note_step(optimizer)

    @staticmethod
    def suits(optimizer: torch.optim.Optimizer) -> bool:
        """Whether this can stand in for the optimizer's step."""
        is_fused = all(
            group.get("fused") and isinstance(group["lr"], float) and isinstance(group["betas"], tuple)
            for group in optimizer.param_groups
        )
        return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and is_fused and not has_step_hooks(optimizer)

    def counted(self) -> Iterator[_Work]:
        """Count a step for all weights that have a gradient, and give what the kernel needs for them."""
        for group, count, tensors in self._flat:
            count[0] += 1
            yield group, tensors
        for group, pairs in self._loose:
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
        for weight in self._steady:
            weight.data = weight.data.clone()
            self._optimizer.state[weight].update({k: v.clone() for k, v in self._optimizer.state[weight].items()})

    def _state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self._optimizer.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update({name: torch.zeros_like(weight) for name in _MOMENTS[: 2 + group["amsgrad"]]})
        return state

    def _flatten(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        states = [self._optimizer.state[weight] for weight in weights]
        flat, views = self._joined([weight.detach() for weight in weights])
        flat.grad, grads = self._joined([torch.zeros_like(weight) for weight in weights])
        for weight, view, grad in zip(weights, views, grads, strict=True):
            weight.data, weight.grad = view, grad
        shared = {"step": states[0]["step"]}
        for name in _MOMENTS[: 2 + group["amsgrad"]]:
            shared[name], views = self._joined([state[name] for state in states])
            for state, view in zip(states, views, strict=True):
                state.update({name: view, "step": shared["step"]})
        tensors = ([flat], [flat.grad], *_moments([shared]), [shared["step"]])
        self._flat.append((group, shared["step"].view(1).numpy().data, tensors))
        self.weights.append(flat)

    def _joined(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One buffer with the values of several tensors, and a view for each."""
        sizes = list(map(_padded_size, tensors))
        flat, self._room = self._room[: sum(sizes)].detach(), self._room[sum(sizes) :]
        parts = zip(flat.split(sizes), tensors, strict=True)
        return flat, [part[: tensor.numel()].view_as(tensor).copy_(tensor) for part, tensor in parts]


def step_together(optimizers: Sequence[DirectAdam]) -> None:
    """Update all weights that have a gradient, with one kernel call for each set of hyperparameters."""
    calls: dict[Any, _Work] = {}
    for optimizer in optimizers:
        for group, tensors in optimizer.counted():
            key = _HYPERPARAMETERS(group)
            calls[key] = group, tuple(map(add, calls[key][1], tensors)) if key in calls else tensors
    for group, tensors in calls.values():
        fused_adam(group, *tensors)


def flat_size(weights: Iterable[Tensor]) -> int:
    """The room for these weights, their gradients and their moments."""
    return (2 + len(_MOMENTS)) * sum(map(_padded_size, weights))


def _padded_size(tensor: Tensor) -> int:
    return -(-tensor.numel() // _LINE) * _LINE


def _moments(states: Sequence[dict[str, Tensor]]) -> list[list[Tensor]]:
    return [[state[name] for state in states if name in state] for name in _MOMENTS]
