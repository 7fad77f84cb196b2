"""`check_pipeop`, and its checks of ops that work on tasks."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from torchpipes.conformance.layers import check_layers
from torchpipes.conformance.trials import as_new_data, copies, example_task, naming_failure
from torchpipes.data.lazy.convert import is_lazy_tensor, materialize
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskRegr
from torchpipes.errors import GraphError, listing
from torchpipes.graph.graph import Graph, GraphLike, as_graph
from torchpipes.graph.torch_op import PipeOpTorch
from torchpipes.pipeops.preprocessing.base import PipeOpPreprocess
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.randomness import seeded


@torch_defaults()
def check_pipeop(op: GraphLike, shapes_in: Any = None, task: Task | None = None) -> None:
    """Raise a `torchpipes.Error` unless an op, or a graph of them, is sound.

    A layer's declared shapes must match real forward passes, in which each unknown size takes different values.
    Gradients must reach every weight and input, eval mode must be deterministic and take a single row, and inputs
    must be left unchanged. A preprocessing op must leave its input unchanged, predict the features that it made in
    training, and give a row the same values with any other rows, and without the target. Copies must behave alike.

    Args:
        op: The op or graph. It is not changed.
        shapes_in: For layers, the shape of each input. None for preprocessing.
        task: For layers, the task that their shapes need. For preprocessing, the rows to try it on; by default a
            small table with numbers, categories, dates and, if the op takes them, missing values.

    Example:
        >>> tp.check_pipeop(tp.nn("linear", out_features=3), [(None, "length", 4)])
        >>> tp.check_pipeop(tp.po("scale"))
    """
    graph = as_graph(op)
    name = ", ".join(graph.ids()[:3])
    if isinstance(shapes_in, Task):
        shapes_in, task = None, shapes_in
    with seeded(0, borrowing=needed_by(graph, task)):
        if shapes_in is not None:
            check_layers(name, graph, shapes_in, task)
        elif any(isinstance(one, PipeOpTorch) for one in graph.pipeops.values()):
            raise GraphError(f"{name}: a layer is checked for given input shapes. Pass shapes_in, such as [(None, 4)].")
        else:
            _check_preprocessing(name, graph, task or _task_for(graph))


def _task_for(graph: Graph) -> Task:
    is_regression = any(op.input_types[0] is TaskRegr for op in graph.pipeops.values())
    try:
        _trained(graph, task := example_task(is_regression))
    except Exception:  # if the gaps are not the cause, it comes again
        return example_task(is_regression, has_gaps=False)
    return task


def _check_preprocessing(name: str, untrained: Graph, task: Task) -> None:
    before = task.data()
    with naming_failure(name, "in training"):
        graph, in_training = _trained(untrained, task)
    if not isinstance(in_training, Task):
        raise GraphError(f"{name}: a preprocessing op gives a task, got a {type(in_training).__name__}.")
    _check_states(name, untrained, graph)
    with naming_failure(name, "in prediction"):
        [predicted] = graph.predict(task)
        expected = _values(predicted)
    if not task.data().equals(before):
        raise GraphError(f"{name}: it changes the task that it is given. Return new columns.")
    if not np.array_equal(predicted.row_ids, task.row_ids):
        raise GraphError(f"{name}: in prediction it must keep every row, in the given order.")
    if list(predicted.feature_types.items()) != list(in_training.feature_types.items()):
        raise GraphError(f"{name}: it makes other features in prediction than in training.")
    emptied = [feature for feature, count in predicted.missings().items() if count == task.nrow]
    if emptied and task.nrow not in task.missings().values():
        raise GraphError(f"{name}: the feature {emptied[0]!r} has only missing values. Learn from column.present().")

    def require_same(found: Task, positions: Any, problem: str) -> None:
        for feature, values in _values(found).items():
            if feature not in expected or not all(map(_agree, values, expected[feature][positions])):
                raise GraphError(f"{name}: the feature {feature!r} differs {problem}")
        if found.feature_names != predicted.feature_names:
            raise GraphError(f"{name}: the features differ {problem}")

    for how, data, positions in as_new_data(task):
        with naming_failure(name, when := f"for a row that comes {how}"):
            require_same(graph.predict(task.schema().conform(data))[0], positions, f"{when}.")
    for twin in (*copies(name, graph), _trained(untrained, task)[0]):
        problem = "in a copy, or after training again under the same seed. Keep all that is learned in the state."
        require_same(twin.predict(task)[0], slice(None), problem)


def _check_states(name: str, untrained: Graph, trained: Graph) -> None:
    ops = [op for op in trained.pipeops.values() if isinstance(op, PipeOpPreprocess) and op.is_trained]
    if ops and not any(op.state["features"] for op in ops):
        raise GraphError(f"{name}: no feature of the task is of its kinds {listing(ops[0].kinds)}. Pass another task.")
    for id, op in trained.pipeops.items():
        if added := [key for key in vars(op).keys() - vars(untrained.pipeops[id]).keys() if not hasattr(type(op), key)]:
            raise GraphError(f"{id}: training sets {listing(added)} on the op. Return what is learned from _fit.")


def _trained(untrained: Graph, task: Task) -> tuple[Graph, Any]:
    graph = untrained.clone()
    with seeded(1):
        return graph, graph.train(task)[0]


def _values(task: Task) -> dict[str, Any]:
    """Each feature's values by row: numbers, labels, or tensors."""
    series = {name: column.to_series() for name, column in task.columns.items()}
    return {name: np.fromiter(materialize(one) if is_lazy_tensor(one) else one, object) for name, one in series.items()}


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, float | np.floating | torch.Tensor):
        return np.shape(first) == np.shape(second) and np.allclose(first, second, atol=1e-6, equal_nan=True)
    return bool(pd.isna(first) and pd.isna(second) if pd.isna(first) or pd.isna(second) else first == second)
