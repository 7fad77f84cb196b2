"""Selectors: functions from a task to the names of some of its features."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, get_args

import pydantic

from torchpipes.data.column import NUMBERS, Column, Kind
from torchpipes.data.frames import require_columns
from torchpipes.data.names import as_names
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, suggestion

SelectorLike = Callable[[Task], Iterable[str]] | Iterable[Hashable]


@dataclass(frozen=True)
class Selector:
    """Chooses features. Combine selectors with `|`, `&`, `-` and `~`.

    It is plain data, a rule's name and its arguments, so that it prints, compares and can be stored.
    """

    rule: str
    arguments: tuple[Any, ...] = ()

    def __call__(self, task: Task) -> list[str]:
        """The chosen names, in the task's order."""
        if self.rule in _COMBINATIONS:
            chosen = _COMBINATIONS[self.rule](set(task.columns), *(set(part(task)) for part in self.arguments))
            return [name for name in task.columns if name in chosen]
        if self.rule == "name":
            return _named(task, *self.arguments)
        test = _TESTS[self.rule]
        return [name for name, column in task.columns.items() if test(name, column, *self.arguments)]

    def __or__(self, other: SelectorLike) -> Selector:
        return selector_union(self, other)

    def __and__(self, other: SelectorLike) -> Selector:
        return selector_intersect(self, other)

    def __sub__(self, other: SelectorLike) -> Selector:
        return selector_setdiff(self, other)

    def __invert__(self) -> Selector:
        return selector_invert(self)

    def __repr__(self) -> str:
        return f"selector_{self.rule}({', '.join(map(repr, self.arguments))})"


def _named(task: Task, names: tuple[Hashable, ...], assert_present: bool) -> list[str]:
    available = task.columns
    wanted = dict.fromkeys(names if all(name in available for name in names) else as_names(names, available))
    if assert_present:
        require_columns(map(str, wanted), available, "feature")
    return [name for name in available if name in wanted]


def _sign_test(holds: Callable[[Any], Any]) -> Callable[[str, Column], bool]:
    return lambda _, column: column.kind in NUMBERS and bool(holds(column.present()).all())


_TESTS: dict[str, Callable[..., Any]] = {
    "all": lambda name, column: True,
    "none": lambda name, column: False,
    "type": lambda name, column, kinds: column.kind in kinds,
    "grep": lambda name, column, pattern: re.search(pattern, name),
    "missing": lambda name, column: column.is_missing().any(),
    "non_missing": lambda name, column: not column.is_missing().any(),
    "cardinality_greater_than": lambda name, column, n: column.is_categorical and len(column.levels) > n,
    "positive": _sign_test(lambda values: values > 0),
    "negative": _sign_test(lambda values: values < 0),
    "non_negative": _sign_test(lambda values: values >= 0),
    "non_positive": _sign_test(lambda values: values <= 0),
    "non_zero": _sign_test(lambda values: values != 0),
}
_COMBINATIONS: dict[str, Callable[..., set[str]]] = {
    "invert": lambda everything, chosen: everything - chosen,
    "union": lambda _, first, second: first | second,
    "intersect": lambda _, first, second: first & second,
    "setdiff": lambda _, first, second: first - second,
}


def as_selector(selector: SelectorLike) -> Callable[[Task], Iterable[str]]:
    """A selector, a function of the task, or names that must all be there."""
    if inspect.isfunction(selector) and selector.__module__ == __name__:
        raise ParamError(f"Call the selector, as in {selector.__name__}().")
    if callable(selector):
        return selector
    if not isinstance(selector, Iterable):
        raise ParamError(f"Expected a selector, a function of the task or column names, got {selector!r}.")
    return selector_name(selector, assert_present=True)


SelectorParam = Annotated[Callable[[Task], Iterable[str]], pydantic.BeforeValidator(as_selector)]


def selector_all() -> Selector:
    """Select every feature.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> task = tp.as_task_regr({"a": [1, 2], "b": [0, 1], "c": [-1, 0], "d": [-2, -1], "y": [3, 4]}, "y")
        >>> tp.selector_all()(task)
        ['a', 'b', 'c', 'd']
    """
    return Selector("all")


def selector_none() -> Selector:
    """Select no feature.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_none()(tp.tsk("penguins"))
        []
    """
    return Selector("none")


def selector_type(types: str | Iterable[str]) -> Selector:
    """Select the features of some types.

    Args:
        types: One or several of "numeric", "integer", "logical", "factor", "ordered", "date" and "lazy_tensor".

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_type("factor")(tp.tsk("penguins"))
        ['island', 'sex']
    """
    kinds = tuple(as_names(types))
    for kind in kinds:
        if kind not in get_args(Kind.__value__):
            raise ParamError(f"There is no feature type {kind!r}. {suggestion(kind, get_args(Kind.__value__))}")
    return Selector("type", (kinds,))


def selector_grep(pattern: str) -> Selector:
    """Select the features whose name matches a regular expression.

    Args:
        pattern: The expression, which may match anywhere in the name.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_grep("^bill")(tp.tsk("penguins"))
        ['bill_length_mm', 'bill_depth_mm']
    """
    try:
        return Selector("grep", (re.compile(pattern).pattern,))
    except re.error as error:
        raise ParamError(f"{pattern!r} is no regular expression: {error}.") from None


def selector_name(names: Iterable[Hashable], assert_present: bool = False) -> Selector:
    """Select features by name.

    Args:
        names: One or several names.
        assert_present: Raise if the task lacks one of them. By default, it is ignored.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_name(["year", "age"])(tp.tsk("penguins"))
        ['year']
    """
    # Only the task tells whether a tuple is one name or several.
    return Selector("name", (names if isinstance(names, tuple) else tuple(as_names(names)), assert_present))


def selector_missing() -> Selector:
    """Select the features that have a missing value.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_missing()(tp.tsk("penguins"))
        ['bill_length_mm', 'bill_depth_mm', 'flipper_length_mm', 'body_mass_g', 'sex']
    """
    return Selector("missing")


def selector_non_missing() -> Selector:
    """Select the features that have no missing value.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_non_missing()(tp.tsk("penguins"))
        ['island', 'year']
    """
    return Selector("non_missing")


def selector_cardinality_greater_than(n: int) -> Selector:
    """Select the categorical features that have many levels.

    Args:
        n: A feature needs more levels than this.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_cardinality_greater_than(2)(tp.tsk("penguins"))
        ['island']
    """
    return Selector("cardinality_greater_than", (n,))


def selector_positive() -> Selector:
    """Select the numeric features whose values are all above zero.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> task = tp.as_task_regr({"a": [1, 2], "b": [0, 1], "c": [-1, 0], "d": [-2, -1], "y": [3, 4]}, "y")
        >>> tp.selector_positive()(task)
        ['a']
    """
    return Selector("positive")


def selector_negative() -> Selector:
    """Select the numeric features whose values are all below zero.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> task = tp.as_task_regr({"a": [1, 2], "b": [0, 1], "c": [-1, 0], "d": [-2, -1], "y": [3, 4]}, "y")
        >>> tp.selector_negative()(task)
        ['d']
    """
    return Selector("negative")


def selector_non_negative() -> Selector:
    """Select the numeric features that have no value below zero.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> task = tp.as_task_regr({"a": [1, 2], "b": [0, 1], "c": [-1, 0], "d": [-2, -1], "y": [3, 4]}, "y")
        >>> tp.selector_non_negative()(task)
        ['a', 'b']
    """
    return Selector("non_negative")


def selector_non_positive() -> Selector:
    """Select the numeric features that have no value above zero.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> task = tp.as_task_regr({"a": [1, 2], "b": [0, 1], "c": [-1, 0], "d": [-2, -1], "y": [3, 4]}, "y")
        >>> tp.selector_non_positive()(task)
        ['c', 'd']
    """
    return Selector("non_positive")


def selector_non_zero() -> Selector:
    """Select the numeric features that have no zero.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> task = tp.as_task_regr({"a": [1, 2], "b": [0, 1], "c": [-1, 0], "d": [-2, -1], "y": [3, 4]}, "y")
        >>> tp.selector_non_zero()(task)
        ['a', 'd']
    """
    return Selector("non_zero")


def selector_invert(selector: SelectorLike) -> Selector:
    """Select the features that another selector does not, as `~selector` does.

    Args:
        selector: A selector, a function from a task to names, or a list of names.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_invert(tp.selector_missing())(tp.tsk("penguins"))
        ['island', 'year']
    """
    return Selector("invert", (as_selector(selector),))


def selector_union(first: SelectorLike, second: SelectorLike) -> Selector:
    """Select the features that either selector chooses, as `first | second` does.

    Args:
        first, second: Selectors, functions from a task to names, or lists of names.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_union(tp.selector_type("factor"), ["year"])(tp.tsk("penguins"))
        ['island', 'sex', 'year']
    """
    return Selector("union", (as_selector(first), as_selector(second)))


def selector_intersect(first: SelectorLike, second: SelectorLike) -> Selector:
    """Select the features that both selectors choose, as `first & second` does.

    Args:
        first, second: Selectors, functions from a task to names, or lists of names.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_intersect(tp.selector_type("factor"), tp.selector_missing())(tp.tsk("penguins"))
        ['sex']
    """
    return Selector("intersect", (as_selector(first), as_selector(second)))


def selector_setdiff(first: SelectorLike, second: SelectorLike) -> Selector:
    """Select the features that the first selector chooses and the second does not, as `first - second` does.

    Args:
        first, second: Selectors, functions from a task to names, or lists of names.

    Returns:
        A selector: a function from a task to feature names, as `affect_columns=` takes it.

    Example:
        >>> tp.selector_setdiff(tp.selector_type("factor"), ["sex"])(tp.tsk("penguins"))
        ['island']
    """
    return Selector("setdiff", (as_selector(first), as_selector(second)))
