"""Training some weights first, and others from a later epoch or step on."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.errors import ParamError, suggestion
from torchpipes.registry.lookups import mlr3torch_callbacks
from torchpipes.training.callback import TorchCallback

WeightSelector = Callable[[Sequence[str]], Iterable[str]]


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if re.search(pattern, name)]


def _named(wanted: Sequence[str], assert_present: bool, names: Sequence[str]) -> list[str]:
    found = {one: _matching(rf"^{re.escape(one)}(\.|$)", names) for one in wanted}
    for one, matches in found.items():
        if assert_present and not matches:
            raise ParamError(f"The network has no weight or layer {one!r}. {suggestion(one, names)}")
    return [name for matches in found.values() for name in matches]


def _others(selector: WeightSelector, names: Sequence[str]) -> list[str]:
    chosen = set(selector(names))
    return [name for name in names if name not in chosen]


@dataclass(frozen=True)
class WeightRule:
    """A selector as plain data, so that it prints, compares and can be stored."""

    rule: str
    arguments: tuple[Any, ...]

    def __call__(self, names: Sequence[str]) -> list[str]:
        return _RULES[self.rule](*self.arguments, names)

    def __repr__(self) -> str:
        return f"select_{self.rule}({', '.join(map(repr, self.arguments))})"


_RULES: dict[str, Callable[..., list[str]]] = {"grep": _matching, "name": _named, "invert": _others}


def select_all() -> WeightSelector:
    """Every weight.

    Returns:
        A selector of weights, for `t_clbk("unfreeze")`.

    Example:
        >>> tp.select_all()(["linear.weight", "head.weight", "head.bias"])
        ['linear.weight', 'head.weight', 'head.bias']
    """
    return select_grep("")


def select_none() -> WeightSelector:
    """No weight.

    Returns:
        A selector of weights, for `t_clbk("unfreeze")`.

    Example:
        >>> tp.select_none()(["linear.weight", "head.weight", "head.bias"])
        []
    """
    return select_name([])


def select_grep(pattern: str) -> WeightSelector:
    """The weights whose name has a match of a regular expression.

    Args:
        pattern: It may match any part of the name.

    Returns:
        A selector of weights, for `t_clbk("unfreeze")`.

    Example:
        >>> tp.select_grep("bias$")(["linear.weight", "head.weight", "head.bias"])
        ['head.bias']
    """
    return WeightRule("grep", (pattern,))


def select_name(names: str | Iterable[str], assert_present: bool = True) -> WeightSelector:
    """The weights of these names, such as `head.bias`, or of these layers, such as `head`.

    Args:
        names: One or several.
        assert_present: Raise for a name that the network lacks.

    Returns:
        A selector of weights, for `t_clbk("unfreeze")`.

    Example:
        >>> tp.select_name("head")(["linear.weight", "head.weight", "head.bias"])
        ['head.weight', 'head.bias']
    """
    return WeightRule("name", ((names,) if isinstance(names, str) else tuple(names), assert_present))


def select_invert(selector: WeightSelector | str | Iterable[str]) -> WeightSelector:
    """The weights that `selector` leaves.

    Args:
        selector: A selector, or names as for `select_name`.

    Returns:
        A selector of weights, for `t_clbk("unfreeze")`.

    Example:
        >>> tp.select_invert("head")(["linear.weight", "head.weight", "head.bias"])
        ['linear.weight']
    """
    return WeightRule("invert", (_as_selector(selector),))


def _as_selector(selector: Any) -> WeightSelector:
    return selector if callable(selector) else select_name(selector)


_Weights = Annotated[WeightSelector, pydantic.BeforeValidator(_as_selector)]


class _Thaw(params.Params):
    weights: _Weights
    epoch: PositiveInt | None = None
    batch: PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _one_moment(self) -> Any:
        if (self.epoch is None) == (self.batch is None):
            raise ValueError('each entry needs "weights", and one of "epoch" and "batch"')
        return self


@mlr3torch_callbacks.builtin
class Unfreeze(TorchCallback):
    """Trains only `starting_weights` at first, and others from the start of a given epoch or step."""

    default_id = "unfreeze"
    steers = True

    class Params(params.Params):
        starting_weights: _Weights = Field(description="A selector such as `select_grep(...)`, or names of layers.")
        unfreeze: tuple[_Thaw, ...] = Field((), description='Dicts such as `{"weights": "stem", "epoch": 3}`.')

    def on_begin(self) -> None:
        self._weights = dict(self.ctx.network.named_parameters())
        names = list(self._weights)
        self._pending = [(thaw, list(thaw.weights(names))) for thaw in self.param_vals.unfreeze]
        starting = set(self.param_vals.starting_weights(names))
        for name, weight in self._weights.items():
            weight.requires_grad_(name in starting)

    def on_batch_begin(self) -> None:
        for thaw, names in list(self._pending):
            if self.ctx.epoch >= thaw.epoch if thaw.batch is None else self.ctx.global_step >= thaw.batch:
                self._pending.remove((thaw, names))
                for name in names:
                    self._weights[name].requires_grad_()
