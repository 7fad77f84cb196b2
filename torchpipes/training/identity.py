"""What has to be the same for one fit to continue another, in a form that holds from machine to machine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from torchpipes.params import Configurable
from torchpipes.training.job import Examples

if TYPE_CHECKING:
    from torchpipes.training.context import Context

Identity = dict[str, str | torch.Tensor]

_SETTINGS = (
    *("shuffle", "drop_last", "sampler", "batch_sampler", "accumulate", "clip_norm", "clip_value"),
    *("measures_valid", "eval_freq", "min_delta", "restore_best_weights"),
)
_CELLS_AT_ONCE = 2**20
_SAMPLED_ROWS = 32
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def identity_of(ctx: Context) -> Identity:
    """The settings, the layers and the data of a fit. A cause comes before what it also changes."""
    job = ctx.job
    steering = {f"cb.{one.id}": one for one in job.callbacks if one.steers}
    parts = {"loss": job.loss, "opt": job.optimizer, **steering}
    values = {
        "seed": job.seed,
        "number of training rows": len(job.train),
        "number of validation rows": len(job.valid or ()),
        "batch_size": ctx.batches.batch_size,
        "scale_target": ctx.decoder.scale is not None,
        **{name: ctx.settings[name] for name in _SETTINGS},
        "list of schedules": list(steering.values()),
        **parts,
        **{f"{name}.{key}": value for name, part in parts.items() for key, value in part.param_vals.items()},
        **dict(_layers(ctx.network)),
        **dict(_layers(ctx.loss_fn, "(loss)") if isinstance(ctx.loss_fn, torch.nn.Module) else ()),
        **{f"shape of {name}": tuple(weight.shape) for name, weight in ctx.parameters.items()},
        "number of weight tensors": len(ctx.parameters),
    }
    data = {"training data": job.train, "validation data": job.valid}
    return {
        **{name: _described(value) for name, value in values.items()},
        **{name: _fingerprint(examples) for name, examples in data.items() if examples is not None},
    }


def difference(stored: Identity, present: Identity) -> str | None:
    """The first difference, if any. A later release may record more, which an older checkpoint cannot contradict."""
    for name, was in stored.items():
        now = present.get(name, "absent")
        if isinstance(was, torch.Tensor):
            if not (isinstance(now, torch.Tensor) and _agree(was, now)):
                return f"its {name}, or their preprocessing, differed"
        elif was != now:
            return f"its {name} was {was}, not {now}"
    return None


def _layers(network: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The kinds of torch's own layers, and settings such as a dropout's `p`."""
    for name, layer in network.named_modules(prefix=prefix):
        if type(layer).__module__.startswith("torch.nn.") and not any(True for _ in layer.children()):
            yield f"layer {name}", type(layer).__name__
            for key in getattr(layer, "__constants__", ()):
                if key != "inplace":
                    yield f"layer {name}.{key}", getattr(layer, key, None)


def _fingerprint(examples: Examples) -> torch.Tensor:
    """For each column, a sum that depends on each value and its row, and the sum of the magnitudes.

    A checksum would not do: on another processor, preprocessing may round the last digit the other way.
    """
    weights = [] if examples.task.weights is None else [torch.tensor(examples.task.weights)]
    factors = 1.5 + torch.arange(len(examples), dtype=torch.float64).sin()
    by_tensor = []
    for tensor in (*examples.inputs, *_sampled(examples), examples.target, *weights):
        table = tensor.unsqueeze(-1).flatten(1)
        n_rows = 1 + _CELLS_AT_ONCE // (1 + table.shape[1])
        sums = torch.zeros(2, table.shape[1], dtype=torch.float64)
        for rows, row_factors in zip(table.split(n_rows), factors[: len(table)].split(n_rows), strict=True):
            values = rows.double().nan_to_num(0, 0, 0)
            sums += torch.stack([row_factors @ values, row_factors @ values.abs()])
        by_tensor.append(sums)
    return torch.cat(by_tensor, dim=1)


def _sampled(examples: Examples) -> Iterator[torch.Tensor]:
    """Of streamed inputs, some rows stand for all, since reading the rest would take as long as an epoch."""
    if examples.reader is not None:
        yield from examples.reader.read(0, examples.reader.spread(_SAMPLED_ROWS))


def _agree(was: torch.Tensor, now: torch.Tensor) -> bool:
    return was.shape == now.shape and bool(((was - now).abs() <= _ROUNDING * was[1]).all())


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
