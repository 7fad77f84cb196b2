"""The registries, and the short functions that fetch from them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torchpipes.errors import RegistryError
from torchpipes.registry.dictionary import Registry

if TYPE_CHECKING:
    from torchpipes.data.measures import Measure
    from torchpipes.data.splits import Resampling
    from torchpipes.data.task import Task
    from torchpipes.graph.graph import Graph
    from torchpipes.graph.pipeop import PipeOp
    from torchpipes.learners.learner import Learner
    from torchpipes.outputs.loss import TorchLoss
    from torchpipes.outputs.output import Output
    from torchpipes.params import Configurable
    from torchpipes.registry.keys import LayerKey, LearnerKey, MeasureKey, OpKey
    from torchpipes.training.callback import TorchCallback
    from torchpipes.training.optimizers import TorchOptimizer


type Keys = Iterable[str] | Mapping[str, str]

mlr_pipeops: Registry[PipeOp] = Registry("pipeops", "torchpipes.pipeops.catalog", "PipeOp")
mlr_graphs: Registry[Graph] = Registry("graphs", "torchpipes.pipeops.graphs", "Graph")
mlr_learners: Registry[Learner] = Registry("learners", "torchpipes.learners.catalog", "Learner")
mlr_tasks: Registry[Task] = Registry("tasks", "torchpipes.data.examples", "Task")
mlr_measures: Registry[Measure] = Registry("measures", "torchpipes.data.measures", "Measure")
mlr_resamplings: Registry[Resampling] = Registry("resamplings", "torchpipes.data.splits", "Resampling")
mlr3torch_losses: Registry[TorchLoss] = Registry("losses", "torchpipes.outputs.catalog", "TorchLoss")
mlr3torch_optimizers: Registry[TorchOptimizer] = Registry(
    "optimizers", "torchpipes.training.optimizers", "TorchOptimizer"
)
mlr3torch_callbacks: Registry[TorchCallback] = Registry("callbacks", "torchpipes.training.callbacks", "TorchCallback")
output_kinds: Registry[Output] = Registry("outputs", "torchpipes.outputs.catalog", "Output")
# Functions and classes, which a saved file names by their keys.
mlr_functions: Registry[Any] = Registry("functions", "torchpipes.saving.functions")


def po(key: OpKey | str | PipeOp, /, *args: Any, **kwargs: Any) -> PipeOp:
    """A new op, or a copy of one: `po("scale", robust=True)`. `mlr_pipeops.table()` lists the keys.

    Arguments are the op's constructor arguments and parameters, and `id=`. A numeric suffix goes
    into the id: `po("nop_2")` is a `nop` named `nop_2`. `po(key).help()` prints an op's parameters.
    """
    return _fetch(mlr_pipeops, key, args, kwargs)


def nn(key: LayerKey | str, /, *args: Any, **kwargs: Any) -> PipeOp:
    """A new layer: `nn("linear", out_features=8)` is the op `nn_linear` with the id `linear`.

    Input sizes come from the shapes. Arguments are as for `po`, and `nn(key).help()` prints them.
    Chain layers with `>>`, and put paths side by side in a list.
    """
    if not isinstance(key, str):
        raise RegistryError(f"nn() takes a key such as 'linear', got {key!r}.")
    if key in mlr_pipeops and f"nn_{key}" not in mlr_pipeops:
        raise RegistryError(f"nn() finds the keys that start with 'nn_', by the rest of the key. Use po({key!r}).")
    return _fetch(mlr_pipeops, key, args, kwargs, prefix="nn_")


def ppl(key: str, /, *args: Any, **kwargs: Any) -> Graph:
    """A prebuilt graph: `ppl("branch", {"a": ..., "b": ...})`. `mlr_graphs.table()` lists the keys."""
    return mlr_graphs.get(key, *args, **kwargs)


def lrn(key: LearnerKey | str | Learner, /, *args: Any, **kwargs: Any) -> Learner:
    """A new learner: `lrn("classif.mlp", epochs=20)`. `mlr_learners.table()` lists the keys.

    Arguments are its parameters, with `__` for a dot (`opt__lr=0.01`), and `loss`, `optimizer`, `callbacks`
    and `id`. `lrn(key).help()` prints them.
    """
    return _fetch(mlr_learners, key, args, kwargs)


def tsk(key: str, /, **kwargs: Any) -> Task:
    """An example task: `tsk("iris")`. `mlr_tasks.table()` lists the keys."""
    return mlr_tasks.get(key, **kwargs)


def msr(key: MeasureKey | str | Measure, /, **kwargs: Any) -> Measure:
    """A measure: `msr("classif.acc")`. `mlr_measures.table()` lists the keys."""
    return _fetch(mlr_measures, key, (), kwargs)


def rsmp(key: str | Resampling, /, **kwargs: Any) -> Resampling:
    """A way to split a task: `rsmp("cv", folds=5)`. `mlr_resamplings.table()` lists the keys."""
    return _fetch(mlr_resamplings, key, (), kwargs)


def t_loss(key: str | TorchLoss, /, **kwargs: Any) -> TorchLoss:
    """A loss: `t_loss("cross_entropy")`. `mlr3torch_losses.table()` lists the keys."""
    return _fetch(mlr3torch_losses, key, (), kwargs)


def t_opt(key: str | TorchOptimizer, /, **kwargs: Any) -> TorchOptimizer:
    """An optimizer: `t_opt("adam", lr=0.01)`. `mlr3torch_optimizers.table()` lists the keys."""
    return _fetch(mlr3torch_optimizers, key, (), kwargs)


def t_clbk(key: str | TorchCallback, /, **kwargs: Any) -> TorchCallback:
    """A callback: `t_clbk("progress")`. `mlr3torch_callbacks.table()` lists the keys."""
    return _fetch(mlr3torch_callbacks, key, (), kwargs)


def pos(keys: Keys, /, **kwargs: Any) -> list[PipeOp]:
    return _fetch_all(po, keys, kwargs)


def lrns(keys: Keys, /, **kwargs: Any) -> list[Learner]:
    return _fetch_all(lrn, keys, kwargs)


def msrs(keys: Keys, /, **kwargs: Any) -> list[Measure]:
    return _fetch_all(msr, keys, kwargs)


def t_losses(keys: Keys, /, **kwargs: Any) -> list[TorchLoss]:
    return _fetch_all(t_loss, keys, kwargs)


def t_opts(keys: Keys, /, **kwargs: Any) -> list[TorchOptimizer]:
    return _fetch_all(t_opt, keys, kwargs)


def t_clbks(keys: Keys, /, **kwargs: Any) -> list[TorchCallback]:
    return _fetch_all(t_clbk, keys, kwargs)


def _fetch[T: Configurable](
    registry: Registry[T], key: str | T, args: tuple[Any, ...], kwargs: dict[str, Any], prefix: str = ""
) -> T:
    if not isinstance(key, str):
        if args or not registry.could_make(key):
            raise RegistryError(f"Expected a key of the {registry.name}, or one to copy, got {key!r}.")
        return key.clone(**kwargs)
    takes_suffix = registry not in (mlr_measures, mlr_resamplings)  # "cv_5" would look like five folds
    if takes_suffix and prefix + key not in registry and (numbered := re.fullmatch(r"(.+)_\d+", key)):
        return registry.get(prefix + numbered[1], *args, **{"id": key, **kwargs})
    made = registry.get(prefix + key, *args, **kwargs)
    if prefix:
        made.suggest_id(key)
    return made


def _fetch_all[T](lookup: Callable[..., T], keys: Keys, kwargs: dict[str, Any]) -> list[T]:
    if isinstance(keys, Mapping):
        return [lookup(key, id=id, **kwargs) for id, key in keys.items()]
    return [lookup(key, **kwargs) for key in ([keys] if isinstance(keys, str) else keys)]
