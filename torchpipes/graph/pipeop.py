"""The base of all ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torchpipes import params
from torchpipes.errors import Error, GraphError, ParamError
from torchpipes.graph.channel import NO_OP, VARARG, Channel, type_fix, type_name
from torchpipes.graph.ids import valid_id
from torchpipes.params.schema import format_values, short_repr
from torchpipes.shapes.shape import Shape, shapes_by_name

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from torchpipes.data.task import Task
    from torchpipes.figures import Figure
    from torchpipes.graph.graph import Graph, GraphLike
    from torchpipes.graph.summary import Summary


class Chainable:
    """Provides `>>`. It copies both sides, so they stay unchanged, and later edits to them do not affect the result."""

    def __rshift__(self, other: GraphLike) -> Graph:
        from torchpipes.graph.graph import chain_graphs

        return chain_graphs([self, other])

    def __rrshift__(self, other: GraphLike) -> Graph:
        from torchpipes.graph.graph import chain_graphs

        return chain_graphs([other, self])


class PipeOp(params.Configurable, Chainable):
    """One step of a graph, which learns a `state` in training and applies it in prediction.

    A subclass defines `_train` and `_predict`. Each maps a list with one item for each input edge to a list with
    one item for each output channel. `inname` and `outname` name the channels, and may be properties that read
    `self.config`. `input_types` and `output_types` are the classes that pass in training and in prediction.

    Args:
        args: The constructor arguments that the nested class `Config` declares, in order.
        kwargs: Constructor arguments, the parameters that the nested class `Params` declares, `id`, and
            `param_vals`, a dict of parameter values.

    Example:
        >>> class FirstRows(tp.PipeOp):
        ...     def _train(self, inputs):
        ...         return [inputs[0].filter(range(100))]
        ...     def _predict(self, inputs):
        ...         return inputs
        >>> FirstRows().train([tp.tsk("penguins")])[0].nrow
        100
    """

    input_types: ClassVar[tuple[type, type]] = (object, object)
    output_types: ClassVar[tuple[type, type]] = (object, object)
    takes_inactive_inputs: ClassVar[bool] = False

    if TYPE_CHECKING:  # a subclass may set an attribute or define a property

        @property
        def inname(self) -> Sequence[str]: ...
        @property
        def outname(self) -> Sequence[str]: ...

    else:
        inname, outname = ("input",), ("output",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.state: Any = None
        super().__init__(*args, **kwargs)
        # Channels are computed on a copy that raises on access to a parameter, as those may change later.
        blind = self.clone()
        blind._checked = blind._values = _NoParams({})  # type: ignore[assignment]
        self.input, self.output = blind._channels()
        for channels in (self.input, self.output):
            names = [channel.name for channel in channels]
            if not names or len(set(names)) < len(names) or not all(name and isinstance(name, str) for name in names):
                raise GraphError(f"{self.id}: channels need distinct names, and one at least, got {names}.")
            if VARARG in names and (len(names) > 1 or channels is self.output):
                raise GraphError(f"{self.id}: {VARARG!r} can only be the one input channel, got {names}.")

    @property
    def is_trained(self) -> bool:
        return self.state is not None

    def train(self, inputs: Any) -> list[Any]:
        """Train on a list with one item an input channel. Returns one item an output channel."""
        self.state = None
        outputs = self._run("train", self._train, inputs)
        if self.state is None:
            self.state = {}
        return outputs

    def predict(self, inputs: Any) -> list[Any]:
        """Apply what was learned to a list with one item an input channel."""
        if self.state is None:
            raise GraphError(f"{self.id} must be trained before it can predict.")
        return self._run("predict", self._predict, inputs)

    def shapes_out(self, shapes_in: Any, task: Task | None = None) -> dict[str, Shape]:
        """The shape of each output channel, for one shape an input channel, or one for all."""
        if isinstance(shapes_in, Mapping):
            shapes_in = shapes_by_name(shapes_in, [channel.name for channel in self.input])
        by_name = (self >> None).shapes_out(shapes_in, task)
        return {name.removeprefix(f"{self.id}."): shape for name, shape in by_name.items()}

    def to_module(self, shapes_in: Any = None, task: Task | None = None) -> torch.fx.GraphModule:
        """`Graph.to_module` for a graph of this op alone."""
        return (self >> None).to_module(shapes_in, task)

    def summary(self, shapes_in: Any = None, task: Task | None = None) -> Summary:
        """`Graph.summary` for a graph of this op alone."""
        return (self >> None).summary(shapes_in, task)

    def plot(
        self, shapes_in: Any = None, task: Task | None = None, *, path: str | Path | None = None, unroll: bool = False
    ) -> Figure:
        """`Graph.plot` for a graph of this op alone."""
        return (self >> None).plot(shapes_in, task, path=path, unroll=unroll)

    def part_names(self) -> list[str]:
        """What the op holds, such as a loss or a block's ops, for printing."""
        return [f"{name}={short_repr(value)}" for name, value in self.config.items() if value]

    def nest_under(self, path: str) -> None:
        """Make the id a path, as that of an op in a block: `block.0.linear`."""
        self._id = f"{path}.{self._id}"

    def __repr__(self) -> str:
        lines = [
            f"PipeOp <{self.id}> ({'trained' if self.is_trained else 'not trained'})",
            *([f"holds: {', '.join(self.part_names())}"] if self.part_names() else []),
            f"values: {format_values(self.param_set.values) or '(none set)'}",
            f"Input channels <name [train type, predict type]>:\n  {', '.join(map(str, self.input))}",
            f"Output channels <name [train type, predict type]>:\n  {', '.join(map(str, self.output))}",
        ]
        return "\n".join(lines)

    def _train(self, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define _train.")

    def _predict(self, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define _predict.")

    def _channels(self) -> tuple[tuple[Channel, ...], tuple[Channel, ...]]:
        """The input and the output channels. Override it if their types differ by channel."""

        def typed(names: Sequence[str], types: tuple[type, type]) -> tuple[Channel, ...]:
            return tuple(Channel(name, *types) for name in ([names] if isinstance(names, str) else names))

        return typed(self.inname, self.input_types), typed(self.outname, self.output_types)

    def _valid_id(self, id: str) -> str:
        return valid_id(id)

    def input_names(self, count: int) -> list[str]:
        """A name for each of `count` input edges. Raises if the op takes another number."""
        if self.input[0].name == VARARG and count:
            return [f"input{number}" for number in range(1, count + 1)]
        names = [channel.name for channel in self.input]
        if count != len(names):
            raise GraphError(f"{self.id} takes one input for each of its channels {names}, got {count}.")
        return names

    def _run(self, phase: str, method: Callable[[list[Any]], list[Any]], inputs: Any) -> list[Any]:
        inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        names = self.input_names(len(inputs))
        inactive = [item is NO_OP for item in inputs]
        if all(inactive):
            return [NO_OP] * len(self.output)
        if any(inactive) and not self.takes_inactive_inputs:
            raise GraphError(f'{self.id} is fed by a path that a branch did not choose. Join them with po("unbranch").')
        for position, item in enumerate(inputs):
            wanted = getattr(self.input[min(position, len(self.input) - 1)], phase)
            if item is not NO_OP and not isinstance(item, wanted):
                raise GraphError(
                    f"{self.id}: the channel {names[position]!r} takes a {type_name(wanted)}, got a "
                    f"{type(item).__name__}. Is it connected?{type_fix(type(item), wanted)}"
                )
        try:
            outputs = method(inputs)
        except Exception as error:
            name_the_op(error, self.id)
            raise
        if not isinstance(outputs, list | tuple) or len(outputs) != len(self.output):
            raise GraphError(f"{self.id}: _{phase} must return a list with one item an output channel.")
        return list(outputs)


def name_the_op(error: Exception, id: str) -> None:
    """Say in which op an error arose: in the message of a torchpipes error, and in a note on any other."""
    if hasattr(error, "op_id"):
        return
    error.op_id = id  # type: ignore[attr-defined]
    if not isinstance(error, Error):
        error.add_note(f"This happened in the op {id!r}.")
    elif not str(error).startswith(f"{id}:"):
        error.args = (f"{id}: {error}",)


class _NoParams(params.ParamVals):
    def __getattr__(self, name: str) -> Any:
        raise ParamError(f"Channels may depend on Config, but not on the parameter {name!r}, which can change.")

    __getitem__ = __getattr__
