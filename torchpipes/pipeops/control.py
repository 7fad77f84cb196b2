"""Ops that route whatever they are given."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

import pydantic

from torchpipes import params
from torchpipes.errors import GraphError
from torchpipes.graph.channel import MAX_CHANNELS, NO_OP, channel_names
from torchpipes.graph.pipeop import PipeOp
from torchpipes.registry.lookups import mlr_pipeops

Count = Annotated[int, pydantic.Field(ge=1, le=MAX_CHANNELS)]
CountOrAny = Annotated[int, pydantic.Field(ge=0, le=MAX_CHANNELS, description="0 takes any number of inputs.")]


def named_or_counted(stem: str, options: int | Sequence[str]) -> Sequence[str]:
    """Channels by their names or their number."""
    return channel_names(stem, options) if isinstance(options, int) else options


class _Router(PipeOp):
    def _train(self, inputs: list[Any]) -> list[Any]:
        return self._predict(inputs)


@mlr_pipeops.builtin
class Nop(_Router):
    """Passes its input on. It is the skip path of a residual unit, and adds no layer."""

    default_id = "nop"

    def _predict(self, inputs: list[Any]) -> list[Any]:
        return inputs


@mlr_pipeops.builtin
class Copy(_Router):
    """Passes its input to each of `outnum` outputs."""

    default_id = "copy"

    class Config(params.Params):
        outnum: Count

    @property
    def outname(self) -> Sequence[str]:
        return channel_names("output", self.config.outnum)

    def _predict(self, inputs: list[Any]) -> list[Any]:
        return inputs * len(self.output)


@cache
def _selection_params(choices: tuple[Any, ...]) -> type[params.Params]:
    selection: Any = (Literal[choices], choices[0])
    return pydantic.create_model("Params", __base__=params.Params, selection=selection)


@mlr_pipeops.builtin
class Branch(PipeOp):
    """Passes its input along one path, `selection`. The ops on the others are skipped, and build no layers.

    `options` are the paths' names, or their number; `selection` is then a position from 0.
    """

    default_id = "branch"

    class Config(params.Params):
        options: Count | Annotated[tuple[str, ...], pydantic.Field(min_length=1)]

    class Params(params.Params):
        selection: int | str = pydantic.Field(0, description="By default, the first option.")

    @property
    def outname(self) -> Sequence[str]:
        return named_or_counted("output", self.config.options)

    def _choices(self) -> tuple[Any, ...]:
        options = self.config.options
        return tuple(range(options)) if isinstance(options, int) else options

    def _schema(self) -> type[params.Params]:
        return _selection_params(self._choices())

    def _train(self, inputs: list[Any]) -> list[Any]:
        self.state = {"selection": self.param_vals.selection}
        return self._predict(inputs)

    def _predict(self, inputs: list[Any]) -> list[Any]:
        return [inputs[0] if choice == self.state["selection"] else NO_OP for choice in self._choices()]


@mlr_pipeops.builtin
class Unbranch(_Router):
    """Passes on the one input whose path a `branch` chose."""

    default_id = "unbranch"
    takes_inactive_inputs = True

    class Config(params.Params):
        options: CountOrAny | tuple[str, ...] = 0

    @property
    def inname(self) -> Sequence[str]:
        return named_or_counted("input", self.config.options)

    def _predict(self, inputs: list[Any]) -> list[Any]:
        active = [item for item in inputs if item is not NO_OP]
        if len(active) > 1:
            raise GraphError(f'{len(active)} inputs are active, where one must be. Start the paths with po("branch").')
        return active
