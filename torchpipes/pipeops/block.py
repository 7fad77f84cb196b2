"""A graph that is repeated."""

from collections.abc import Callable, Mapping
from functools import reduce
from numbers import Integral
from typing import Annotated, Any

import pydantic

from torchpipes import params
from torchpipes.data.task import Task
from torchpipes.errors import GraphError, ParamError
from torchpipes.graph.channel import VARARG, Channel
from torchpipes.graph.descriptor import ModelDescriptor
from torchpipes.graph.graph import Graph, as_graph
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.wiring import End
from torchpipes.params.signature import named_arguments, signature_of
from torchpipes.registry.lookups import mlr_pipeops

_MAX_OPS = 1_000_000
_MAX_DEPTH = 32


@mlr_pipeops.builtin
class Block(PipeOp):
    """`n_blocks` copies of a graph in a row, each with its own weights.

    The inner parameters appear as `<inner id>.<name>`, and the copies' layers are
    `<id>.0.<inner id>`, `<id>.1.<inner id>`, and so on. With no copies, the input passes through.
    """

    default_id = "nn_block"

    class Config(params.Params):
        block: Annotated[Graph, pydantic.BeforeValidator(as_graph)] = pydantic.Field(
            description="An op, a graph or a list."
        )

    class Params(params.Params):
        n_blocks: Annotated[int, pydantic.Field(ge=0, le=_MAX_OPS)]
        trafo: Callable[..., Mapping[str, Any]] | None = pydantic.Field(
            None, description="`trafo(i, param_vals, param_set)` returns the inner values for copy `i`, from 0."
        )

    def part_names(self) -> list[str]:
        return [f"[{', '.join(self._inner.ids(sorted=True))}]"]

    @property
    def _inner(self) -> Graph:
        graph: Graph = self._parts[""]
        return graph

    def _make_parts(self) -> dict[str, Any]:
        inner = self.config.block
        self._depth: int = 1 + max((op._depth for op in inner.pipeops.values() if isinstance(op, Block)), default=0)
        if not len(inner) or self._depth > _MAX_DEPTH:
            raise GraphError(f"{self.id}: a block needs one op at least, and blocks nest {_MAX_DEPTH} deep at most.")
        return {"": inner.clone()}

    def _channels(self) -> tuple[tuple[Channel, ...], tuple[Channel, ...]]:
        def outer(ends: list[End], stem: str) -> tuple[Channel, ...]:
            only = VARARG if ends[0].channel.name == VARARG else stem
            return tuple(Channel(end.name if len(ends) > 1 else only, ModelDescriptor, Task) for end in ends)

        return outer(self._inner.input, "input"), outer(self._inner.output, "output")

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        n_blocks = self.param_vals.n_blocks
        if (n_ops := ops_in_copies(self, lambda op: not isinstance(op, Block))) > _MAX_OPS:
            raise GraphError(f"The copies would have {n_ops:,} ops; the limit is {_MAX_OPS:,}.")
        if not n_blocks:
            return self._passed_through(inputs)
        is_variadic = self.input[0].name == VARARG
        if n_blocks > 1 and len(self.output) not in (1, len(self.input)) and not is_variadic:
            raise GraphError(
                f"The {len(self.output)} outputs of one copy cannot feed the {len(self.input)} inputs of the next. "
                'End the inner graph with an op such as nn("merge_sum").'
            )
        items = inputs
        for number in range(n_blocks):
            items = self._copy(number).flow(items if len(items) > 1 else items[0], lambda op, given: op.train(given))
        return items

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [reduce(Task.join, inputs)] * len(self.output)

    def _copy(self, number: int) -> Graph:
        copy = self._inner.clone()
        if (trafo := self.param_vals.trafo) is not None:
            values = _call_trafo(trafo, i=number, param_vals=dict(copy.param_set.values), param_set=copy.param_set)
            if not isinstance(values, Mapping):
                raise ParamError(f"trafo must return a dict of the inner parameters' values, got {values!r}.")
            copy.param_set.set_values(values)
        for op in copy.pipeops.values():
            op.nest_under(f"{self.id}.{number}")
        return copy

    def _passed_through(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        if len(inputs) == len(self.output):
            return inputs
        if len({descriptor.sources for descriptor in inputs}) > 1:
            raise GraphError(
                f"With n_blocks=0, {len(inputs)} different inputs cannot become {len(self.output)} outputs."
            )
        return inputs[:1] * len(self.output)


def ops_in_copies(op: PipeOp, counts_as: Callable[[PipeOp], int]) -> int:
    """How many ops a block's copies have, at any depth, without making them. Any other op has none."""
    if not isinstance(op, Block):
        return 0
    given = op.param_set.values.get("n_blocks")
    n_blocks = int(given) if isinstance(given, Integral) else 1  # an inner block may get its count from trafo
    return n_blocks * sum(counts_as(one) + ops_in_copies(one, counts_as) for one in op._inner.pipeops.values())


def _call_trafo(trafo: Callable[..., Any], **offered: Any) -> Any:
    """Fill each argument by its name, or else, if it has no default, by its position."""
    declared = named_arguments(trafo)
    if not declared:
        return trafo(*offered.values())
    call = signature_of(trafo).bind_partial()
    for (name, argument), by_position in zip(declared.items(), offered.values(), strict=False):
        if name in offered or argument.default is argument.empty:
            call.arguments[name] = offered.get(name, by_position)
    return trafo(*call.args, **call.kwargs)
