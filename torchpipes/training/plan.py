"""What is settled about a fit before its first step, from its job and a trial pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchpipes.errors import DataError, TrainingError, advice
from torchpipes.origins import is_ours
from torchpipes.outputs.classes import Logits
from torchpipes.outputs.decoder import Decoder
from torchpipes.outputs.last_layer import Gives
from torchpipes.outputs.loss import Gradient, LossFunction
from torchpipes.outputs.members import MemberLoss, of_one_member
from torchpipes.outputs.target_scaling import LossAdapter, Regression, with_target_scaling
from torchpipes.runtime.hardware import WorkMeter, predict_batch_size, threads_for
from torchpipes.runtime.modules import main_output
from torchpipes.runtime.processes import share_a_fit
from torchpipes.training.checks.preflight import check_gradient, check_loss, trial_output
from torchpipes.training.checks.repeatability import check_repeatable
from torchpipes.training.job import Batch, Examples, Job
from torchpipes.training.settings import batch_size_for
from torchpipes.training.streams import Stream

_TRIAL_ROWS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The part of a fit that no step changes.

    Attributes:
        train, valid: The rows on the device, with the target in the network's units.
        loss_fn: The job's loss. A callback may give the fit another.
        parameters: The weights of the network and of the loss, by name.
        work_per_step: The multiplications in a batch's forward pass.
    """

    job: Job
    device: torch.device
    decoder: Decoder
    train: Examples
    valid: Examples | None
    loss_fn: LossFunction
    gradient: Gradient | None
    sums_rows: bool
    parameters: dict[str, torch.nn.Parameter]
    batch_size_predict: int
    outputs_per_row: int
    work_per_step: int
    n_threads: int
    is_distributed: bool

    def loss_of(self, loss_fn: LossFunction, output: Any, batch: Batch) -> torch.Tensor:
        """The loss of a batch as one number, with its rows weighted."""
        loss = loss_fn(output, batch.y)
        if not loss.ndim:
            return loss
        if batch.weights is not None:
            loss = loss.reshape(len(loss), -1) * batch.weights
        return loss.sum() if self.sums_rows else loss.mean()

    def share_of(self, n_rows: int, n_total: int) -> float:
        """The factor under which the losses of several batches add up to that of all their rows."""
        return 1.0 if self.sums_rows else n_rows / n_total

    def overall_loss(self, by_batch: Sequence[tuple[torch.Tensor, int]]) -> float:
        """The loss of all rows, from each batch's loss and number of rows."""
        losses, sizes = zip(*by_batch, strict=True)
        total, pairs = sum(sizes), zip(torch.stack(losses).tolist(), sizes, strict=True)
        return float(sum(loss * self.share_of(size, total) for loss, size in pairs))


def plan_fit(job: Job, network: torch.nn.Module, device: torch.device) -> Plan:
    """Try the network and the loss on a few rows, and raise if they are at fault. Move the rows to the device."""
    settings, task, n_rows = job.settings, job.train.task, min(_TRIAL_ROWS, len(job.train))
    with WorkMeter(network) as meter:
        output, gives = trial_output(job, network, n_rows, device)
    check_repeatable(network, [one.to(device) for one in job.train.first_inputs(n_rows)])
    decoder, adapt_loss = _decoder(job, output, gives)
    train = _on_device(job, job.train, decoder, device)
    valid = _on_device(job, job.valid, decoder, device) if job.valid else None

    loss_fn = job.loss.generate(task, per_row=any(one and one.weights is not None for one in (train, valid)))
    loss_fn = adapt_loss(loss_fn) if adapt_loss else loss_fn
    parameters = dict(network.named_parameters())
    if isinstance(loss_fn, torch.nn.Module):
        parameters.update(loss_fn.to(device).named_parameters(prefix="(loss)"))
    if not parameters:
        layer = advice(graph='nn("head")', preset="torch.nn.Linear")
        raise TrainingError(f"The network has no weights to train. Add a layer such as {layer}.")
    batch = train.batch(torch.arange(n_rows, device=device))
    check_loss(job, loss_fn, output, batch)
    gradient = None if adapt_loss else job.loss.gradient(task)  # it knows nothing of what goes around the loss
    if gradient and not is_ours(of_one_member(job.loss)):
        check_gradient(job, gradient, output, batch.y)

    batch_size = batch_size_for(settings, len(train))
    widest = max(meter.largest // n_rows, *(one[0].numel() for one in batch.x))
    may_grow = train.reader is not None and train.reader.has_open_sizes  # beyond those of the trial
    work = max(meter.work // n_rows, sum(weight.numel() for weight in parameters.values())) * batch_size
    default_for_predict = batch_size if may_grow else predict_batch_size(widest, batch_size)
    return Plan(
        job=job,
        device=device,
        decoder=decoder,
        train=train,
        valid=valid,
        loss_fn=loss_fn,
        gradient=gradient,
        sums_rows=job.loss.sums_rows,
        parameters=parameters,
        batch_size_predict=settings.batch_size_predict or default_for_predict,
        outputs_per_row=main_output(output).shape[1:].numel(),
        work_per_step=work,
        n_threads=settings.num_threads or threads_for(work),
        is_distributed=share_a_fit(settings.distributed),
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


def _on_device(job: Job, examples: Examples, decoder: Decoder, device: torch.device) -> Examples:
    weights = job.loss.row_weights(examples.task, job.train.task)
    if weights is not None and not weights.any():
        raise DataError("All training rows, or all validation rows, have the weight 0.")
    if weights is not None and not job.loss.sums_rows:
        weights = weights / weights.mean()  # so that the learning rate means the same with and without them
    loading = (job.seed, device, job.settings.num_workers, job.settings.prefetch_factor)
    return replace(
        examples,
        stream=None if examples.reader is None else Stream(examples.reader, *loading),
        inputs=tuple(tensor.to(device) for tensor in examples.inputs),
        target=decoder.encode(examples.target).to(device),
        weights=None if weights is None else torch.from_numpy(weights.astype(np.float32)[:, None]).to(device),
    )
