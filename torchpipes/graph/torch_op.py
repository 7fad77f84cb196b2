"""The base of the ops that are layers of a network."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch

from torchpipes.data.task import Task
from torchpipes.errors import Error, GraphError, ParamError, ShapeError
from torchpipes.graph.descriptor import ModelDescriptor, input_descriptors, joined
from torchpipes.graph.layer import Layer, Source, precision_of
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.tracing import trace_shapes
from torchpipes.graph.weightless import check_inputs
from torchpipes.origins import is_ours
from torchpipes.outputs.last_layer import Gives
from torchpipes.params import ParamVals
from torchpipes.shapes import Shape, ShapeLike, Shapes
from torchpipes.shapes.shape import is_single_shape, shapes_by_name, with_batch_of

ShapesOut = Sequence[ShapeLike] | Mapping[str, ShapeLike]


class PipeOpTorch(PipeOp):
    """Base of the ops that add a layer to a network. No data flows through such an op: it works on shapes.

    A subclass sets `default_id` and `module_generator`, declares `Params`, and overrides what it
    needs of `_shapes_out`, `_shape_dependent_params` and `_make_module`. Tensors go to the module's
    `forward` by position. Several outputs come back in order, or as a dict by channel.

    Attributes:
        input_dtypes: For each input in order, the dtypes that it accepts, or None for any.
        only_moves_data: The module only rearranges or copies values, so its output's strides can be predicted.
        needs_layout: The module fails on some memory layouts, so the layout is checked along with the shapes.
        gives: For a built-in layer, the range of its values, which matters where it ends a network.

    Example:
        >>> import torch
        >>> class Softmin(tp.PipeOpTorch):
        ...     default_id, module_generator = "nn_softmin", torch.nn.Softmin
        ...     class Params(tp.Params):
        ...         dim: int = -1
        >>> Softmin(dim=1).shapes_out((None, 4))
        {'output': (None, 4)}
    """

    module_generator: ClassVar[Callable[..., torch.nn.Module]]
    input_dtypes: ClassVar[Sequence[Collection[torch.dtype] | None]] = ()
    only_moves_data: ClassVar[bool] = False
    needs_layout: ClassVar[bool] = False
    gives: ClassVar[Gives] = "other"

    _several_outputs: ClassVar[str] = "Declare several outputs with out_channels= or outname."

    input_types = output_types = (ModelDescriptor, Task)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "shapes_out" in vars(cls):
            raise GraphError(
                f"{cls.__name__} overrides shapes_out, which no graph calls. "
                "The shape rule is _shapes_out(self, shapes_in, param_vals, task)."
            )

    def shapes_out(self, shapes_in: Any, task: Task | None = None) -> dict[str, Shape]:
        """The shape of each output channel, for one shape, a list of them, or a dict by channel."""
        names = [channel.name for channel in self.input]
        shapes = shapes_by_name(shapes_in, names)
        try:
            self.input_names(len(shapes))
        except GraphError:
            raise ShapeError(
                f"{self.id} takes one shape for each of its channels {names}, got {len(shapes)}."
            ) from None
        starts = input_descriptors([""] * len(shapes), shapes, task)
        return self._layer([start.source for start in starts], task).shapes_out

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: Task | None) -> ShapesOut:
        """One shape for each output channel. By default, they are traced on meta tensors, which have no data."""
        return NotImplemented  # type: ignore[no-any-return]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: Task | None) -> Mapping[str, Any]:
        """All arguments of `module_generator`. By default, the parameters."""
        return param_vals

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: Task | None) -> torch.nn.Module:
        """A new module. It is called once `_shapes_out` has accepted the shapes."""
        if not hasattr(self, "module_generator"):
            raise GraphError(f"{type(self).__name__} must set module_generator, or override _make_module.")
        return type(self).module_generator(**self._shape_dependent_params(shapes_in, param_vals, task))

    def _call_module(self, module: Callable[..., Any], inputs: Sequence[Any], param_vals: ParamVals) -> Any:
        """How the network calls the module. Override it to pass keywords or to pick from the result.

        It is recorded once, on placeholders, so it must not branch on the tensors.
        """
        return module(*inputs)

    def _gives(self, of_inputs: Sequence[Gives | None], param_vals: ParamVals) -> Gives | None:
        """The range of its values, given those of its inputs. None where only a trial pass can tell."""
        return None if not is_ours(self) else of_inputs[0] if self.only_moves_data else self.gives

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        union = joined(inputs)
        layer = self._layer([descriptor.source for descriptor in inputs], union.task)
        self.state = layer.shapes_out
        return [union.at(Source(layer, channel)) for channel in layer.shapes_out]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [reduce(Task.join, inputs)] * len(self.output)

    def _layer(self, sources: list[Source], task: Task | None) -> Layer:
        shapes_in = Shapes(self.input_names(len(sources)), [source.shape for source in sources])
        no_shapes_yet = dict.fromkeys((channel.name for channel in self.output), Shape(()))
        layer = Layer(self.id, no_shapes_yet, self, self.param_vals, sources, shapes_in, task)
        layer.needs_layout, layer.precision = self.needs_layout, precision_of(sources)
        try:
            shapes = self._shapes_out(shapes_in, layer.param_vals, task)
            layer.is_traced = shapes is NotImplemented
            declared = _by_channel(trace_shapes(layer) if layer.is_traced else shapes, list(no_shapes_yet))
            layer.shapes_out = {channel: with_batch_of(shapes_in, shape) for channel, shape in declared.items()}
            check_inputs(layer)
        except Exception as error:
            if hasattr(error, "op_id") or isinstance(error, ParamError):
                raise
            reason = str(error) if isinstance(error, Error) else f"{type(error).__name__} in the shape rule: {error}"
            raise layer.refusal(reason) from (error.__cause__ if isinstance(error, Error) else error)
        return layer


def _by_channel(shapes: Any, channels: list[str]) -> dict[str, Shape]:
    if isinstance(shapes, Mapping):
        listed = [shapes[name] for name in channels] if set(shapes) == set(channels) else []
    else:
        listed = [shapes] if is_single_shape(shapes) else list(shapes) if isinstance(shapes, Sequence) else []
    if len(listed) != len(channels):
        raise ShapeError(f"The shape rule must return one shape for each of the channels {channels}, got {shapes!r}.")
    return {
        name: shape if isinstance(shape, Shape) else Shape(shape) for name, shape in zip(channels, listed, strict=True)
    }
