"""The exceptions, helpers for their messages, and a way to silence other libraries' warnings."""

import difflib
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import Any

_is_preset = ContextVar("is_preset", default=False)


class Error(Exception):
    """Base of every exception that torchpipes raises on purpose.

    Example:
        >>> try:
        ...     tp.nn("linear", out_features=0)
        ... except tp.Error as error:
        ...     print(type(error).__name__)
        ParamError
    """


class ShapeError(Error, ValueError):
    """A tensor's shape, dtype or memory layout does not fit an op.

    Example:
        >>> try:
        ...     tp.nn("conv2d", out_channels=8, kernel_size=3).shapes_out((None, 4))
        ... except tp.ShapeError as error:
        ...     print(error)
        conv2d: The input must have 4 axes, the batch included, got 2 in (None, 4).
          values: out_channels=8, kernel_size=3, stride=1, dilation=1, groups=1, bias=True, padding=0,
        padding_mode='zeros'
          input: (None, 4)
    """


class ParamError(Error, ValueError):
    """A parameter is unknown, missing or has an invalid value.

    Example:
        >>> try:
        ...     tp.nn("dropout", p=2)
        ... except tp.ParamError as error:
        ...     print(error)
        nn_dropout: p=2 is invalid: input should be less than or equal to 1.
    """


class GraphError(Error, ValueError):
    """Ops are named or connected in a way that cannot run.

    Example:
        >>> try:
        ...     tp.nn("relu", id="a") >> tp.nn("tanh", id="a")
        ... except tp.GraphError as error:
        ...     print(error)
        Two ops have the id 'a'. Give one another id=, or leave id= out to have them numbered.
    """


class DataError(Error, ValueError):
    """A table cannot be used as it is.

    Example:
        >>> try:
        ...     tp.as_task_classif({"x": [1, 2], "y": ["a", "a"]}, "y")
        ... except tp.DataError as error:
        ...     print(error)
        The target 'y' has only the class 'a'; at least two are needed.
    """


class TrainingError(Error, RuntimeError):
    """Training failed, or its result was asked for before it ran.

    Example:
        >>> try:
        ...     tp.lrn("classif.mlp").predict(tp.tsk("penguins"))
        ... except tp.TrainingError as error:
        ...     print(error)
        The learner classif.mlp is not trained. Call learner.train(task) first.
    """


class NotTrainedError(TrainingError, AttributeError):
    """A result of training was asked for too early. It is an `AttributeError` too, so that `hasattr` gives False."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.name = ""  # or Python would take it for a typo, and suggest other attributes


class SaveError(Error, TypeError):
    """Something cannot be stored in a saved file, which holds no code.

    Attributes:
        culprit: The value that cannot be stored, so that you can register it.

    Example:
        >>> try:
        ...     tp.save(tp.as_graph(tp.nn("fn", lambda x: 2 * x)), "graph.zip")
        ... except tp.SaveError as error:
        ...     print(error.culprit.__name__)
        <lambda>
    """

    culprit: object = None


class LoadError(Error, ValueError):
    """A stored file cannot be read.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("notes.txt").write_text("not a model")
        >>> try:
        ...     tp.load("notes.txt")
        ... except tp.LoadError as error:
        ...     print(error)
        notes.txt cannot be read as a model: it is cut off, damaged or of another format...
    """


class ExportError(Error, ValueError):
    """A learner has a part that cannot be exported.

    Example:
        >>> from sklearn.dummy import DummyRegressor
        >>> task = tp.as_task_regr({"x": [0, 1], "y": [2, 5]}, "y")
        >>> try:
        ...     tp.export_program(tp.as_learner(DummyRegressor()).train(task))
        ... except tp.ExportError as error:
        ...     print(error)
        DummyRegressor is not one network. export_onnx also takes a bag of networks.
    """


class RegistryError(Error, KeyError):
    """A registry key is unknown or taken.

    Example:
        >>> try:
        ...     tp.tsk("pengiuns")
        ... except tp.RegistryError as error:
        ...     print(error)
        There is no 'pengiuns' among the tasks. Did you mean 'penguins'?
    """

    __str__ = Exception.__str__  # KeyError would print the message in quotes


@contextmanager
def needs_extra(extra: str, purpose: str = "This") -> Iterator[None]:
    """Around the imports of an optional dependency: if one fails, say what to install."""
    try:
        yield
    except ImportError as error:
        message = f'{purpose} needs the extra "{extra}" ({error}). Run: pip install "torchpipes[{extra}]"'
        raise ImportError(message, name=error.name) from error


@contextmanager
def in_a_preset(is_preset: bool = True) -> Iterator[None]:
    """Mark a block that runs a ready-made learner's graph. The user cannot add ops to it, so `advice` differs."""
    token = _is_preset.set(is_preset)
    try:
        yield
    finally:
        _is_preset.reset(token)


def advice(*, graph: str, preset: str) -> str:
    """The fix to suggest in an error: one for a graph that the user wrote, another for a ready-made learner."""
    return preset if _is_preset.get() else graph


class _ThreadPattern(threading.local):
    """A pattern that matches nothing, except in the thread that sets its `match`."""

    match: Any = re.compile("(?!)").match


@contextmanager
def ignoring_warnings(message: str = "") -> Iterator[None]:
    """Ignore this thread's warnings that start with a pattern. `catch_warnings` would swap all threads' filters."""
    pattern = _ThreadPattern()
    pattern.match = re.compile(message).match
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", pattern, Warning, None, 0))
    try:
        yield
    finally:
        del pattern.match  # another thread may have copied the filters
        with suppress(ValueError):
            filters.remove(entry)


def listing(items: Iterable[object], limit: int = 10) -> str:
    """The first `limit` items, quoted and separated by commas."""
    shown = [repr(item) for item in islice(items, limit + 1)]
    return ", ".join([*shown[:limit], "..."] if len(shown) > limit else shown) or "none"


def suggestion(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the choices nearest to a mistyped name, or else lists them."""
    by_spelling = {choice.strip().casefold(): choice for choice in choices}
    typed = str(name).strip().casefold()
    near = [spelling for spelling in by_spelling if spelling.endswith(f".{typed}")][:3]
    near = near or difflib.get_close_matches(typed, by_spelling)
    if near:
        return f"Did you mean {' or '.join(repr(by_spelling[spelling]) for spelling in near)}?"
    return f"Available: {listing(by_spelling.values(), 20)}."
