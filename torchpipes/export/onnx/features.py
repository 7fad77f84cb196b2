"""From the inputs of an ONNX model to those of a network.

A task without rows goes through the trained graph. Preprocessing ops only append steps to its columns, so at the
ingress ops each column tells how it is computed, and from which feature.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.column import CATEGORIES, TABULAR, Codebook, Column, Kind
from torchpipes.data.inputs import Input
from torchpipes.data.task import Task
from torchpipes.errors import ExportError, listing
from torchpipes.export.onnx.expressions import Expression, follow, run
from torchpipes.export.onnx.writer import Writer
from torchpipes.graph.pipeop import PipeOp
from torchpipes.learners.network import NetworkLearner, model_op
from torchpipes.origins import is_ours
from torchpipes.outputs.onnx import Ports
from torchpipes.pipeops.preprocessing.scaling import standardised
from torchpipes.pipeops.preprocessing.transformers import Pca

_OUTSIDE = "Apply it to the frame before making the task, or export the network alone with export_program."


@dataclass(frozen=True, eq=False)
class _Origin:
    """A column's first step: where its values are in the ONNX graph, and for a category all codes that it can have."""

    expression: Expression
    codes: Array | None = None

    def __call__(self, values: Array) -> NoReturn:
        raise ExportError(f"It reads whole columns, which cannot go inside an ONNX model. {_OUTSIDE}")


class _OtherLevel:
    """Stands for every level that the model does not know, and collects those that it does."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Any] = {}


class _Labelled(Column):
    """A column that still has a feature's own levels. A trained learner keeps them only in its ops' codebooks."""

    def map(self, step: Callable[[Array], Array], kind: Kind = "numeric", levels: Sequence[Hashable] = ()) -> Column:
        mapped = super().map(step, kind, levels)
        if not _other_level(mapped):
            return mapped
        return _Labelled(**{field.name: getattr(mapped, field.name) for field in fields(mapped)})

    def recode(self, codebook: Codebook, levels: Sequence[Hashable]) -> Column:
        for other in _other_level(self):
            other.known.update(codebook.codes)
        return super().recode(codebook, levels)


def _other_level(column: Column) -> list[_OtherLevel]:
    return [level for level in column.levels if isinstance(level, _OtherLevel)]


class Features:
    """The inputs `numbers` and `codes`, which trained learners of one task share."""

    def __init__(self, learners: Sequence[NetworkLearner], writer: Writer) -> None:
        self.schema: Task = learners[0].state.schema
        kinds = self.schema.feature_types
        if others := [name for name, kind in kinds.items() if kind not in TABULAR]:
            raise ExportError(
                f"The features {listing(others)} are not numbers, categories or dates, so their loading cannot go "
                "inside an ONNX model. Use torch.onnx.export(export_program(learner), f=path) for the network."
            )
        self.numbers = [name for name, kind in kinds.items() if kind not in CATEGORIES]
        self.levels: dict[str, list[Hashable]] = {name: [] for name, kind in kinds.items() if kind in CATEGORIES}
        self._find_levels(learners)
        self._writer = writer
        self._task = self._stand_in(self._positions())

    @property
    def ports(self) -> Ports:
        ports: Ports = {"numbers": (np.float64, [len(self.numbers)]), "codes": (np.int64, [len(self.levels)])}
        return {name: port for name, port in ports.items() if port[1][0]} or {"numbers": ports["numbers"]}

    def prepared(self, learner: NetworkLearner) -> Task:
        """The task as it reaches a learner's model op."""
        return _flow(learner, self._task, self._writer)

    def matrix(self, taken: Input) -> str:
        """What an ingress op took from a prepared task."""
        writer, dtype = self._writer, np.float32 if taken.dtype.is_floating_point else np.int64
        if taken.columns:
            return writer.cast(_side_by_side(taken.columns, writer), dtype)
        return writer.cast(writer.node("Slice", next(iter(self.ports)), [0], [0], [1]), dtype)

    def _find_levels(self, learners: Sequence[NetworkLearner]) -> None:
        task = self._stand_in("codes")
        for learner in learners:
            _flow(learner, task, Writer())
        for name in self.levels:
            column = task.columns[name]
            known = [level for other in _other_level(column) for level in other.known]
            self.levels[name] = [False, True] if column.kind == "logical" else known

    def _positions(self) -> str:
        """The codes as positions in an origin's `codes`: the levels, then any other level, then a missing one."""
        if not self.levels:
            return ""
        node, counts = self._writer.node, np.array([len(levels) for levels in self.levels.values()])
        level = node(
            "Where", node("And", node("Greater", "codes", MISSING), node("Less", "codes", counts)), "codes", counts
        )
        return node("Where", node("Equal", "codes", MISSING), counts + 1, level)

    def _stand_in(self, positions: str) -> Task:
        columns = dict(self.schema.columns)
        for at, name in enumerate(self.numbers):
            origin = _Origin(Expression("column", source="numbers", data=at))
            columns[name] = replace(
                columns[name], steps=(origin, _as_missing) if columns[name].was_empty else (origin,)
            )
        for at, (name, levels) in enumerate(self.levels.items()):
            kind, found, empty = columns[name].kind, Expression("column", source=positions, data=at), np.empty(0, int)
            codes = np.array([0, 1, MISSING, MISSING] if kind == "logical" else [*range(len(levels) + 1), MISSING])
            origin = _Origin(found, np.full_like(codes, MISSING) if columns[name].was_empty else codes)
            if kind == "logical":
                columns[name] = Column(kind, empty, (False, True), steps=(origin,))
            else:
                columns[name] = _Labelled(kind, empty, [*levels, _OtherLevel()], steps=(origin,))
        return self.schema.with_columns(columns)


def _as_missing(values: Array) -> Array:
    return values + np.nan


def followed(steps: Sequence[Callable[[Any], Any]], start: Expression, what: str) -> Expression:
    """The expression for steps that a user may have written."""
    try:
        return follow(steps, start)
    except Exception as error:
        raise ExportError(
            f"{what} cannot go inside an ONNX model: {error}. Write it with numpy's arithmetic and elementwise "
            f"functions, such as log1p, clip and where. Or: {_OUTSIDE}"
        ) from error


def _flow(learner: NetworkLearner, task: Task, writer: Writer) -> Task:
    graph = learner.graph_model
    model = model_op(graph)

    def visit(op: PipeOp, items: list[Any]) -> list[Any]:
        if op is model:
            return items
        outputs = (
            _components(op, items[0], writer)
            if isinstance(op, Pca) and isinstance(items[0], Task)
            else op.predict(items)
        )
        if not is_ours(op):
            _check_own_op(op, items, outputs)
        return outputs

    reached: Task = graph.flow(task, visit)[0]
    return reached


def _check_own_op(op: PipeOp, inputs: list[Any], outputs: list[Any]) -> None:
    before, after = (
        {column: name for task in tasks if isinstance(task, Task) for name, column in task.columns.items()}
        for tasks in (inputs, outputs)
    )
    unlisted = {column.steps[0] for column in before if isinstance(column, _Labelled)}
    for column, name in after.items():
        if not _has_origin(column):
            raise ExportError(
                f"{op.id} makes {name!r} without column.map, so it cannot go inside an ONNX model. {_OUTSIDE}"
            )
        if column not in before and column.steps[0] in unlisted:
            raise ExportError(
                f"{op.id} makes {name!r} from a category whose levels only that op knows, so they cannot be listed "
                'in an ONNX model. Put po("collapsefactors") before it.'
            )


def _has_origin(column: Column) -> bool:
    return bool(column.steps) and isinstance(column.steps[0], _Origin)


def _components(op: Pca, task: Task, writer: Writer) -> list[Task]:
    """The one built-in op that mixes columns."""
    affected = {name: task.columns[name] for name in op.state["features"]}
    readable = {name: Column(column.kind, np.empty(0)) for name, column in affected.items()}
    [result] = op.predict([task.with_columns({**task.columns, **readable})])
    if not affected:
        return [result]
    moments, directions = op.state["learned"]
    centred = {
        name: column.map(partial(standardised, center=center, scale=scale))
        for (name, column), (center, scale) in zip(affected.items(), moments, strict=True)
    }
    scores = writer.node("MatMul", _side_by_side(centred, writer), directions)
    made = [name for name, column in result.columns.items() if not _has_origin(column)]
    components = {
        name: replace(result.columns[name], steps=(_Origin(Expression("column", source=scores, data=at)),))
        for at, name in enumerate(made)
    }
    return [result.with_columns({**result.columns, **components})]


def _side_by_side(columns: Mapping[str, Column], writer: Writer) -> str:
    return writer.side_by_side([_expression(name, column) for name, column in columns.items()])


def _expression(name: str, column: Column) -> Expression:
    origin, *steps = column.steps
    assert isinstance(origin, _Origin)
    if origin.codes is None:
        return followed(steps, origin.expression, f"A step that computes the feature {name!r}")
    return Expression("look_up", origin.expression, data=run(steps, origin.codes).astype(np.float64))
