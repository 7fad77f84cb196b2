"""What has to be the same for one fit to continue another, in a form that holds from machine to machine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchpipes.data.arrays import Array
from torchpipes.data.lazy_input import LazyInput
from torchpipes.data.splits import at_most
from torchpipes.params import Configurable
from torchpipes.runtime.description import Description, Node, by_shape, describe
from torchpipes.training.job import Examples, Job
from torchpipes.training.streams import Reader

if TYPE_CHECKING:
    from torchpipes.training.context import Context

Identity = dict[str, str | torch.Tensor]

_SETTINGS = (
    *("shuffle", "drop_last", "sampler", "batch_sampler", "accumulate", "clip_norm", "clip_value"),
    *("measures_valid", "eval_freq", "min_delta", "restore_best_weights"),
)
_CELLS_AT_ONCE = 2**20
SAMPLED_ROWS, SAMPLED_DATASET_ROWS = 32, 1024
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def identity_of(ctx: Context) -> Identity:
    """The settings, the layers and the data of a fit. A cause comes before what it also changes."""
    job = ctx.plan.job
    parts = _steering_parts(job)
    values = {
        "seed": job.seed,
        "number of training rows": len(job.train),
        "number of validation rows": len(job.valid or ()),
        "batch_size": ctx.batches.batch_size,
        "scale_target": ctx.plan.decoder.scale is not None,
        **{name: ctx.settings[name] for name in _SETTINGS},
        "list of schedules": [one for one in job.callbacks if one.steers],
        **parts,
        **{f"{name}.{key}": value for name, part in parts.items() for key, value in part.param_vals.items()},
        **dict(_layers(ctx.network)),
        **dict(_layers(ctx.loss_fn, "(loss)") if isinstance(ctx.loss_fn, torch.nn.Module) else ()),
        **{f"shape of {name}": tuple(weight.shape) for name, weight in ctx.plan.parameters.items()},
        "number of weight tensors": len(ctx.plan.parameters),
    }
    data = {name: one for name, one in (("training data", job.train), ("validation data", job.valid)) if one}
    return {
        **{name: _described(value) for name, value in values.items()},
        **{
            f"checksum of {one.name!r} in the {name}": one.loader.checksum(one.ids(np.arange(len(examples))))
            for name, examples in data.items()
            for one in _streamed(examples)
        },
        **{name: _fingerprint(examples) for name, examples in data.items()},
    }


def description_of(job: Job) -> Description:
    """The wiring of the network, and the values and code of its ops and of all else that steers the fit."""
    ops = {op.id: op for op in job.wiring.values() if op is not None}
    given = [one for op in ops.values() for one in (*op.config.values(), *op.param_vals.values())]
    states = [one.state_dict(keep_vars=True) for one in given if isinstance(one, torch.nn.Module)]
    restored = {id(one) for state in states for one in state.values() if isinstance(one, torch.Tensor)}
    parts = {
        **{f"layer number {number}": Node(line) for number, line in enumerate(job.wiring, start=1)},
        **{f"op {id}": op for id, op in ops.items()},
        **_steering_parts(job),
        **{name: job.settings[name] for name in _SETTINGS},
    }
    return describe(parts, lambda value: by_shape(value) if id(value) in restored else None)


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


def _steering_parts(job: Job) -> dict[str, Configurable]:
    return {"loss": job.loss, "opt": job.optimizer, **{f"cb.{one.id}": one for one in job.callbacks if one.steers}}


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
    factors = _factors(len(examples))
    by_tensor = []
    for tensor in (*examples.inputs, *_of_reader(examples), examples.target, *weights):
        table = tensor.unsqueeze(-1).flatten(1)
        n_rows = 1 + _CELLS_AT_ONCE // (1 + table.shape[1])
        sums = torch.zeros(2, table.shape[1], dtype=torch.float64)
        for rows, row_factors in zip(table.split(n_rows), factors[: len(table)].split(n_rows), strict=True):
            values = rows.double().nan_to_num(0, 0, 0)
            sums += torch.stack([row_factors @ values, row_factors @ values.abs()])
        by_tensor.append(sums)
    return torch.cat(by_tensor, dim=1)


def _streamed(examples: Examples) -> list[LazyInput]:
    """The inputs that are read batch by batch, with their own sources and not what was kept of them."""
    lazy = examples.reader.lazy if examples.reader is not None else ()
    return [one for id, one in examples.task.inputs.items() if id in lazy and isinstance(one, LazyInput)]


def _of_reader(examples: Examples) -> Iterator[torch.Tensor]:
    """The table columns beside streamed ones, and some streamed rows, which show the steps.

    A dataset has no checksum. More of its rows stand for it, since reading all would take as long as an epoch.
    """
    if (reader := examples.reader) is None:
        return
    yield from (*reader.tensors.values(), *reader.beside.values())
    positions = at_most(SAMPLED_ROWS, len(reader))
    sample = reader.read(0, positions)
    if not all(map(torch.equal, sample, reader.read(0, positions))):
        return  # drawn from a generator that the seed does not reach, so no later fit could match them
    yield from sample
    if any(one.loader.source.is_opaque for one in _streamed(examples)):
        yield _sizes_of_rows(reader, at_most(SAMPLED_DATASET_ROWS, len(reader)))


def _sizes_of_rows(reader: Reader, positions: Array) -> torch.Tensor:
    """One line with the summed magnitudes of each row's values, weighted by their place."""
    sizes = []
    for start in range(0, len(positions), SAMPLED_ROWS):
        for tensor in reader.read(0, positions[start : start + SAMPLED_ROWS]):
            table = tensor.reshape(len(tensor), -1)
            sizes.append(table.double().abs_() @ _factors(table.shape[1]))
    return torch.cat(sizes).unsqueeze(0)


def _factors(count: int) -> torch.Tensor:
    return 1.5 + torch.arange(count, dtype=torch.float64).sin()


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
