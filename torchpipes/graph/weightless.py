"""Dtypes and memory layouts, found by running layers on meta tensors, which have no data.

This is slow, so it runs only for a summary, and for the layers before an op whose input may not suit it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from torchpipes.errors import ShapeError, ignoring_warnings
from torchpipes.graph.layer import Layer, Source, upstream
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.randomness import seeded
from torchpipes.shapes import Dim, Shape
from torchpipes.shapes.dim import BatchSymbol, substitute
from torchpipes.shapes.shape import symbols_in

META = torch.device("meta")
FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INDICES = frozenset({torch.int32, torch.int64})
NUMBERS = FLOATS | INDICES | {torch.uint8, torch.int8, torch.int16}

_GUESSES = (torch.float32, torch.int64, torch.bool)
_MAX_GUESSES = 27
_STAND_INS = (48, 240, 1920, 30720)
_is_rehearsal = ContextVar("is_rehearsal", default=False)


class Probe(NamedTuple):
    """A meta tensor that stands for a layer's output, and whether its dtype and layout are certain."""

    tensor: torch.Tensor
    knows_dtype: bool
    knows_layout: bool
    is_view: bool | None = None


@contextmanager
def rehearsal(*code: object) -> Iterator[None]:
    """Context for a trial pass: it restores the random state and hides warnings. `code` is what the pass will run."""
    token = _is_rehearsal.set(True)
    try:
        with torch_defaults(), seeded(0, borrowing=needed_by(*code)), ignoring_warnings():
            yield
    finally:
        _is_rehearsal.reset(token)


def only_looks() -> bool:
    """Whether pretrained weights can be skipped: the module is built for a trial pass, or to load saved weights."""
    return _is_rehearsal.get() or torch.get_default_device() == META


def dtype_guesses(dtypes: Iterable[torch.dtype | None]) -> Iterator[tuple[torch.dtype, ...]]:
    """Ways to fill in the dtypes that are not stated, the likeliest first."""
    choices = [_GUESSES if dtype is None else (dtype,) for dtype in dtypes]
    return itertools.islice(itertools.product(*choices), _MAX_GUESSES)


def is_dtype_determined(
    stated: Sequence[torch.dtype | None],
    found: torch.dtype,
    dtype_under: Callable[[tuple[torch.dtype, ...]], torch.dtype | None],
    also: Sequence[torch.dtype] = (),
) -> bool:
    """Whether an output has the dtype `found` under every guess of the unstated input dtypes.

    `dtype_under` returns None for a guess that the module rejects, which is ignored.
    """
    uniform = [tuple(dtype or guess for dtype in stated) for guess in (torch.int64, *also, torch.bool)]
    guesses = dict.fromkeys([*uniform, *dtype_guesses(stated)])
    return None not in stated or all(dtype_under(guess) in (found, None) for guess in guesses)


def stand_in_for(shapes: Sequence[Shape]) -> int:
    """A value for the unknowns under which no unknown size shrinks to 1, where layouts are ambiguous."""
    dims = Shape(size for shape in shapes for size in shape if isinstance(size, Dim))
    return next((value for value in _STAND_INS if min(_concrete(dims, value), default=2) > 1), _STAND_INS[0])


def probes_of(sources: Sequence[Source], stand_in: int) -> list[Probe]:
    """A probe for each of these outputs, with the unknown sizes set to `stand_in`."""
    layers = upstream((source.layer for source in sources), lambda layer: stand_in in layer.probes)
    with rehearsal(*(layer.op for layer in layers)), META, torch.no_grad():
        for layer in layers:
            layer.probes[stand_in] = _probe(layer, stand_in)
    return [source.layer.probes[stand_in][source.channel] for source in sources]


def module_for_counting(layer: Layer, stand_in: int) -> torch.nn.Module:
    """The layer's module, on the meta device if possible, and with its lazy parameters initialized."""
    with rehearsal(layer.op):
        try:
            with META:
                module = layer.build()
                if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                    _attempt(layer, module, [probe.tensor for probe in probes_of(layer.sources, stand_in)])
        except (RuntimeError, TypeError):  # its constructor looks at the values of its own weights
            return layer.build()
    return module


def check_inputs(layer: Layer) -> None:
    """Raise if an input is certain to have a dtype or a layout that the layer cannot take."""
    assert layer.op is not None
    for channel, source, allowed in zip(layer.shapes_in.keys(), layer.sources, layer.op.input_dtypes, strict=False):
        if allowed is None or (source.shape.dtype or torch.float32) in allowed:
            continue
        [probe] = probes_of([source], stand_in_for([source.shape]))
        if probe.knows_dtype and probe.tensor.dtype not in allowed:
            wanted = torch.float32 if torch.float32 in allowed else torch.int64
            raise ShapeError(
                f"The channel {channel!r} takes {'floats' if wanted.is_floating_point else 'integers'} "
                f'({wanted}), got {probe.tensor.dtype}. Category codes come from po("torch_ingress_categ") and go '
                f'into an embedding or a tokenizer; nn("cast", dtype={wanted}) converts.'
            )
    if layer.needs_layout:
        _check_layout(layer)


def _check_layout(layer: Layer) -> None:
    stand_in = stand_in_for([*layer.shapes_in, *layer.shapes_out.values()])
    probes = probes_of(layer.sources, stand_in)
    tensors = [probe.tensor for probe in probes]
    if all(tensor.is_contiguous() for tensor in tensors) or not all(probe.knows_layout for probe in probes):
        return
    with rehearsal(layer.op), META:
        module = layer.build()
        if not _attempt(layer, module, tensors) and _attempt(layer, module, [one.contiguous() for one in tensors]):
            raise ShapeError(
                "The input is not contiguous in memory, and this op cannot take its layout. "
                'Put nn("contiguous") before it, or use nn("reshape"), which copies where it must.'
            )


def _concrete(shape: Shape, stand_in: int) -> list[int]:
    values = {s: stand_in // 4 if isinstance(s, BatchSymbol) else stand_in for s in symbols_in([shape])}
    return [int(substitute(size, values)) for size in shape]


def _probe(layer: Layer, stand_in: int) -> dict[str, Probe]:
    declared = {channel: _concrete(shape, stand_in) for channel, shape in layer.shapes_out.items()}
    inputs = [source.layer.probes[stand_in][source.channel] for source in layer.sources]
    module, outputs = _run(layer, inputs)
    probes = {}
    for channel, shape in layer.shapes_out.items():
        tensor = outputs.get(channel)
        if tensor is not None and module is not None and list(tensor.shape) == declared[channel]:
            probes[channel] = _assessed(layer, module, inputs, channel, tensor)
        else:  # an input of the network, or a layer that needs real data or other sizes
            fresh = torch.empty([max(size, 0) for size in declared[channel]], dtype=shape.dtype or torch.float32)
            probes[channel] = Probe(fresh, shape.dtype is not None and layer.op is None, layer.op is None)
    return probes


def _run(layer: Layer, inputs: list[Probe]) -> tuple[torch.nn.Module | None, dict[str, torch.Tensor]]:
    if layer.op is None:
        return None, {}
    try:
        module = layer.build()
    except Exception:
        return None, {}
    for dtypes in dtype_guesses(probe.tensor.dtype if probe.knows_dtype else None for probe in inputs):
        tensors = [probe.tensor.to(dtype) for probe, dtype in zip(inputs, dtypes, strict=True)]
        if outputs := _attempt(layer, module, tensors):
            return module, outputs
    return None, {}


def _attempt(layer: Layer, module: torch.nn.Module, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    try:
        return layer.by_channel(layer.call(module, tensors))
    except Exception:
        return {}


def _assessed(layer: Layer, module: torch.nn.Module, inputs: list[Probe], channel: str, tensor: torch.Tensor) -> Probe:
    """The probe for one output of a meta pass, with whether its dtype and layout can be relied on."""

    def dtype_under(dtypes: Sequence[torch.dtype]) -> torch.dtype | None:
        outputs = _attempt(layer, module, [probe.tensor.to(dtype) for probe, dtype in zip(inputs, dtypes, strict=True)])
        return outputs[channel].dtype if outputs else None

    assert layer.op is not None
    is_view = any(tensor.untyped_storage() is probe.tensor.untyped_storage() for probe in inputs)
    has_weights = any(True for _ in module.parameters())
    stated = any(shape.dtype == tensor.dtype for shape in layer.shapes_out.values())
    given = [probe.tensor.dtype if probe.knows_dtype else None for probe in inputs]
    knows_dtype = stated or (has_weights and tensor.is_floating_point())
    knows_dtype = knows_dtype or is_dtype_determined(given, tensor.dtype, dtype_under)
    # Meta tensors misreport the strides that a computation on a non-contiguous input gives.
    is_foreseeable = is_view or layer.op.only_moves_data or all(_is_row_major(probe.tensor) for probe in inputs)
    knows_layout = is_foreseeable and all(probe.knows_layout for probe in inputs)
    if layer.op.only_moves_data and not knows_layout:  # whether it copies then depends on the input's layout
        return Probe(tensor, knows_dtype, not tensor.storage_offset() and _always_copies(layer, module, inputs))
    return Probe(tensor, knows_dtype, knows_layout, is_view)


def _is_row_major(tensor: torch.Tensor) -> bool:
    """Stricter than `is_contiguous`, which ignores the strides of axes of size 1. A convolution does not."""
    return tensor.stride() == tensor.new_empty(tensor.shape).stride()


def _always_copies(layer: Layer, module: torch.nn.Module, inputs: list[Probe]) -> bool:
    """Whether the outputs are contiguous even for strided inputs, which shows that the layer always copies."""
    gapped = [probe.tensor.new_empty((*probe.tensor.shape, 2))[..., 0] for probe in inputs]
    outputs = _attempt(layer, module, gapped)
    return bool(outputs) and all(output.is_contiguous() for output in outputs.values())
