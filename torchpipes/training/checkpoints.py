"""What a checkpoint holds, and resuming from one so that the fit goes on as if it had never stopped."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torchpipes.archive import read_archive, write_archive
from torchpipes.errors import LoadError, TrainingError, listing
from torchpipes.runtime.description import Description, contradiction
from torchpipes.runtime.processes import of_first_process
from torchpipes.runtime.randomness import random_state, set_random_state
from torchpipes.training.identity import Identity, description_of, difference, identity_of

if TYPE_CHECKING:
    from torchpipes.training.context import Context

KIND, VERSION = "checkpoint", 1

_NAME = re.compile(r"epoch-(\d+)\.zip")
_COUNTERS = ("epoch", "global_step", "terminate")
_FIELDS = (
    *("identity", "seed", "counters", "records", "best", "network", "loss", "optimizer", "callbacks"),
    *("random", "batches"),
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
    try:
        return _read(found[-1]) if found else None
    except LoadError as error:
        if len(found) == 1:
            raise
        raise LoadError(f"{error} To resume from {found[-2].name}, move {found[-1].name} away.") from error


def _read(path: Path) -> dict[str, Any]:
    content = read_archive(path, KIND, VERSION)
    if lacking := [name for name in _FIELDS if not isinstance(content, dict) or name not in content]:
        raise LoadError(f"{path} is not a whole checkpoint: it lacks {listing(lacking)}.")
    return dict(content)


def is_of_first_release(checkpoint: Mapping[str, Any] | None) -> bool:
    """Whether version 0.1 began the fit. Its own checkpoints lack the field."""
    return checkpoint is not None and bool(checkpoint.get("began_in_first_release", True))


def write_checkpoint(ctx: Context, folder: Path, identity: Identity, description: Description) -> None:
    """Store the state at the end of an epoch."""
    content = {
        "identity": identity,
        "description": description,
        "began_in_first_release": is_of_first_release(ctx.plan.job.checkpoint),
        "seed": ctx.plan.job.seed,
        "counters": {name: getattr(ctx, name) for name in _COUNTERS},
        "out_of_patience": ctx.is_out_of_patience,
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
    found = difference(checkpoint["identity"], identity_of(ctx))
    found = found or contradiction(checkpoint.get("description", {}), description_of(ctx.plan.job))
    if ctx.plan.is_distributed:  # the first process wrote it, and the others' functions may read their own rank
        found = of_first_process(found)
    if found:
        raise LoadError(f"The checkpoint is of another fit: {found}.")
    if checkpoint["counters"]["epoch"] > ctx.total_epochs:
        raise LoadError(
            f"The checkpoint has {checkpoint['counters']['epoch']} epochs, more than epochs={ctx.total_epochs}, "
            "which is the total."
        )
    for name in _COUNTERS:
        setattr(ctx, name, checkpoint["counters"][name])
    ctx.records = list(checkpoint["records"])
    vars(ctx.best).update(checkpoint["best"])
    if checkpoint.get("out_of_patience"):  # which may be greater now
        ctx.terminate = ctx.is_out_of_patience
    if ctx.terminate and ctx.epoch < ctx.total_epochs:
        warnings.warn(f"The fit had stopped early, after epoch {ctx.epoch}, so it trains no further.", stacklevel=2)


def restore_state(ctx: Context, checkpoint: Mapping[str, Any]) -> None:
    """Take over the weights and all other state, in place of what the callbacks set up when they began."""
    checkpoint = copy.deepcopy(checkpoint)  # optimizers and callbacks change what they are given
    try:
        ctx.network.load_state_dict(checkpoint["network"])
        if isinstance(ctx.loss_fn, torch.nn.Module):
            ctx.loss_fn.load_state_dict(checkpoint["loss"])
        ctx.optimizer.load_state_dict(checkpoint["optimizer"])
    except (RuntimeError, TypeError, ValueError) as error:
        raise LoadError(f"The checkpoint is of another fit: {error}") from error
    for id, state in checkpoint["callbacks"].items():
        if state is not None and id in ctx.callbacks:
            ctx.callbacks[id].load_state_dict(state)
    ctx.batches.resume(ctx.epoch, checkpoint["batches"])
    set_random_state(checkpoint["random"], ctx.device)
