"""The result of a fit. It holds no training rows."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch

from torchpipes.data.prediction import Prediction
from torchpipes.data.task import Task
from torchpipes.errors import DataError
from torchpipes.outputs.calibration import Calibration, Calibrator
from torchpipes.outputs.decoder import Decoder
from torchpipes.runtime.modules import evaluating, main_output
from torchpipes.tape.inference import replayed
from torchpipes.training.context import Context
from torchpipes.training.streams import Reader, Stream, has_lazy_input

_BATCHES_WORTH_A_TAPE = 8
_ROWS_PER_READ = 16384  # converting columns costs by the call, so several batches are read at once


@dataclass(eq=False, repr=False)
class FittedNetwork:
    """A trained network, and what is known of its training.

    Attributes:
        history: One row an epoch.
        best_epoch: The epoch with the best validation score, if there was validation.
        valid_scores: The validation scores of the weights that the network has, if they were evaluated.
        callbacks: The states of the callbacks that have one, by id.
        step, n_threads: Which step trained it and why, and on how many threads.
    """

    network: torch.nn.Module
    input_ids: Sequence[str]
    decoder: Decoder
    batch_size: int
    seed: int
    history: pd.DataFrame
    best_epoch: int | None
    valid_scores: dict[str, float]
    callbacks: dict[str, Any]
    step: str
    n_threads: int
    held_out: Prediction | None = field(default=None, init=False)  # only on its way to a bag

    @classmethod
    def of(cls, ctx: Context, step: str) -> FittedNetwork:
        """What a fit has reached."""
        ctx.network.eval().zero_grad()
        final_epoch = ctx.best.epoch if ctx.best.weights else ctx.epoch
        final = next((record for record in ctx.records if record["epoch"] == final_epoch), {})
        states = {id: callback.state_dict() for id, callback in ctx.callbacks.items()}
        fitted = cls(
            ctx.network,
            tuple(ctx.plan.job.recipe.input_ids),
            ctx.plan.decoder,
            ctx.plan.batch_size_predict,
            ctx.plan.job.seed,
            ctx.history,
            ctx.best.epoch,
            {name.removeprefix("valid."): score for name, score in final.items() if name.startswith("valid.")},
            {id: state for id, state in states.items() if state is not None},
            step,
            ctx.plan.n_threads,
        )
        if ctx.held_out:  # moved, since a context lives until the garbage collector runs
            fitted.held_out, ctx.held_out = ctx.held_out.prediction, None
        if ctx.settings.get("calibrate") and ctx.task_valid is not None:
            calibrator = Calibrator(ctx.task_train, ctx.plan.job.loss, ctx.settings)
            fitted.calibrate(calibrator.for_network(fitted.predict(ctx.task_valid)))
        return fitted

    def calibrate(self, calibration: Calibration) -> None:
        """Predict through this calibration from now on."""
        self.decoder = replace(self.decoder, calibration=calibration)
        if self.held_out is not None:
            calibration.apply(self.held_out)

    @property
    def epochs(self) -> int:
        """The number of epochs that ran."""
        return len(self.history)

    @property
    def device(self) -> torch.device:
        """Where the network is, and so where it predicts."""
        return next((parameter.device for parameter in self.network.parameters()), torch.device("cpu"))

    def predict(self, task: Task, num_workers: int = 0, prefetch_factor: int = 2) -> Prediction:
        """The prediction for a task that has passed the ingress ops."""
        if not task.nrow:
            raise DataError("The data have no rows to predict.")
        device = self.device
        batches = (
            self._streamed(task, device, num_workers, prefetch_factor)
            if has_lazy_input(task)
            else self._read(task, device)
        )
        with evaluating(self.network):
            is_long = device.type == "cpu" and task.nrow >= _BATCHES_WORTH_A_TAPE * self.batch_size
            forward = replayed(self.network) if is_long else self.network
            outputs = (self.decoder.one_a_row(task, main_output(forward(*batch))) for batch in batches)
            return self.decoder.decode(task.without_features(), joined_outputs(list(outputs)))

    def _read(self, task: Task, device: torch.device) -> Iterator[Sequence[torch.Tensor]]:
        rows_per_read = self.batch_size * max(_ROWS_PER_READ // self.batch_size, 1)
        for start in range(0, task.nrow, rows_per_read):
            stop = min(start + rows_per_read, task.nrow)
            inputs = [task.inputs[id].read(start, stop).to(device) for id in self.input_ids]
            yield from zip(*(tensor.split(self.batch_size) for tensor in inputs), strict=True)

    def _streamed(
        self, task: Task, device: torch.device, num_workers: int, prefetch_factor: int
    ) -> Iterator[Sequence[torch.Tensor]]:
        batches = torch.arange(task.nrow).split(self.batch_size)
        n_workers = min(num_workers, len(batches) - 1)
        with closing(Stream(Reader(task, self.input_ids), self.seed, device, n_workers, prefetch_factor)) as stream:
            stream.announce(batches)
            yield from map(stream.read, batches)

    def __getstate__(self) -> dict[str, Any]:
        if self.device.type == "cpu":
            return vars(self)
        return {**vars(self), "network": copy.deepcopy(self.network).cpu()}  # so that it loads without a GPU


def joined_outputs(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """The outputs of several batches as one. Where their lengths on axis 1 differ, zeros follow the shorter."""
    if len({output.shape[1:2] for output in outputs}) == 1:
        return torch.cat(list(outputs))
    return torch.nn.utils.rnn.pad_sequence([row for output in outputs for row in output], batch_first=True)
