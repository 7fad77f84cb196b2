"""Following a validation score: the best epoch so far, its weights, and when to stop."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class BestEpoch:
    """The epoch with the lowest score, where a gain has to exceed `min_delta`."""

    min_delta: float
    keeps_weights: bool
    epoch: int | None = None
    score: float = math.inf
    evaluations_since: int = 0
    weights: dict[str, Any] = field(default_factory=dict)

    def observe(self, epoch: int, score: float, network: torch.nn.Module | None = None) -> None:
        """Take note of an evaluation. One without a score counts neither way."""
        if math.isnan(score):
            return
        if self.epoch is not None and not self.score - score > self.min_delta:
            self.evaluations_since += 1
            return
        self.epoch, self.score, self.evaluations_since = epoch, score, 0
        if self.keeps_weights and network is not None:
            self.weights = network.state_dict()
            for name, value in self.weights.items():  # deepcopy is slow for a tensor
                self.weights[name] = value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)

    def restore(self, network: torch.nn.Module) -> None:
        """Give the network the best weights and buffers, if they were kept."""
        if self.weights:
            network.load_state_dict(self.weights)
