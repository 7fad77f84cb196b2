"""The search space that a learner's tokens span."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from torchpipes.errors import ParamError
from torchpipes.graph.channel import NO_OP
from torchpipes.graph.graph import Graph
from torchpipes.graph.pipeop import PipeOp
from torchpipes.learners.learner import Learner
from torchpipes.params import Configurable
from torchpipes.params.tuning import TuneToken, tokens_in
from torchpipes.pipeops.block import Block
from torchpipes.pipeops.control import Branch

Codes = dict[str, Any]  # by parameter: a number, or the position of a level, so that any value can be stored
_MAX_GRID = 100_000


class SearchSpace:
    """A learner's tokens. A candidate has values only for those whose ops its branches and blocks use."""

    def __init__(self, learner: Learner) -> None:
        if not tokens_in(learner.param_set.values):
            learner = learner.clone(param_vals=learner.search_space())
        self.learner = learner
        slots = dict(learner._slots())
        self._slots = {name: slots[name] for name in tokens_in(learner.param_set.values)}
        every = {name: s.value.completed(s.owner._schema(), s.name, s.owner.id) for name, s in self._slots.items()}
        if not every:
            raise ParamError(f"{learner.id} has nothing to tune. Set a parameter to to_tune(...).")
        self.tokens: dict[str, TuneToken] = {name: token for name, token in every.items() if not token.internal}
        self._max_epochs = {name: token.upper for name, token in every.items() if token.internal}
        if self._max_epochs and not learner.picks_an_epoch:
            raise ParamError("Tuning epochs by early stopping needs one network with validate or patience set.")
        self.stops_early = bool(self._max_epochs) or learner.validates_on_test
        self.epochs_name = next((name for name in self.tokens if self._slots[name].name == "epochs"), "epochs")

    def draw(self, choose: Callable[[str], Any]) -> Codes:
        """A candidate. `choose` is asked for the code of each active parameter, those that steer the graph first."""
        codes: Codes = {}
        idle: set[Configurable] = set()

        def value_of(op: PipeOp, parameter: str) -> Any:
            for name in self.tokens:
                if self._slots[name][:2] == (op, parameter):
                    codes[name] = choose(name)
                    return self.values(codes)[name]
            return op.param_set.get_values().get(parameter)

        _find_idle(self.learner, value_of, idle)
        active = [name for name in self.tokens if self._slots[name].owner not in idle]
        return {name: codes[name] if name in codes else choose(name) for name in active}

    def grid(self, resolution: int) -> list[Codes]:
        """All distinct candidates with `resolution` values from each range."""
        axes = {name: _axis(token, resolution) for name, token in self.tokens.items()}
        found: list[Codes] = []
        starts: list[Codes] = [{}]

        def first_choice(chosen: Codes, name: str) -> Any:
            if name not in chosen:
                starts.extend({**chosen, name: code} for code in axes[name][1:])
                chosen[name] = axes[name][0]
            return chosen[name]

        while starts:
            found.append(self.draw(partial(first_choice, starts.pop())))
            if len(found) + len(starts) > _MAX_GRID:
                raise ParamError(f"The grid has over {_MAX_GRID:,} points. Lower resolution, or search at random.")
        return found

    def values(self, codes: Mapping[str, Any]) -> dict[str, Any]:
        """The parameter values that the codes stand for."""
        return {name: self.tokens[name].levels[c] if self.tokens[name].levels else c for name, c in codes.items()}

    def learner_with(self, values: Mapping[str, Any]) -> Learner:
        """A copy of the learner with these values, and without tokens."""
        learner, values = self.learner.clone(), {**self._max_epochs, **values}
        learner.param_set.set_values(values)
        for name in self.tokens.keys() - values.keys():
            del learner.param_set.values[name]
        return learner


def _find_idle(part: Any, value_of: Callable[[PipeOp, str], Any], idle: set[Configurable]) -> None:
    """Add the owners of parameters on paths that no branch takes, and in blocks without copies."""

    def visit(op: PipeOp, items: list[Any]) -> list[Any]:
        if all(item is NO_OP for item in items):
            idle.update(slot.owner for _, slot in op._slots())
            return [NO_OP] * len(op.output)
        if isinstance(op, Branch):
            selection = value_of(op, "selection")
            return [True if choice == selection else NO_OP for choice in op._choices()]
        if isinstance(op, Block) and value_of(op, "n_blocks") == 0:
            idle.update(slot.owner for _, slot in op._slots() if slot.owner is not op)
        else:
            _find_idle(op, value_of, idle)
        return [True] * len(op.output)

    if isinstance(part, Graph):
        part.flow(True, visit)
    else:
        for inner in part._parts.values():
            _find_idle(inner, value_of, idle)


def _axis(token: TuneToken, resolution: int) -> list[Any]:
    if token.levels:
        return list(range(len(token.levels)))
    spaced: Any = np.geomspace if token.logscale else np.linspace
    points = spaced(token.lower, token.upper, resolution).tolist()
    return list(dict.fromkeys(map(round, points) if token.is_integer else points))
