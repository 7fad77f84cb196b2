"""One layer of a network before it has weights: an op with its values and its shapes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchpipes.data.task import Task
from torchpipes.errors import GraphError, LoadError, ShapeError
from torchpipes.graph.pipeop import name_the_op
from torchpipes.params import ParamVals
from torchpipes.params.schema import format_values
from torchpipes.shapes import Shape, Shapes
from torchpipes.shapes.shape import symbols_in

if TYPE_CHECKING:
    from torchpipes.graph.torch_op import PipeOpTorch

_PATH_LENGTH = 8
_STAND_IN = 48  # for an unknown size; it has many divisors
_MAY_HOLD_WEIGHTS = (torch.nn.Module, torch.Tensor, np.ndarray, list, tuple, dict)


class Source(NamedTuple):
    """One output of a layer."""

    layer: Layer
    channel: str

    @property
    def shape(self) -> Shape:
        return self.layer.shapes_out[self.channel]

    @property
    def name(self) -> str:
        return f"{self.layer.id}.{self.channel}"


@dataclass(eq=False, slots=True, repr=False)
class Layer:
    """An op at its place in a network, or, without an op, one of the network's inputs."""

    id: str
    shapes_out: dict[str, Shape]
    op: PipeOpTorch | None = None
    param_vals: ParamVals = field(default_factory=lambda: ParamVals({}))
    sources: Sequence[Source] = ()
    shapes_in: Shapes = field(default_factory=lambda: Shapes((), ()))
    task: Task | None = None
    is_traced: bool = False
    needs_layout: bool = False
    precision: torch.dtype = torch.float32  # of the floats that come in, and so of the weights
    probes: dict[int, Any] = field(default_factory=dict)  # cached by weightless.probes_of

    @property
    def label(self) -> str:
        """The id, without the dot that keeps an input's id apart from the ops'."""
        return self.id.lstrip(".")

    def build(self) -> torch.nn.Module:
        """A module with fresh weights."""
        try:
            return self._make(self.shapes_in)
        except Exception as error:
            # torch hides the error that an unknown size raises.
            if not isinstance(error, LoadError) and self._builds_with_known_sizes():
                raise self.refusal("The module needs a size that is unknown here.") from error
            name_the_op(error, self.id)
            raise

    def call(self, module: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        """Run the module that `build` made on one tensor for each source."""
        assert self.op is not None
        return self.op._call_module(module, tensors, self.param_vals)

    def by_channel(self, result: Any) -> dict[str, torch.Tensor]:
        """What the module returned, checked to be one tensor for each output channel."""
        names = list(self.shapes_out)
        if len(names) == 1:
            tensors = [result]
        elif isinstance(result, Mapping):
            tensors = [result.get(name) for name in names]
        else:
            tensors = list(result) if isinstance(result, tuple | list) else []
        if len(tensors) != len(names) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            size = f" of {len(result)}" if isinstance(result, tuple | list | Mapping) else ""
            raise self.refusal(
                f"forward must return one tensor for each of the output channels {names}, got a "
                f"{type(result).__name__}{size}. {self.op and self.op._several_outputs}"
            )
        return dict(zip(names, tensors, strict=True))

    def refusal(self, reason: str) -> ShapeError:
        """A `ShapeError` that shows the op, its values, and the path of shapes that led to it."""
        lines = [f"{self.id}: {reason.removeprefix(f'{self.id}: ')}"]
        if self.param_vals:
            lines.append(f"  values: {format_values(self.param_vals)}")
        for channel, source in zip(self.shapes_in.keys(), self.sources, strict=True):
            lines.append(f"  {channel}: {_path_to(source)}")
        error = ShapeError("\n".join(lines))
        name_the_op(error, self.id)
        return error

    def _make(self, shapes_in: Shapes) -> torch.nn.Module:
        assert self.op is not None
        # Training changes a module or a tensor that was given as a value, so each network gets its own.
        values = vars(self.param_vals)
        copies = copy.deepcopy({name: one for name, one in values.items() if isinstance(one, _MAY_HOLD_WEIGHTS)})
        module = self.op._make_module(shapes_in, ParamVals(values | copies), self.task)
        if not isinstance(module, torch.nn.Module):
            raise GraphError(f"_make_module must return a torch.nn.Module, got {module!r}.")
        return module if self.precision == torch.float32 else module.to(self.precision)

    def _builds_with_known_sizes(self) -> bool:
        symbols = symbols_in(self.shapes_in)
        try:
            with torch.device("meta"):
                self._make(self.shapes_in.substitute(dict.fromkeys(symbols, _STAND_IN)))
        except Exception:
            return False
        return bool(symbols)


def precision_of(sources: Iterable[Source]) -> torch.dtype:
    """The dtype that the floats among these outputs promote to. A rule that states no dtype passes its input's on."""
    found = None
    for source in sources:
        dtype = source.shape.dtype or (None if source.layer.op is None else source.layer.precision)
        if dtype is not None and dtype.is_floating_point:
            found = torch.promote_types(found, dtype) if found else dtype
    return found or torch.float32


def upstream(layers: Iterable[Layer], is_done: Callable[[Layer], bool] = lambda layer: False) -> list[Layer]:
    """These layers and all that feed them, each after its sources. Stops at layers that are done."""
    ordered: dict[Layer, None] = {}
    pending = [(layer, False) for layer in reversed(list(layers))]
    while pending:
        layer, is_ready = pending.pop()
        if is_ready:
            ordered[layer] = None
        elif layer not in ordered and not is_done(layer):
            pending.append((layer, True))
            pending += [(source.layer, False) for source in reversed(layer.sources)]
    return list(ordered)


def _path_to(source: Source) -> str:
    steps = [source]
    while steps[-1].layer.sources and len(steps) <= _PATH_LENGTH:
        steps.append(steps[-1].layer.sources[-1])
    shown = [f"{step.layer.label} {step.shape}".strip() for step in reversed(steps[:_PATH_LENGTH])]
    return " -> ".join(["..."] * (len(steps) > _PATH_LENGTH) + shown)
