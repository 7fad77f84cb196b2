"""A trial pass before the first step, which finds faults and leaves no trace."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchpipes.errors import DataError, GraphError, ParamError, ShapeError, TrainingError
from torchpipes.outputs.classes import Binary
from torchpipes.outputs.last_layer import Gives, probed
from torchpipes.outputs.loss import BuiltinLoss, Gradient, LossFunction
from torchpipes.outputs.members import MemberLoss
from torchpipes.outputs.shape import aligned, check_output_shape
from torchpipes.runtime.modules import main_output
from torchpipes.runtime.randomness import seeded
from torchpipes.training.checks.padding import check_padding
from torchpipes.training.job import Batch, Job


def trial_output(job: Job, network: torch.nn.Module, n_rows: int, device: torch.device) -> tuple[Any, Gives]:
    """The output for the first rows in train mode, and its range, once each layer and the result have passed."""
    inputs = [tensor.to(device, copy=True) for tensor in job.train.first_inputs(n_rows)]
    buffers = {
        name: buffer.clone() for name, buffer in network.named_buffers() if not torch.nn.parameter.is_lazy(buffer)
    }
    if any(map(torch.nn.parameter.is_lazy, network.parameters())):
        with torch.no_grad():  # lazy layers draw their weights here, under the fit's seed
            job.recipe.checked_forward(network.eval(), inputs)
    with seeded(0, device):
        output = job.recipe.checked_forward(network.train(), inputs)
        if job.settings.batch_size == 1 and job.settings.batch_sampler is None:  # too few for some batch norms
            job.recipe.checked_forward(network, [tensor[:1] for tensor in inputs])
    with torch.no_grad():
        for name, saved in buffers.items():
            network.get_buffer(name).copy_(saved)
    task, main = job.train.task, main_output(output)
    gives = job.recipe.gives or probed(main)
    check_output_shape((None, *main.shape[1:]), task, isinstance(job.loss, MemberLoss))
    if task.output_shape is not None and len(torch.atleast_1d(main)) != n_rows:
        raise ShapeError(f"The network turns {n_rows} rows into the shape {tuple(main.shape)}; it must keep the rows.")
    if job.loss.takes == "logits" and gives == "probabilities":
        raise GraphError(
            f"The network ends in a softmax or a sigmoid, but {job.loss.id} takes logits and applies its own. "
            "Remove that layer: predictions have probabilities without it."
        )
    if job.loss.takes == "log_probabilities" and gives != "log_probabilities":
        raise GraphError(
            f"{job.loss.id} takes log-probabilities, but the network does not end in a log_softmax. "
            'Use t_loss("cross_entropy"), which takes logits.'
        )
    _check_leading_measure(job)
    if job.train.reader is not None:
        check_padding(job.train.reader, network, device)
    return aligned(output, task), gives


def _check_leading_measure(job: Job) -> None:
    """A score that is always NaN would turn early stopping off."""
    settings = job.settings
    if job.valid is None or not settings.measures_valid or not (settings.patience or settings.restore_best_weights):
        return
    if (measure := settings.measures_valid[0]).is_undefined_on(job.valid.task):
        raise DataError(
            f"{measure.id} picks the best epoch, but the {len(job.valid)} validation rows cannot give it: they are "
            "too few, or lack a class. Validate on more rows, or put another measure first."
        )


def check_loss(job: Job, loss_fn: LossFunction, output: Any, batch: Batch) -> None:
    """Raise if the loss cannot take this output and target, or could not train the network."""
    if isinstance(job.loss, BuiltinLoss):
        if not isinstance(output, torch.Tensor):
            raise ShapeError(f"{job.loss.id} takes one tensor, but the network returns several. Give it your own loss.")
        return
    main = main_output(output)
    given = f"the output {tuple(main.shape)} and the {batch.y.dtype} target {tuple(batch.y.shape)}"
    is_binary = isinstance(job.train.task.output, Binary)
    # The first rows may be of one class, for which a sound loss such as a soft F1 is flat.
    target = torch.arange(len(batch.y)).remainder(2).to(batch.y).reshape(batch.y.shape) if is_binary else batch.y
    try:
        with seeded(0, main.device), _BroadcastWatch(target):
            loss = loss_fn(output, target)
    except ShapeError as error:
        raise ShapeError(f"The loss {job.loss.id}, given {given}, {error}") from None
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
    if is_binary and main.requires_grad and _is_flat(loss, main):
        raise TrainingError(
            f"The loss {job.loss.id} does not change with the output. A binary task has one logit and a target "
            'of 0 or 1: use t_loss("cross_entropy") or torch.nn.BCEWithLogitsLoss.'
        )


def check_gradient(job: Job, gradient: Gradient, output: torch.Tensor, target: torch.Tensor) -> None:
    """Raise unless a user's hand-written gradient is autograd's."""
    leaf = output.detach().clone().requires_grad_()
    with seeded(0, leaf.device):
        loss = job.loss.generate(job.train.task)(leaf, target)
    [expected] = torch.autograd.grad(loss.sum() if job.loss.sums_rows else loss.mean(), leaf)
    n_terms = 1 if job.loss.sums_rows else gradient.n_terms(leaf)
    found = gradient.of(leaf.detach(), gradient.encode(target)) / (n_terms * gradient.n_members)
    if found.shape != expected.shape or not torch.allclose(found, expected, 1e-3, 1e-4 * expected.abs().max().item()):
        raise TrainingError(
            f"The gradient of the loss {job.loss.id} is not the one that autograd finds. If the loss has one term "
            "for each row, and not for each value of the output, pass has_one_term_a_row=True."
        )


def _is_flat(loss: torch.Tensor, output: torch.Tensor) -> bool:
    [gradient] = torch.autograd.grad(loss.sum(), output, allow_unused=True)
    return gradient is not None and not gradient.any()


class _BroadcastWatch(TorchFunctionMode):
    """Raises where `(B,)` meets `(B, 1)`. That pairs each row with every other, and a mean would hide it."""

    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._n_rows = len(target)
        self._from_target = [target]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        n = self._n_rows
        tensors = [one for one in args if isinstance(one, torch.Tensor)]
        from_target = [one for one in tensors if any(one is known for known in self._from_target)]
        shapes = {one.shape for one in (*from_target, *(one for one in tensors if one.requires_grad))}
        is_mixed = n > 1 and bool(from_target) and shapes >= {(n,), (n, 1)}
        if not (is_mixed and getattr(func, "__name__", "").endswith("_loss")):
            result = func(*args, **(kwargs or {}))
            if from_target:
                self._from_target.append(result)
            if not is_mixed or getattr(result, "shape", None) != (n, n):
                return result
        raise ShapeError(f"broadcasts ({n},) with ({n}, 1). Squeeze both or neither.")
