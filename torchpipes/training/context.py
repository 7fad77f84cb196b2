"""The state of one fit: what the loop advances, and what callbacks read as `ctx`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pandas as pd
import torch

from torchpipes.data.task import Task
from torchpipes.params import ParamVals
from torchpipes.runtime.modules import main_output
from torchpipes.runtime.randomness import seed_for
from torchpipes.training.batches import Batches
from torchpipes.training.callback import STAGES, TorchCallback
from torchpipes.training.callbacks.reporting import Progress, default_progress
from torchpipes.training.held_out import HeldOutPrediction
from torchpipes.training.job import Batch, Job
from torchpipes.training.plan import Plan, plan_fit
from torchpipes.training.stopping import BestEpoch


class Context:
    """One fit in progress.

    Attributes:
        plan: All that was settled before the first step.
        network, optimizer, loss_fn, device: What is trained, and where.
        task_train, task_valid: The tasks after preprocessing.
        epoch, step, global_step, step_valid: Counters from 1. A step is one update of the weights.
        total_epochs, steps_per_epoch, total_steps: What is planned.
        batch, y_hats, y_hat: The latest batch, the network's whole output for it, and its first tensor.
        last_scores_train, last_scores_valid: This epoch's loss and measures by id, or None.
        terminate: Set it to stop after this epoch.
    """

    def __init__(self, network: torch.nn.Module, plan: Plan) -> None:
        job, settings = plan.job, plan.job.settings
        self.plan, self.network, self.loss_fn = plan, network, plan.loss_fn
        self.optimizer = job.optimizer.generate(plan.parameters)
        self.batches = Batches(plan.train, settings, seed_for("batches", job.seed), _needs_two_rows(network))
        self.draws: AbstractContextManager[None] = nullcontext()  # in a stack, the fit's own random numbers

        self.total_epochs: int = settings.epochs
        self.epoch = self.step = self.global_step = self.step_valid = 0
        self.terminate = self.stops_after_step = self.has_stepped = False
        self.batch: Batch | None = None
        self.y_hats: Any = None
        self.loss: torch.Tensor | None = None

        self.last_scores_train: dict[str, float] | None = None
        self.last_scores_valid: dict[str, float] | None = None
        self.records: list[dict[str, float]] = []
        self.best = BestEpoch(settings.min_delta, settings.restore_best_weights)
        self.held_out = HeldOutPrediction(job) if job.valid_parts else None

        self.callbacks = {one.id: one.for_fit(self) for one in _callbacks(plan)}
        self._hooks = {
            stage: [hook for one in self.callbacks.values() if (hook := one.hook(stage))] for stage in STAGES
        }

    @property
    def settings(self) -> ParamVals:
        return self.plan.job.settings

    @property
    def device(self) -> torch.device:
        return self.plan.device

    @property
    def task_train(self) -> Task:
        return self.plan.train.task

    @property
    def task_valid(self) -> Task | None:
        return self.plan.valid.task if self.plan.valid else None

    @property
    def steps_per_epoch(self) -> int:
        return len(self.batches)

    @property
    def total_steps(self) -> int:
        return int(self.settings.epochs * self.steps_per_epoch)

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


def new_fit(job: Job, device: torch.device) -> Context:
    """A fit before its first step, with fresh weights."""
    network = job.recipe.build().to(device, torch.float32)
    return Context(network, plan_fit(job, network, device))


def _needs_two_rows(network: torch.nn.Module) -> bool:
    batch_norms = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
    return any(isinstance(module, batch_norms) for module in network.modules())


def _callbacks(plan: Plan) -> list[TorchCallback]:
    """The job's, and a progress bar, in the order in which they run."""
    callbacks = list(plan.job.callbacks)
    if not any(isinstance(callback, Progress) for callback in callbacks):
        callbacks += default_progress(plan.job.settings.progress)
    if plan.is_distributed and torch.distributed.get_rank():
        callbacks = [callback for callback in callbacks if not callback.is_writer]
    return sorted(callbacks, key=lambda callback: callback.weight)
