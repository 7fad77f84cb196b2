"""Which jobs can train as one stack, and how many."""

from collections.abc import Hashable

import torch

from torchpipes.origins import is_from_torch
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.devices import auto_device
from torchpipes.runtime.internals import MODULE_ATTRIBUTES
from torchpipes.runtime.randomness import CPU, seeded
from torchpipes.tape import rule_for
from torchpipes.training.context import new_fit
from torchpipes.training.job import Job
from torchpipes.training.settings import batch_size_for
from torchpipes.training.steps.choice import against_stacking

_SHARED_SETTINGS = ("device", "step", "compile", "precision", "accumulate", "sampler", "batch_sampler")
_MAX_FITS = 32
_MAX_WORK = 8_000_000  # multiplications in a fit's forward pass; with more, one model fills a core
_MAX_BYTES = 2**29  # of all fits' rows, which a stack copies once


@torch_defaults()
def stack_key(job: Job) -> Hashable:
    """Equal for jobs that differ at most in their rows, seeds, dropout rates, and the numbers of their training."""
    try:
        with seeded(0, borrowing=needed_by(job.recipe)), torch.device("meta"):
            network = job.recipe.build()
        weights = [(weight.shape, weight.requires_grad) for weight in network.parameters()]
    except Exception:  # it needs real weights, has lazy ones, or will fail by itself
        return id(job)
    settings, optimizer = job.settings, job.optimizer.param_vals
    parts: list[Hashable] = [
        getattr(network, "code", None),
        *((name, type(layer).__name__, _settings_of(layer)) for name, layer in network.named_modules()),
        *weights,
        *((tensor.shape[1:], tensor.dtype) for tensor in (*job.train.inputs, job.train.target)),
        job.train.task.weights is None,
        job.train.reader is None,
        (job.loss.id, repr(job.loss.param_vals)),
        (job.optimizer.id, optimizer.get("amsgrad"), optimizer.get("param_groups")),
        batch_size_for(settings, len(job.train)),
        *(settings[name] for name in _SHARED_SETTINGS),
        *((callback.id, callback.is_passive) for callback in job.callbacks),
    ]
    return tuple(parts)


def _settings_of(layer: torch.nn.Module) -> Hashable:
    """A rule reads the first fit's settings for a whole stack, except for a dropout's rate."""
    if is_from_torch(layer) or not rule_for(layer):
        return "" if type(layer) is torch.nn.Dropout else layer.extra_repr()
    own = {name: value for name, value in vars(layer).items() if name not in MODULE_ATTRIBUTES}
    has_hidden_values = any(isinstance(value, torch.Tensor) for value in own.values())  # as all on the meta device
    return object() if has_hidden_values else repr(own)


@torch_defaults()
def stack_limit(job: Job) -> tuple[int, str]:
    """The most jobs like this that one stack should hold and, if that is 1, why."""
    n_bytes = sum(tensor.nbytes for part in (job.train, job.valid) if part for tensor in (*part.inputs, part.target))
    if 2 * n_bytes > _MAX_BYTES:
        return 1, "the rows of several fits would take too much memory"
    try:
        if (device := auto_device(job.settings.device)) != CPU:
            return 1, f"the device is {device}"
        with seeded(0, borrowing=needed_by(job)):
            ctx = new_fit(job, CPU)
    except Exception:  # each fit will report it
        return 1, "the fit cannot be set up"
    if ctx.plan.work_per_step > _MAX_WORK:
        return 1, "one such network fills a core"
    obstacle = against_stacking(ctx)
    return (1, obstacle) if obstacle else (min(_MAX_FITS, _MAX_BYTES // max(n_bytes, 1)), "")
