"""Temperature scaling: one factor on all logits, fitted to predictions for held-out rows."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from torchpipes.data.column import Array
from torchpipes.data.prediction import Prediction
from torchpipes.data.splits import at_most
from torchpipes.data.task_types import TaskClassif

_FACTORS = np.geomspace(1 / 8, 8, 65).tolist()
_MAX_VALUES = 2**19
_TINY = 1e-15


def logits_of(prediction: Prediction) -> torch.Tensor:
    """A network's output that gives these probabilities."""
    task, probabilities = prediction.task, torch.tensor(prediction.values)
    if _has_rivals(prediction):
        return probabilities.clamp(min=_TINY**10).log()
    return (probabilities[:, [task.positive_code]] if isinstance(task, TaskClassif) else probabilities).logit(_TINY)


def best_factor(held_out: Prediction, row_weights: Array | None = None) -> float:
    """The factor with the least log loss, for classes or several labels."""
    task, rows = held_out.task, at_most(_MAX_VALUES // held_out.values.shape[1], len(held_out))
    logits, target = logits_of(held_out)[rows].float(), task.encode_target()[rows]
    weights = torch.ones(len(target)) if row_weights is None else torch.tensor(row_weights[rows]).float()
    weights = (weights / weights.mean()).nan_to_num()
    entropy = F.cross_entropy if _has_rivals(held_out) else F.binary_cross_entropy_with_logits

    def loss(factor: float) -> float:
        by_row = entropy(logits * factor, target, reduction="none").view(len(target), -1).sum(1)
        # With a standard normal prior, since a few rows that are all right would ask for certainty.
        return float(by_row @ weights) + math.log(factor) ** 2 / 2

    return float(min(_FACTORS, key=loss))


def _has_rivals(prediction: Prediction) -> bool:
    """Whether the logits go through a softmax."""
    return isinstance(prediction.task, TaskClassif) and not prediction.task.is_binary
