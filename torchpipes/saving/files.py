"""`save` and `load`."""

import os
from collections import Counter, OrderedDict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchpipes.archive import read_archive, write_archive
from torchpipes.archive.trust import trusting_only
from torchpipes.errors import LoadError, SaveError
from torchpipes.graph.graph import Graph
from torchpipes.graph.pipeop import PipeOp
from torchpipes.learners.learner import Learner
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.saving import configurables, decoders, graphs, learners, modules, networks, tasks, values
from torchpipes.saving.estimators import ESTIMATOR, is_estimator
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.functions import FUNCTION, PARTIAL, is_registered
from torchpipes.saving.records import RECORD, is_record_type
from torchpipes.saving.session import Session, new_session
from torchpipes.training.fitted import FittedNetwork

KIND, VERSION = "model", 1

_FAMILIES = (values, tasks, configurables, graphs, networks, decoders, learners, modules)
_BY_TYPE = [*(form for family in _FAMILIES for form in family.FORMS), PARTIAL]
FORMS = [*_BY_TYPE, ESTIMATOR, RECORD, FUNCTION]
_LEFT_TO_THE_ARCHIVE = (OrderedDict, Counter, torch.nn.Parameter, torch.Size, np.bool_, np.str_)


@torch_defaults()
def save(model: Learner | Graph | PipeOp, path: str | os.PathLike[str]) -> None:
    """Write a learner or a graph, trained or not, to one file that holds no code and no rows.

    The file is loaded and compared before it takes the place of an earlier one. What it cannot hold raises
    `SaveError`, which says what to register.

    Args:
        model: A learner, a graph or an op.
        path: The file to write, in a folder that exists.

    Example:
        >>> tp.save(tp.lrn("classif.mlp", epochs=1).train(tp.tsk("iris")), "model.zip")
    """
    if not isinstance(model, Learner | Graph | PipeOp):
        fix = " This estimator's learner is its learner_." if hasattr(model, "learner_") else ""
        raise SaveError(
            f"save takes a learner, a graph or an op, and then the path; got a {type(model).__name__}.{fix}"
        )
    if isinstance(model, Graph) and any(isinstance(state, FittedNetwork) for state in model.state.values()):
        raise SaveError("This is a learner's trained graph, which lacks the schema. Save the learner itself.")
    target = Path(path).expanduser().resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise SaveError(f"The path must name a file in a folder that exists, got {target}.")
    with new_session() as session:
        write_archive(target, KIND, VERSION, model, _describe, sealed=True, check=partial(_check, session))


@torch_defaults()
def load(path: str | os.PathLike[str], *, trusted: str | Iterable[str] = ()) -> Any:
    """Read what `save` wrote. It runs no code from the file, and raises `LoadError` for a file that is not whole.

    Custom ops and functions must be registered first, under the keys that they had at saving.

    Args:
        path: The file.
        trusted: The backbones, such as "hf-hub:owner/name", whose configuration may be read from their source.

    Returns:
        The learner, graph or op, on the CPU.

    Example:
        >>> tp.save(tp.lrn("classif.mlp", epochs=3), "model.zip")
        >>> tp.load("model.zip").param_set["epochs"]
        3
    """
    with trusting_only({trusted} if isinstance(trusted, str) else set(trusted)):
        return _read(Path(path).expanduser())[0]


def _read(path: Path) -> tuple[Any, Session]:
    with new_session() as session:
        model = read_archive(path, KIND, VERSION, {form.tag: form.restore for form in FORMS}, sealed=True)
    if not isinstance(model, Learner | Graph | PipeOp):
        raise LoadError(f"{path} holds a {type(model).__name__}, and not a learner or a graph.")
    return model, session


def _check(saved: Session, path: Path) -> None:
    try:
        loaded = _read(path)[1]
    except LoadError as error:
        raise SaveError(
            f"The file would not load: {str(error).partition(f'as a {KIND}: ')[2]}\nLoading builds each layer again "
            "without the training rows, so the sizes of its parameters must follow from its values and input shapes."
        ) from error.__cause__
    networks.require_same_networks(saved.networks, loaded.networks)


def _describe(value: Any) -> tuple[str, Fields] | None:
    if type(value) in _LEFT_TO_THE_ARCHIVE or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return None
    form = _form_of(value)
    return form.tag, form.describe(value)


def _form_of(value: Any) -> Form:
    if is_registered(value):
        return FUNCTION
    for form in _BY_TYPE:
        if isinstance(value, form.types):
            return form
    if is_estimator(value):
        return ESTIMATOR
    if is_record_type(type(value)):
        return RECORD
    if callable(value):
        return FUNCTION
    raise SaveError(
        f"A {type(value).__name__} cannot be saved. Use numbers, text, arrays, tensors or frames, lists and dicts "
        "of them, or a dataclass that is registered with tp.mlr_functions.add."
    )
