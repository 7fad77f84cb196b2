"""The state of one fit: what the loop advances, and what callbacks read as `ctx`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchpipes.data.arrays import Array
from torchpipes.errors import DataError, TrainingError, advice
from torchpipes.outputs.classes import Logits
from torchpipes.outputs.decoder import Decoder
from torchpipes.outputs.last_layer import Gives
from torchpipes.outputs.loss import LossFunction
from torchpipes.outputs.members import MemberLoss
from torchpipes.outputs.target_scaling import LossAdapter, Regression, with_target_scaling
from torchpipes.runtime.hardware import WorkMeter, predict_batch_size, threads_for
from torchpipes.runtime.modules import main_output
from torchpipes.runtime.processes import share_a_fit
from torchpipes.runtime.randomness import seed_for
from torchpipes.training.batches import BatchPlan
from torchpipes.training.callback import STAGES
from torchpipes.training.callbacks.reporting import Progress, default_progress
from torchpipes.training.checks.preflight import check_loss, trial_output
from torchpipes.training.checks.repeatability import check_repeatable
from torchpipes.training.held_out import HeldOutPrediction
from torchpipes.training.job import Batch, Examples, Job
from torchpipes.training.stopping import BestEpoch
from torchpipes.training.streams import Stream

_TRIAL_ROWS = 5


class Context:
    """One fit in progress.

    Attributes:
        network, optimizer, loss_fn, device: What is trained, and where.
        task_train, task_valid: The tasks after preprocessing.
        epoch, step, global_step, step_valid: Counters from 1. A step is one update of the weights.
        total_epochs, steps_per_epoch, total_steps: What is planned.
        batch, y_hats, y_hat: The latest batch, the network's whole output for it, and its first tensor.
        last_scores_train, last_scores_valid: This epoch's loss and measures by id, or None.
        terminate: Set it to stop after this epoch.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.settings, self.device = job, job.settings, device
        self.task_train, self.task_valid = job.train.task, job.valid.task if job.valid else None
        self.network = job.recipe.build().to(device, torch.float32)
        n_trial_rows = min(_TRIAL_ROWS, len(job.train))
        with WorkMeter(self.network) as meter:
            output, gives = trial_output(job, self.network, n_trial_rows, device)
        check_repeatable(self.network, [one.to(device) for one in job.train.first_inputs(n_trial_rows)])

        self.decoder, adapt_loss = _decoder(job, output, gives)
        weights = [job.loss.row_weights(one.task, self.task_train) if one else None for one in (job.train, job.valid)]
        self._per_row = any(one is not None for one in weights)
        self._sums_rows = job.loss.sums_rows
        self.train = self._on_device(job.train, weights[0])
        self.valid = self._on_device(job.valid, weights[1]) if job.valid else None
        loss_fn = job.loss.generate(self.task_train, self._per_row)
        self.loss_fn = self.job_loss_fn = adapt_loss(loss_fn) if adapt_loss else loss_fn
        self.parameters = dict(self.network.named_parameters())
        if isinstance(self.loss_fn, torch.nn.Module):
            self.parameters.update(self.loss_fn.to(device).named_parameters(prefix="(loss)"))
        if not self.parameters:
            layer = advice(graph='nn("head")', preset="torch.nn.Linear")
            raise TrainingError(f"The network has no weights to train. Add a layer such as {layer}.")
        trial_batch = self.train.batch(torch.arange(n_trial_rows, device=device))
        check_loss(job, self.loss_fn, output, trial_batch)
        self.optimizer = job.optimizer.generate(self.parameters)

        batch_norms = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
        needs_two_rows = any(isinstance(module, batch_norms) for module in self.network.modules())
        self.batches = BatchPlan(self.train, self.settings, seed_for("batches", job.seed), needs_two_rows)
        per_row = max(meter.largest // n_trial_rows, *(one[0].numel() for one in trial_batch.x))
        may_grow = job.train.reader is not None and job.train.reader.has_open_sizes  # beyond those of the trial
        self.batch_size_predict: int = self.settings.batch_size_predict or (
            self.batches.batch_size if may_grow else predict_batch_size(per_row, self.batches.batch_size)
        )
        self.outputs_per_row = main_output(output).shape[1:].numel()
        n_weights = sum(weight.numel() for weight in self.parameters.values())
        self.work_per_step = max(meter.work // n_trial_rows, n_weights) * self.batches.batch_size
        self.n_threads: int = self.settings.num_threads or threads_for(self.work_per_step)
        self.total_epochs: int = self.settings.epochs
        self.steps_per_epoch = len(self.batches)
        self.total_steps = self.total_epochs * self.steps_per_epoch

        self.epoch = self.step = self.global_step = self.step_valid = 0
        self.batch: Batch | None = None
        self.y_hats: Any = None
        self.loss: torch.Tensor | None = None
        self.last_scores_train: dict[str, float] | None = None
        self.last_scores_valid: dict[str, float] | None = None
        self.terminate = self.stops_after_step = self.has_stepped = False
        self.step_description = ""
        self.draws: AbstractContextManager[None] = nullcontext()
        self.records: list[dict[str, float]] = []
        self.best = BestEpoch(self.settings.min_delta, self.settings.restore_best_weights)
        self.held_out: HeldOutPrediction | None = None
        if job.valid and job.valid_parts:
            settings = self.settings
            self.held_out = HeldOutPrediction(
                job.valid.task, job.valid_parts, settings.measures_valid, settings.min_delta
            )

        has_bar = any(isinstance(callback, Progress) for callback in job.callbacks)
        callbacks = [*job.callbacks, *([] if has_bar else default_progress(self.settings.progress))]
        self.is_distributed = share_a_fit(self.settings.distributed)
        if self.is_distributed and torch.distributed.get_rank():
            callbacks = [callback for callback in callbacks if not callback.is_writer]
        self.callbacks = {one.id: one.for_fit(self) for one in sorted(callbacks, key=lambda one: one.weight)}
        self._hooks = {
            stage: [hook for one in self.callbacks.values() if (hook := one.hook(stage))] for stage in STAGES
        }

    @property
    def y_hat(self) -> torch.Tensor:
        return main_output(self.y_hats)

    @property
    def last_loss(self) -> float | None:
        """The latest step's loss. Reading it waits for the device."""
        return None if self.loss is None else self.loss.item()

    @property
    def history(self) -> pd.DataFrame:
        """One row for each finished epoch."""
        return pd.DataFrame(self.records, columns=None if self.records else ["epoch", "train.loss"])

    @property
    def is_out_of_patience(self) -> bool:
        """Whether the validation score has not improved for `patience` evaluations."""
        return bool(0 < self.settings.patience <= self.best.evaluations_since)

    @property
    def leading_score(self) -> float:
        """The validation score that picks the best epoch: the first measure's, or else the loss."""
        assert self.last_scores_valid is not None
        measures = self.settings.measures_valid
        return self.last_scores_valid[measures[0].id if measures else "loss"]

    @property
    def minimizes(self) -> bool:
        """Whether a lower leading score is better."""
        return not self.settings.measures_valid or self.settings.measures_valid[0].minimize is not False

    def weights(self) -> list[torch.Tensor]:
        """All that may get a gradient now: a callback can add layers, and give the optimizer more."""
        optimized = (weight for group in self.optimizer.param_groups for weight in group["params"])
        return list(dict.fromkeys([*self.network.parameters(), *optimized]))

    def count_step(self) -> None:
        """Count one more update of the weights."""
        self.step += 1
        self.global_step += 1
        self.has_stepped = True

    def stop_after_step(self) -> None:
        """Make this step the last. Its epoch is validated and recorded as it stands. A stack finishes the epoch."""
        self.stops_after_step, self.total_epochs = True, self.epoch

    def fire(self, stage: str) -> None:
        """Run the callbacks of a stage."""
        for hook in self._hooks[stage]:
            hook()

    def watched_stages(self) -> set[str]:
        """The stages at which a callback runs that may read or change the network."""
        active = [callback for callback in self.callbacks.values() if not callback.is_passive]
        return {stage for stage in STAGES for callback in active if callback.hook(stage)}

    def loss_of(self, output: Any, batch: Batch, loss_fn: LossFunction | None = None) -> torch.Tensor:
        """The loss of a batch as one number, with its rows weighted."""
        loss = (self.loss_fn if loss_fn is None else loss_fn)(output, batch.y)
        if not loss.ndim:
            return loss
        if batch.weights is not None:
            loss = loss.reshape(len(loss), -1) * batch.weights
        return loss.sum() if self._sums_rows else loss.mean()

    def share_of(self, n_rows: int, n_total: int) -> float:
        """The factor under which the losses of several batches add up to that of all their rows."""
        return 1.0 if self._sums_rows else n_rows / n_total

    def overall_loss(self, by_batch: Sequence[tuple[torch.Tensor, int]]) -> float:
        """The loss of all rows, from each batch's loss and number of rows."""
        losses, sizes = zip(*by_batch, strict=True)
        total = sum(sizes)
        return float(
            sum(
                loss * self.share_of(size, total)
                for loss, size in zip(torch.stack(losses).tolist(), sizes, strict=True)
            )
        )

    def close_streams(self) -> None:
        """End the workers that read lazy tensors."""
        for examples in (self.train, self.valid):
            if examples is not None and examples.stream is not None:
                examples.stream.close()

    def _on_device(self, examples: Examples, weights: Array | None) -> Examples:
        if weights is not None and not weights.any():
            raise DataError("All training rows, or all validation rows, have the weight 0.")
        if weights is not None and not self._sums_rows:
            weights = weights / weights.mean()  # so that the learning rate means the same with and without them
        relative = None if weights is None else weights.astype(np.float32)[:, None]
        loading = (self.job.seed, self.device, self.settings.num_workers, self.settings.prefetch_factor)
        return replace(
            examples,
            stream=None if examples.reader is None else Stream(examples.reader, *loading),
            inputs=tuple(tensor.to(self.device) for tensor in examples.inputs),
            target=self.decoder.encode(examples.target).to(self.device),
            weights=None if relative is None else torch.from_numpy(relative).to(self.device),
        )


def _decoder(job: Job, output: Any, gives: Gives) -> tuple[Decoder, LossAdapter | None]:
    """How the network's output is read, and what goes around the loss if the target is scaled."""
    task, loss, settings = job.train.task, job.loss, job.settings
    decoder = Decoder(
        threshold=settings.get("threshold"),
        output=loss.output_for(task),
        reads_probabilities=isinstance(task.output, Logits) and "probabilities" in (loss.takes, gives),
        has_members=isinstance(loss, MemberLoss),
    )
    began_unscaled = job.checkpoint is not None and job.checkpoint["identity"].get("scale_target") == "False"
    regression = Regression(task, job.train.target, loss, gives, isinstance(output, torch.Tensor))
    return with_target_scaling(decoder, regression, settings.get("scale_target", False), began_unscaled)
