"""Everything that one fit needs, before any weight exists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from torchpipes.data.task import Task
from torchpipes.params import ParamVals

if TYPE_CHECKING:
    from torchpipes.training.callback import TorchCallback
    from torchpipes.training.losses import TorchLoss
    from torchpipes.training.optimizers import TorchOptimizer


class NetworkRecipe(Protocol):
    """How to make a network."""

    @property
    def input_ids(self) -> Sequence[str]:
        """Which of a task's inputs the network takes, in order."""

    def build(self) -> torch.nn.Module:
        """A network with fresh weights."""

    def checked_forward(self, network: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Any:
        """A slow forward pass that raises if a layer does not behave as it declared."""


class Batch(NamedTuple):
    """Some rows: the network's inputs, the target, the rows' weights if any, and their positions."""

    x: tuple[torch.Tensor, ...]
    y: torch.Tensor
    weights: torch.Tensor | None
    rows: torch.Tensor


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of a task as tensors, converted once."""

    task: Task
    inputs: tuple[torch.Tensor, ...]
    target: torch.Tensor
    weights: torch.Tensor | None = None

    @classmethod
    def of(cls, task: Task, input_ids: Sequence[str]) -> Examples:
        """Convert what the ingress ops took from a task."""
        return cls(task, tuple(task.inputs[id].read(0, task.nrow) for id in input_ids), task.encode_target())

    def __len__(self) -> int:
        return len(self.target)

    def batch(self, rows: torch.Tensor) -> Batch:
        """A copy of some rows."""
        x = tuple([tensor.index_select(0, rows) for tensor in self.inputs])
        weights = None if self.weights is None else self.weights.index_select(0, rows)
        return Batch(x, self.target.index_select(0, rows), weights, rows)


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """A fit that is ready to run. A model op emits it, and a learner runs it."""

    recipe: NetworkRecipe
    train: Examples
    loss: TorchLoss
    optimizer: TorchOptimizer
    callbacks: tuple[TorchCallback, ...]
    settings: ParamVals
    seed: int
    valid: Examples | None = None
    checkpoint: dict[str, Any] | None = None  # to resume from

    def __repr__(self) -> str:
        return (
            f"<Job: {self.settings.epochs} epochs on {len(self.train)} rows of {self.train.task.id}, "
            f"{self.loss.id}, {self.optimizer.id}, seed {self.seed}>"
        )
