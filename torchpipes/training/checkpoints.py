"""What a checkpoint holds, and resuming from one so that the fit goes on as if it had never stopped."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torchpipes.archive import read_archive, write_archive
from torchpipes.errors import LoadError, TrainingError
from torchpipes.params import Configurable
from torchpipes.training.job import Examples
from torchpipes.training.randomness import random_state, set_random_state

if TYPE_CHECKING:
    from torchpipes.training.context import Context

KIND, VERSION = "checkpoint", 1

_NAME = re.compile(r"epoch-(\d+)\.zip")
_COUNTERS = ("epoch", "global_step", "terminate")
_MUST_MATCH = (
    *("shuffle", "drop_last", "sampler", "batch_sampler", "accumulate", "clip_norm", "clip_value"),
    *("measures_valid", "min_delta", "restore_best_weights"),
)


def checkpoints_in(folder: Path) -> list[Path]:
    """A folder's checkpoints, the oldest first."""
    numbered = [(int(match[1]), path) for path in folder.glob("*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered)]


def read_latest(place: Path, may_be_new: bool) -> dict[str, Any] | None:
    """The checkpoint in a file, or the newest in a folder. None if there is nothing to resume from."""
    if not place.exists() and not may_be_new:
        raise LoadError(f"There is nothing to resume from: {place} does not exist.")
    found = [place] if place.is_file() else checkpoints_in(place)
    if not found and not may_be_new and any(not path.name.startswith(".") for path in place.iterdir()):
        raise LoadError(f"There is nothing to resume from: {place} has other files, but no checkpoint.")
    return read_archive(found[-1], KIND, VERSION) if found else None


def write_checkpoint(ctx: Context, folder: Path, identity: dict[str, str]) -> None:
    """Store the state at the end of an epoch."""
    content = {
        "identity": identity,
        "seed": ctx.job.seed,
        "counters": {name: getattr(ctx, name) for name in _COUNTERS},
        "records": ctx.records,
        "best": asdict(ctx.best),
        "network": ctx.network.state_dict(),
        "loss": ctx.loss_fn.state_dict() if isinstance(ctx.loss_fn, torch.nn.Module) else None,
        "optimizer": ctx.optimizer.state_dict(),
        "callbacks": {id: callback.state_dict() for id, callback in ctx.callbacks.items()},
        "random": random_state(ctx.device),
        "batches": ctx.batches.generator.get_state(),
    }
    try:
        write_archive(folder / f"epoch-{ctx.epoch:05}.zip", KIND, VERSION, content)
    except (OSError, TypeError) as error:
        raise TrainingError(
            f"The checkpoint of epoch {ctx.epoch} could not be written to {folder}; earlier ones are whole. {error}"
        ) from error


def restore_progress(ctx: Context, checkpoint: Mapping[str, Any]) -> None:
    """Check that a checkpoint is of this fit, and take over its counters and history."""
    stored, present = checkpoint["identity"], identity_of(ctx)
    # A later release may know more settings; what a checkpoint does not record cannot differ.
    for name in stored:
        if stored[name] != present.get(name):
            raise LoadError(
                f"The checkpoint is of another fit: its {name} was {stored[name]}, not {present.get(name)}."
            )
    if checkpoint["counters"]["epoch"] > ctx.total_epochs:
        raise LoadError(
            f"The checkpoint has {checkpoint['counters']['epoch']} epochs, more than epochs={ctx.total_epochs}, "
            "which is the total."
        )
    for name in _COUNTERS:
        setattr(ctx, name, checkpoint["counters"][name])
    ctx.records = list(checkpoint["records"])
    vars(ctx.best).update(checkpoint["best"])


def restore_state(ctx: Context, checkpoint: Mapping[str, Any]) -> None:
    """Take over the weights and all other state, in place of what the callbacks set up when they began."""
    ctx.network.load_state_dict(checkpoint["network"])
    if isinstance(ctx.loss_fn, torch.nn.Module):
        ctx.loss_fn.load_state_dict(checkpoint["loss"])
    ctx.optimizer.load_state_dict(checkpoint["optimizer"])
    for id, state in checkpoint["callbacks"].items():
        if state is not None and id in ctx.callbacks:
            ctx.callbacks[id].load_state_dict(state)
    ctx.batches.generator.set_state(checkpoint["batches"])
    set_random_state(checkpoint["random"], ctx.device)


def identity_of(ctx: Context) -> dict[str, str]:
    """What has to be the same for one fit to continue another."""
    job = ctx.job
    weights = [f"{name}{tuple(weight.shape)}" for name, weight in ctx.parameters.items()]
    parts = {"loss": job.loss, "opt": job.optimizer, **{f"cb.{one.id}": one for one in job.callbacks if one.steers}}
    return {
        "seed": str(job.seed),
        "training data": _digest(job.train),
        "validation data": _digest(job.valid),
        "network": f"{len(weights)} tensors with the checksum {zlib.crc32(' '.join(weights).encode()):08x}",
        "batch_size": str(ctx.batches.batch_size),
        **{name: _described(ctx.settings[name]) for name in _MUST_MATCH},
        **{name: part.id for name, part in parts.items()},
        **{
            f"{name}.{key}": _described(value) for name, part in parts.items() for key, value in part.param_vals.items()
        },
    }


def _digest(examples: Examples | None) -> str:
    if examples is None:
        return "none"
    checksum = 0
    weights = [] if examples.task.weights is None else [examples.task.weights]
    for array in (*(tensor.numpy() for tensor in (*examples.inputs, examples.target)), *weights):
        checksum = zlib.crc32(array.ravel().data, checksum)
    return f"{len(examples)} rows with the checksum {checksum:08x}"


def _described(value: Any) -> str:
    """A value as text that is the same in every process."""
    if isinstance(value, Configurable):
        return value.id
    if callable(value):
        return "a function"
    if isinstance(value, Mapping):
        return _described(list(value.items()))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_described, value))})"
    return re.sub(r" at 0x\w+", "", repr(value))
