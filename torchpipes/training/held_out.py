"""A prediction for the validation rows that their choice of the epoch does not flatter."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchpipes.data.measures import Measure
from torchpipes.data.prediction import Prediction
from torchpipes.errors import ignoring_warnings
from torchpipes.training.job import Job
from torchpipes.training.stopping import BestEpoch


class HeldOutPrediction:
    """The rows lie in consecutive parts. Each part is predicted by the epoch that is best on the other parts."""

    def __init__(self, job: Job) -> None:
        assert job.valid is not None
        task, sizes, measures = job.valid.task, job.valid_parts, job.settings.measures_valid
        self._part_of_row = np.repeat(np.arange(len(sizes)), sizes)
        self._others = [
            task.without_features().take(np.flatnonzero(self._part_of_row != at)) for at in range(len(sizes))
        ]
        self._measure: Measure | None = measures[0] if measures else None
        self._best = [BestEpoch(job.settings.min_delta, keeps_weights=False) for _ in sizes]
        self.prediction: Prediction | None = None

    def observe(
        self,
        epoch: int,
        prediction: Prediction,
        batches: Sequence[torch.Tensor],
        loss_of_batches: Callable[[list[int]], float],
    ) -> None:
        """Take note of an evaluation. `batches` are the positions of their rows, within one part for the loss."""
        part_of_batch = self._part_of_row[[int(rows[0]) for rows in batches]]
        if self.prediction is None:
            self.prediction = prediction.with_values(prediction.task, np.array(prediction.values))
        for part, best in enumerate(self._best):
            if len(self._best) > 1:
                others = np.flatnonzero(part_of_batch != part).tolist()
                best.observe(epoch, self._score(prediction, part) if self._measure else loss_of_batches(others))
            if best.epoch in (epoch, None):  # where the other parts cannot be scored, the last epoch stands
                own = self._part_of_row == part
                self.prediction.values[own] = prediction.values[own]

    def _score(self, prediction: Prediction, part: int) -> float:
        """The leading measure on the other parts, with lower as better."""
        assert self._measure is not None
        others = prediction.with_values(self._others[part], prediction.values[self._part_of_row != part])
        try:
            with ignoring_warnings():
                return self._measure.score(others) * (-1 if self._measure.minimize is False else 1)
        except ValueError:  # a rare class may lie in this part alone
            return math.nan
