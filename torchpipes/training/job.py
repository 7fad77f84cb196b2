"""Everything that one fit needs, before any weight exists."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch

from torchpipes.data.task import Task
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import Configurable, ParamVals
from torchpipes.training.streams import MAX_KEPT_BYTES, Reader, Stream, has_lazy_input

if TYPE_CHECKING:
    from torchpipes.outputs.loss import TorchLoss
    from torchpipes.training.callback import TorchCallback
    from torchpipes.training.optimizers import TorchOptimizer


class NetworkRecipe(Protocol):
    """How to make a network."""

    @property
    def input_ids(self) -> Sequence[str]:
        """Which of a task's inputs the network takes, in order."""

    @property
    def gives(self) -> Gives | None:
        """The range of the output's values, if the layers declare it."""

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
    """The rows of a task as tensors, converted once.

    If a lazy column cannot be, `inputs` is empty: `reader` has them all, and a running fit reads them from `stream`.
    """

    task: Task
    inputs: tuple[torch.Tensor, ...]
    target: torch.Tensor
    weights: torch.Tensor | None = None
    reader: Reader | None = None
    stream: Stream | None = None

    @classmethod
    def of(cls, task: Task, input_ids: Sequence[str], tensor_dataset: str | bool = "auto") -> Examples:
        """Convert what the ingress ops took from a task."""
        if not has_lazy_input(task):
            return cls(task, tuple(task.inputs[id].read(0, task.nrow) for id in input_ids), task.encode_target())
        reader = Reader(task, input_ids)
        if tensor_dataset:
            reader = reader.keeping(MAX_KEPT_BYTES if tensor_dataset == "auto" else math.inf)
        if reader.lazy:
            return cls(task, (), task.encode_target(), reader=reader)
        return cls(task, tuple(reader.tensors[id] for id in input_ids), task.encode_target())

    def first_inputs(self, n_rows: int) -> tuple[torch.Tensor, ...]:
        """The inputs of the first rows, which must not be changed."""
        if self.reader is not None:
            return self.reader.read(0, np.arange(n_rows))
        return tuple(tensor[:n_rows] for tensor in self.inputs)

    def announce(self, batches: Iterable[torch.Tensor], epoch: int = 0) -> None:
        """Say which batches come next, so that workers can read them ahead."""
        if self.stream is not None:
            self.stream.announce(batches, epoch)

    def __len__(self) -> int:
        return len(self.target)

    def batch(self, rows: torch.Tensor) -> Batch:
        """A copy of some rows."""
        x = self.stream.read(rows) if self.stream else tuple([tensor.index_select(0, rows) for tensor in self.inputs])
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
    wiring: Mapping[str, Configurable | None]  # each layer's op, under a line such as "merge_sum(linear, tanh)"
    valid: Examples | None = None
    valid_parts: tuple[int, ...] = ()  # sizes, if a `HeldOutPrediction` is wanted
    checkpoint: dict[str, Any] | None = None  # to resume from
    is_preset: bool = False

    def __repr__(self) -> str:
        return (
            f"<Job: {self.settings.epochs} epochs on {len(self.train)} rows of {self.train.task.id}, "
            f"{self.loss.id}, {self.optimizer.id}, seed {self.seed}>"
        )
