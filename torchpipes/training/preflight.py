"""A trial pass before the first step, which finds faults and leaves no trace."""

from typing import Any

import torch

from torchpipes.errors import GraphError, ParamError, ShapeError, TrainingError
from torchpipes.training.job import Batch, Job
from torchpipes.training.losses import CrossEntropy, LossFunction
from torchpipes.training.outputs import aligned, check_output_shape, is_probability, main_output
from torchpipes.training.randomness import seeded


def trial_output(job: Job, network: torch.nn.Module, n_rows: int, device: torch.device) -> Any:
    """The output for the first rows in train mode, once each layer and the result are found in order."""
    inputs = [tensor[:n_rows].to(device, copy=True) for tensor in job.train.inputs]
    buffers = {
        name: buffer.clone() for name, buffer in network.named_buffers() if not torch.nn.parameter.is_lazy(buffer)
    }
    if any(map(torch.nn.parameter.is_lazy, network.parameters())):
        with torch.no_grad():  # lazy layers draw their weights here, under the fit's seed
            job.recipe.checked_forward(network.eval(), inputs)
    with seeded(0, device):
        output = job.recipe.checked_forward(network.train(), inputs)
    with torch.no_grad():
        for name, saved in buffers.items():
            network.get_buffer(name).copy_(saved)
    task, main = job.train.task, main_output(output)
    check_output_shape((None, *main.shape[1:]), task)
    if task.output_shape is not None and len(torch.atleast_1d(main)) != n_rows:
        raise ShapeError(f"The network turns {n_rows} rows into the shape {tuple(main.shape)}; it must keep the rows.")
    if isinstance(job.loss, CrossEntropy) and is_probability(main):
        raise GraphError(
            f"The network ends in a softmax or a sigmoid, but {job.loss.id} takes logits and applies its own. "
            "Remove that layer: predictions have probabilities without it."
        )
    return aligned(output, task)


def check_loss(job: Job, loss_fn: LossFunction, output: Any, batch: Batch) -> None:
    """Raise if the loss cannot take this output and target, or could not train the network."""
    if job.loss.is_builtin:
        if not isinstance(output, torch.Tensor):
            raise ShapeError(f"{job.loss.id} takes one tensor, but the network returns several. Give it your own loss.")
        return
    main = main_output(output)
    given = f"the output {tuple(main.shape)} and the {batch.y.dtype} target {tuple(batch.y.shape)}"
    try:
        with seeded(0, main.device):
            loss = loss_fn(output, batch.y)
    except Exception as error:
        raise TrainingError(f"The loss {job.loss.id} fails on {given}: {error}") from error
    n_rows = len(batch.y)
    if not isinstance(loss, torch.Tensor) or (main.requires_grad and not loss.requires_grad):
        raise TrainingError(f"The loss {job.loss.id} must return a tensor with a gradient, got {loss!r}.")
    if loss.ndim and (len(loss) != n_rows or loss.numel() > max(main.numel(), batch.y.numel())):
        raise ShapeError(
            f"The loss {job.loss.id} must give one number, or values for each row, but for {given} it gives "
            f"{tuple(loss.shape)}. It probably broadcasts them."
        )
    if batch.weights is not None and not loss.ndim:
        raise ParamError(f"The rows have weights, so the loss {job.loss.id} must return a value for each row.")
    is_binary = job.train.task.task_type == "classif" and job.train.task.output_dim == 1
    if is_binary and main.requires_grad and not torch.autograd.grad(loss.sum(), main, allow_unused=True)[0].any():
        raise TrainingError(
            f"The loss {job.loss.id} does not change with the output. A binary task has one logit and a target "
            'of 0 or 1: use t_loss("cross_entropy") or torch.nn.BCEWithLogitsLoss.'
        )
