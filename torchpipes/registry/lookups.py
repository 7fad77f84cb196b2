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

mlr_pipeops: Registry[PipeOp] = Registry("pipeops", "torchpipes.pipeops", "PipeOp")
mlr_graphs: Registry[Graph] = Registry("graphs", "torchpipes.pipeops.graphs", "Graph")
mlr_learners: Registry[Learner] = Registry("learners", "torchpipes.learners", "Learner")
mlr_tasks: Registry[Task] = Registry("tasks", "torchpipes.data.examples", "Task")
mlr_measures: Registry[Measure] = Registry("measures", "torchpipes.data.builtin_measures", "Measure")
mlr_resamplings: Registry[Resampling] = Registry("resamplings", "torchpipes.data.splits", "Resampling")
mlr3torch_losses: Registry[TorchLoss] = Registry("losses", "torchpipes.outputs", "TorchLoss")
mlr3torch_optimizers: Registry[TorchOptimizer] = Registry(
    "optimizers", "torchpipes.training.optimizers", "TorchOptimizer"
)
mlr3torch_callbacks: Registry[TorchCallback] = Registry("callbacks", "torchpipes.training.callbacks", "TorchCallback")
output_kinds: Registry[Output] = Registry("outputs", "torchpipes.outputs", "Output")
# Functions and classes, which a saved file names by their keys.
mlr_functions: Registry[Any] = Registry("functions", "torchpipes.saving.functions")


def po(key: OpKey | str | PipeOp, /, *args: Any, **kwargs: Any) -> PipeOp:
    """Make an op. `mlr_pipeops.table()` lists the keys, and `po(key).help()` prints an op's parameters.

    Args:
        key: A key, or an op to copy. A numeric suffix goes into the id: `po("nop_2")` is a `nop` named `nop_2`.
        args: The op's constructor arguments, in order.
        kwargs: Its constructor arguments and parameters, and `id`.

    Returns:
        A new op.

    Example:
        >>> tp.po("scale", robust=True).param_set.values
        {'robust': True}
    """
    return _fetch(mlr_pipeops, key, args, kwargs)


def nn(key: LayerKey | str, /, *args: Any, **kwargs: Any) -> PipeOp:
    """Make a layer op. Its input sizes come from the shapes, so they are not passed.

    Chain layers with `>>`, and put paths side by side in a list. `nn(key).help()` prints the parameters.

    Args:
        key: An op's key without the prefix `nn_`. It is also the default id: `nn("linear")` is the op `nn_linear`
            with the id `linear`.
        args, kwargs: As for `po`.

    Returns:
        A new op.

    Example:
        >>> (tp.nn("linear", out_features=8) >> tp.nn("relu")).shapes_out((None, 4))
        {'relu.output': (None, 8)}
    """
    if not isinstance(key, str):
        raise RegistryError(f"nn() takes a key such as 'linear', got {key!r}.")
    if key in mlr_pipeops and f"nn_{key}" not in mlr_pipeops:
        raise RegistryError(f"nn() finds the keys that start with 'nn_', by the rest of the key. Use po({key!r}).")
    return _fetch(mlr_pipeops, key, args, kwargs, prefix="nn_")


def ppl(key: str, /, *args: Any, **kwargs: Any) -> Graph:
    """Make a prebuilt graph. `mlr_graphs.table()` lists the keys.

    Args:
        key: The graph's key, such as "robustify" or "branch".
        args, kwargs: The arguments of the function that builds it.

    Returns:
        A new graph.

    Example:
        >>> tp.ppl("branch", {"a": tp.nn("relu"), "b": tp.nn("tanh")}).ids()
        ['branch', 'relu', 'tanh', 'unbranch']
    """
    return mlr_graphs.get(key, *args, **kwargs)


def lrn(key: LearnerKey | str | Learner, /, *args: Any, **kwargs: Any) -> Learner:
    """Make a learner. `mlr_learners.table()` lists the keys, and `lrn(key).help()` prints the parameters.

    Args:
        key: A key, or a learner to copy.
        args: The learner's constructor arguments, in order.
        kwargs: Its parameters, with `__` for a dot (`opt__lr=0.01`), and `loss`, `optimizer`, `callbacks` and `id`.

    Returns:
        A new learner.

    Example:
        >>> tp.lrn("classif.mlp", epochs=20, opt__lr=0.01).param_set["opt.lr"]
        0.01
    """
    return _fetch(mlr_learners, key, args, kwargs)


def tsk(key: str, /, **kwargs: Any) -> Task:
    """Load an example task. `mlr_tasks.table()` lists the keys.

    Args:
        key: The task's key, such as "iris".
        kwargs: For the image tasks that are downloaded, `root`, `split` and `download`.

    Returns:
        A new task.

    Example:
        >>> tp.tsk("penguins").class_names
        ['Adelie', 'Chinstrap', 'Gentoo']
    """
    return mlr_tasks.get(key, **kwargs)


def msr(key: MeasureKey | str | Measure, /, **kwargs: Any) -> Measure:
    """Make a measure. `mlr_measures.table()` lists the keys.

    Args:
        key: A key, or a measure to copy.
        kwargs: The measure's parameters, and `id`.

    Returns:
        A new measure.

    Example:
        >>> tp.msr("classif.fbeta", beta=2)
        <FBeta classif.fbeta(beta=2)>
    """
    return _fetch(mlr_measures, key, (), kwargs)


def rsmp(key: str | Resampling, /, **kwargs: Any) -> Resampling:
    """Make a resampling, which splits a task into training and test rows. `mlr_resamplings.table()` lists the keys.

    Args:
        key: A key, or a resampling to copy.
        kwargs: The resampling's parameters, and `id`.

    Returns:
        A new resampling.

    Example:
        >>> [len(split.test) for split in tp.rsmp("cv", folds=4).split(tp.tsk("penguins"), seed=1)]
        [86, 86, 86, 86]
    """
    return _fetch(mlr_resamplings, key, (), kwargs)


def t_loss(key: str | TorchLoss, /, **kwargs: Any) -> TorchLoss:
    """Make a loss. `mlr3torch_losses.table()` lists the keys.

    Args:
        key: A key, or a loss to copy.
        kwargs: The loss's parameters, and `id`.

    Returns:
        A new `TorchLoss`, for a learner's `loss=` or for `po("torch_loss", ...)`.

    Example:
        >>> tp.t_loss("cross_entropy", label_smoothing=0.1).param_set.values
        {'label_smoothing': 0.1}
    """
    return _fetch(mlr3torch_losses, key, (), kwargs)


def t_opt(key: str | TorchOptimizer, /, **kwargs: Any) -> TorchOptimizer:
    """Make an optimizer. `mlr3torch_optimizers.table()` lists the keys.

    Args:
        key: A key, or an optimizer to copy.
        kwargs: The optimizer's parameters, and `id`.

    Returns:
        A new `TorchOptimizer`, for a learner's `optimizer=` or for `po("torch_optimizer", ...)`.

    Example:
        >>> tp.t_opt("adam", lr=0.01).param_set.values
        {'lr': 0.01}
    """
    return _fetch(mlr3torch_optimizers, key, (), kwargs)


def t_clbk(key: str | TorchCallback, /, **kwargs: Any) -> TorchCallback:
    """Make a callback. `mlr3torch_callbacks.table()` lists the keys.

    Args:
        key: A key, or a callback to copy.
        kwargs: The callback's parameters, and `id`.

    Returns:
        A new `TorchCallback`, for a learner's `callbacks=` or for `po("torch_callbacks", ...)`.

    Example:
        >>> tp.t_clbk("lr_step", step_size=10).param_set.values
        {'step_size': 10}
    """
    return _fetch(mlr3torch_callbacks, key, (), kwargs)


def pos(keys: Keys, /, **kwargs: Any) -> list[PipeOp]:
    """Make several ops, each as `po` does.

    Args:
        keys: The keys, or a dict from ids to keys.
        kwargs: Arguments that all of the ops get.

    Returns:
        A list of new ops.

    Example:
        >>> [op.id for op in tp.pos(["imputemedian", "scale"])]
        ['imputemedian', 'scale']
    """
    return _fetch_all(po, keys, kwargs)


def lrns(keys: Keys, /, **kwargs: Any) -> list[Learner]:
    """Make several learners, each as `lrn` does.

    Args:
        keys: The keys, or a dict from ids to keys.
        kwargs: Arguments that all of the learners get.

    Returns:
        A list of new learners.

    Example:
        >>> [learner.id for learner in tp.lrns(["classif.mlp", "classif.tab_resnet"], epochs=20)]
        ['classif.mlp', 'classif.tab_resnet']
    """
    return _fetch_all(lrn, keys, kwargs)


def msrs(keys: Keys, /, **kwargs: Any) -> list[Measure]:
    """Make several measures, each as `msr` does.

    Args:
        keys: The keys, or a dict from ids to keys.
        kwargs: Arguments that all of the measures get.

    Returns:
        A list of new measures.

    Example:
        >>> [measure.id for measure in tp.msrs({"error": "classif.ce", "auc": "classif.auc"})]
        ['error', 'auc']
    """
    return _fetch_all(msr, keys, kwargs)


def t_losses(keys: Keys, /, **kwargs: Any) -> list[TorchLoss]:
    """Make several losses, each as `t_loss` does.

    Args:
        keys: The keys, or a dict from ids to keys.
        kwargs: Arguments that all of the losses get.

    Returns:
        A list of new losses.

    Example:
        >>> [loss.id for loss in tp.t_losses(["mse", "l1"])]
        ['mse', 'l1']
    """
    return _fetch_all(t_loss, keys, kwargs)


def t_opts(keys: Keys, /, **kwargs: Any) -> list[TorchOptimizer]:
    """Make several optimizers, each as `t_opt` does.

    Args:
        keys: The keys, or a dict from ids to keys.
        kwargs: Arguments that all of the optimizers get.

    Returns:
        A list of new optimizers.

    Example:
        >>> [optimizer.id for optimizer in tp.t_opts(["adam", "sgd"], lr=0.01)]
        ['adam', 'sgd']
    """
    return _fetch_all(t_opt, keys, kwargs)


def t_clbks(keys: Keys, /, **kwargs: Any) -> list[TorchCallback]:
    """Make several callbacks, each as `t_clbk` does.

    Args:
        keys: The keys, or a dict from ids to keys.
        kwargs: Arguments that all of the callbacks get.

    Returns:
        A list of new callbacks.

    Example:
        >>> [callback.id for callback in tp.t_clbks(["history", "progress"])]
        ['history', 'progress']
    """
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
