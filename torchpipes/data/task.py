"""A table with a target: what every kind of task shares."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from torchpipes.data import roles
from torchpipes.data.arrays import Array
from torchpipes.data.column import Column, Kind
from torchpipes.data.frames import Table, require_columns
from torchpipes.data.inputs import Input
from torchpipes.data.names import as_names, as_trained
from torchpipes.data.reading import all_missing, matchable, read_column, read_column_like, read_columns_like
from torchpipes.data.rows import positions_of
from torchpipes.data.unknown_labels import report_unknown_labels
from torchpipes.errors import DataError, listing
from torchpipes.registry.lookups import output_kinds

if TYPE_CHECKING:
    import torch

    from torchpipes.data.prediction import Prediction
    from torchpipes.outputs.output import Output

RowIds = Sequence[int] | Array | pd.Index  # an Index holds labels


class Task:
    """An immutable table of features with a target. `select` and `filter` return views.

    A new kind of task sets `task_type` and defines `output_dim`, `encode_target` and `prediction`.

    Args:
        data: A pandas, polars or Arrow table, a numpy array, or a dict of columns.
        target: The name of the target column, a list of names, or the target's values.
        id: The task's name in messages and results.
        weights: The name of a column that weights the rows in the loss and in measures.
        group: The name of a column whose equal values stay together in every split.
        features: The names of the features. By default, all other columns.

    Example:
        >>> import torch
        >>> class TaskCounts(tp.Task):
        ...     task_type, output_dim, default_loss = "counts", 1, torch.nn.PoissonNLLLoss
        ...     def encode_target(self):
        ...         return torch.tensor(self.truth().to_numpy()).float().unsqueeze(1)
        ...     def prediction(self, output):
        ...         return tp.PredictionRegr(self, output.exp().numpy())
        >>> TaskCounts({"age": [30, 50], "visits": [1, 4]}, "visits").feature_names
        ['age']
    """

    task_type: ClassVar[str]
    default_loss: ClassVar[Any] = None
    default_measure: ClassVar[Any] = None

    _output_key = "custom"
    _output: Output | None = None  # set if the loss needs another kind of output than the task's default
    has_chosen_features = False  # by `features=` or `select`
    left_out: tuple[str, ...] = ()  # the id columns that a learner dropped

    _used: frozenset[str] = frozenset()
    _transforms: tuple[tuple[Callable[[Array], Any], Callable[[Array], Any]], ...] = ()  # (forward, inverse)

    def __init__(
        self,
        data: Any,
        target: Any,
        *,
        id: str = "task",
        weights: Hashable | None = None,
        group: Hashable | None = None,
        features: Iterable[Hashable] | None = None,
    ) -> None:
        table = Table(data)
        self._table_names = table.names
        available = dict.fromkeys(table.names)
        weights, group = roles.role_name(weights, available), roles.role_name(group, available)
        others = [name for name in (weights, group) if name is not None]
        chosen = None if features is None else as_names(features, available)
        given = table.frame(None if chosen is None else {*chosen, *others, *roles.names_in_target(target, available)})
        frame, self._target_names = roles.with_target(given, target, available, isinstance(data, pd.DataFrame))
        require_columns(self._target_names, available if frame is given else frame.columns.tolist(), "target")
        if not len(frame):
            raise DataError("The data have no rows.")
        self.id, self.has_chosen_features = id, features is not None
        self._weights_name = weights
        names = roles.feature_names(frame, chosen, [*self._target_names, *others], available)
        self._set_rows(frame)
        self._truth: pd.DataFrame | None = self._check_target(self._complete_truth())
        if frame is not given:
            roles.refuse_copies_of_target(frame, names, self._target_names)
        self._weights = None if weights is None else roles.read_weights(weights, frame)
        self._groups = None if group is None else roles.read_groups(group, frame)
        columns = {name: read_column(name, frame[name]) for name in names}
        self._columns = {name: replace(one, data=_read_only(one.data)) for name, one in columns.items()}

    @property
    def output(self) -> Output:
        """What a network's output means for this task."""
        return self._output or output_kinds.get(self._output_key)

    def with_output(self, output: Output | None) -> Self:
        """The task for a network with another kind of output, or with None for its own."""
        return self if output == self._output else self._with(_output=output)

    @property
    def target_inverses(self) -> list[Callable[[Array], Any]]:
        """The functions that undo the target's transformations, in the order to apply them."""
        return [inverse for _, inverse in reversed(self._transforms)]

    @property
    def output_dim(self) -> int:
        """The width of the network's output, which `nn("head")` takes."""
        return self.output.width(self)

    @property
    def output_shape(self) -> tuple[int | None, ...] | None:
        """The shape that the network's output must have, or None to accept any."""
        return (None, self.output_dim)

    def encode_target(self) -> torch.Tensor:
        """The target as the loss takes it, with one entry a row."""
        raise NotImplementedError(f"{type(self).__name__} must define encode_target.")

    def prediction(self, output: torch.Tensor) -> Prediction:
        """The prediction for this task's rows, from the network's output for them."""
        return self.output.prediction(self, output)

    def strata(self) -> Array | None:
        """A code for each row, whose shares every split keeps. None for plain random splits."""
        return None

    def check_trainable(self) -> None:
        """Raise if these rows cannot be learned from."""
        if not self.nrow:
            raise DataError(f"The task {self.id!r} has no rows to train on.")
        if self._weights is not None and not self._weights.any():
            raise DataError(f"The weights {self._weights_name!r} are 0 in all training rows.")

    def _check_target(self, truth: pd.DataFrame) -> pd.DataFrame:
        """Check the target columns when the task is made, and return them as they are to be kept."""
        return truth

    @property
    def nrow(self) -> int:
        return len(self._row_ids)

    @property
    def row_ids(self) -> Array:
        """The positions of the rows in the original frame."""
        return _read_only(self._row_ids)

    @property
    def index(self) -> pd.Index[Any]:
        """The rows' labels in the original frame."""
        return self._index

    @property
    def weights(self) -> Array | None:
        return None if self._weights is None else _read_only(self._weights)

    @property
    def groups(self) -> Array | None:
        """A code for each row's group."""
        return None if self._groups is None else _read_only(self._groups)

    @property
    def target_names(self) -> list[str]:
        return list(self._target_names)

    @property
    def has_truth(self) -> bool:
        """Whether every row has a target. New data may lack it."""
        return self._truth is not None and bool(self._truth.notna().all(axis=None))

    @property
    def feature_names(self) -> list[str]:
        return list(self._columns)

    @property
    def feature_types(self) -> dict[str, Kind]:
        return {name: column.kind for name, column in self._columns.items()}

    @property
    def n_features(self) -> int:
        return len(self._columns)

    @property
    def columns(self) -> Mapping[str, Column]:
        """The features, in the form that preprocessing ops work on."""
        return MappingProxyType(self._columns)

    @property
    def inputs(self) -> Mapping[str, Input]:
        """What the ingress ops that this task has passed took from it, by their ids."""
        return MappingProxyType(self._inputs)

    def levels(self) -> dict[str, list[Hashable]]:
        """The levels of each categorical feature."""
        return {name: list(column.levels) for name, column in self._columns.items() if column.is_categorical}

    def missings(self) -> dict[str, int]:
        """The number of missing values in each feature."""
        return {name: int(column.is_missing().sum()) for name, column in self._columns.items()}

    def truth(self, rows: RowIds | None = None) -> Any:
        """The target's values: a Series, or a DataFrame for several target columns."""
        truth = self.filter(rows)._complete_truth()
        return truth.iloc[:, 0] if len(self._target_names) == 1 else truth.copy(deep=False)

    def data(self, rows: RowIds | None = None, cols: Iterable[Hashable] | None = None) -> pd.DataFrame:
        """The features and the target as a new frame."""
        task = self.filter(rows)
        targets: dict[Any, Any] = {} if task._truth is None else dict(task._truth.reset_index(drop=True).items())
        available = dict.fromkeys([*task._columns, *targets])
        names = list(available) if cols is None else as_names(cols, available)
        require_columns(names, available, "column")
        series = {name: task._columns[name].to_series() if name in task._columns else targets[name] for name in names}
        return pd.DataFrame(series, pd.RangeIndex(task.nrow)).set_axis(task._index)

    def head(self, n: int = 5) -> pd.DataFrame:
        """The first rows as a frame."""
        return self.take(np.arange(min(n, self.nrow))).data()

    def select(self, features: Iterable[Hashable]) -> Self:
        """A view with only these features, in the frame's order."""
        wanted = dict.fromkeys(as_names(features, self._columns))
        require_columns(wanted, self._columns, "feature")
        columns = {name: column for name, column in self._columns.items() if name in wanted}
        return self._with(_columns=columns, has_chosen_features=True)

    def filter(self, rows: RowIds | None) -> Self:
        """A view of the rows with these ids or the labels in a pandas Index, in that order, or that a mask marks."""
        return self if rows is None else self.take(self._positions(rows))

    def take(self, positions: Array) -> Self:
        """A view of the rows at these positions among the present rows."""
        positions = np.array(positions)  # the caller may go on to change its array
        chosen: dict[int, Array] = {id(None): positions}  # columns share their row numbers

        def view(columns: Mapping[str, Column]) -> dict[str, Column]:
            for column in columns.values():
                if column.rows is not None and id(column.rows) not in chosen:
                    chosen[id(column.rows)] = column.rows[positions]
            return {name: replace(column, rows=chosen[id(column.rows)]) for name, column in columns.items()}

        return self._with(
            _columns=view(self._columns),
            _inputs={name: replace(one, columns=view(one.columns)) for name, one in self._inputs.items()},
            _row_ids=self._row_ids[positions],
            _index=self._index[positions],
            _truth=None if self._truth is None else self._truth.take(positions),
            _weights=None if self._weights is None else self._weights[positions],
            _groups=None if self._groups is None else self._groups[positions],
        )

    def with_columns(self, columns: Mapping[str, Column], made_from: Iterable[str] = ()) -> Self:
        """The task with other features for the same rows. Those in `made_from` count as used, through the new ones."""
        return self._with(_columns=dict(columns), _used=self._used.union(made_from))

    def unused_features(self) -> list[str]:
        """The features that no ingress op took, neither as they are nor, on another branch, transformed."""
        taken = self._used.union(*(network_input.columns for network_input in self._inputs.values()))
        return [name for name in self._columns if name not in taken]

    def without_features(self) -> Self:
        """The task with its rows and target alone, so that the features' memory can be freed."""
        return self._with(_columns={}, _inputs={}, _frame=None)

    def without_target(self) -> Self:
        """The task as new data, whose target is unknown."""
        return self._with(_truth=None)

    def with_input(self, id: str, network_input: Input) -> Self:
        """The task with a note of what an ingress op took from it."""
        return self._with(_inputs={**self._inputs, id: network_input})

    def join(self, other: Task) -> Self:
        """The union of the features and inputs of two views of the same rows. Our feature wins a name clash."""
        if other is self:
            return self
        if not (other._row_ids is self._row_ids or np.array_equal(other._row_ids, self._row_ids)):
            raise DataError("Branches that meet must have the same rows. Change rows before the graph splits.")
        if (other._target_names, other._transforms) != (self._target_names, self._transforms):
            raise DataError("Branches that meet must have the same target. Transform it before the graph splits.")
        return self._with(
            _columns={**self._columns, **other._columns, **self._columns},
            _inputs={**self._inputs, **other._inputs},
            _used=self._used | other._used,
        )

    def overlaps(self, other: Task) -> bool:
        """Whether two views of one table have a row in common."""
        return self._origin == other._origin and bool(np.isin(self._row_ids, other._row_ids).any())

    def schema(self) -> Self:
        """The task without rows and levels: all that a model needs to read new data."""
        blank = self._with(_weights=None, _groups=None)
        blank._set_rows(pd.DataFrame())
        blank._columns = {name: column.schema() for name, column in self._columns.items()}
        return blank

    def schema_fields(self) -> dict[str, Any]:
        """The schema as the arguments of `from_schema_fields`. Their names are part of the saved format."""
        return {
            "id": self.id,
            "features": dict(self.schema().columns),
            "targets": self.target_names,
            "weights": self._weights_name,
            "table": self._table_names,
            "left_out": self.left_out,
        }

    @classmethod
    def from_schema_fields(cls, fields: Mapping[str, Any]) -> Self:
        """The schema that `schema_fields` describes. No `__init__` runs, since there are no data."""
        task = object.__new__(cls)
        task.id, task._columns, task._target_names = fields["id"], fields["features"], fields["targets"]
        task._weights_name, task._table_names = fields["weights"], fields["table"]
        task.left_out = fields.get("left_out", ())
        return task.schema()

    def with_made_up_rows(self, columns: Mapping[str, Column], truth: pd.DataFrame) -> Self:
        """A schema with these features and targets, which are not checked."""
        task = self.with_columns(columns)
        task._set_rows(truth)
        return task

    def conform(self, data: Any) -> Self:
        """A table or another task, read with this task's features, types and classes."""
        if isinstance(data, Task):
            require_columns(self._columns, data._columns, "feature")
            columns = {name: self._read_like_trained(name, data._columns[name]) for name in self._columns}
            report_unknown_labels(columns, self._columns)
            rows = ("_origin", "_frame", "_row_ids", "_index", "_weights", "_groups")
            truth = data._truth if data._target_names == self._target_names else None
            return self._with(_columns=columns, _truth=truth, **{name: vars(data)[name] for name in rows})
        table = Table(data)
        if isinstance(data, np.ndarray) and data.dtype.names is None:
            table.names = self._names_for_array(len(table.names))
        table.names = as_trained(table.names, self._columns)
        available = dict.fromkeys(table.names)
        frame = table.frame({*self._columns, *self._target_names, self._weights_name})
        require_columns(self._columns, available, "feature")
        task = self._with(_weights=None, _groups=None)
        task._set_rows(frame)
        if self._weights_name in available and task.has_truth:
            task._weights = roles.read_weights(self._weights_name, frame)
        task._columns = read_columns_like(frame, self._columns)
        report_unknown_labels(task._columns, self._columns)
        return task

    def __copy__(self) -> Self:
        return self._with()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled view holds only its own rows, and not the whole frame behind it."""
        rows = np.arange(self.nrow)
        own: dict[tuple[int, int], Array] = {}  # columns that were made from one feature share its data

        def detached(columns: Mapping[str, Column]) -> dict[str, Column]:
            result = dict(columns)
            for name, column in columns.items():
                if column.rows is not None:
                    if (key := (id(column.data), id(column.rows))) not in own:
                        own[key] = column.own_data()
                    result[name] = replace(column, data=own[key], rows=rows)
            return result

        inputs = {name: replace(one, columns=detached(one.columns)) for name, one in self._inputs.items()}
        return {**vars(self), "_frame": None, "_columns": detached(self._columns), "_inputs": inputs}

    def __repr__(self) -> str:
        kinds: dict[str, list[str]] = {}
        for name, column in self._columns.items():
            kinds.setdefault(column.kind, []).append(name)
        lines = [
            f"<{type(self).__name__} {self.id}: {self.nrow} rows, {self.n_features} features>",
            f"  target: {self._describe_target()}",
            *(f"  {kind} ({len(names)}): {listing(names, 8)}" for kind, names in kinds.items()),
        ]
        return "\n".join(lines)

    def _describe_target(self) -> str:
        return listing(self._target_names)

    def _with(self, **fields: Any) -> Self:
        task = object.__new__(type(self))
        vars(task).update(vars(self), **fields)
        return task

    def _set_rows(self, frame: pd.DataFrame) -> None:
        self._origin = os.urandom(8)  # identifies the table in all its views, also in other processes
        self._frame = frame  # while we hold it, pandas copies before the user's frame is written to
        self._row_ids: Array = np.arange(len(frame))
        self._index = frame.index
        self._inputs: dict[str, Input] = {}
        has_target = all(name in frame.columns for name in self._target_names)
        self._truth = frame[self._target_names] if has_target else None

    def _complete_truth(self) -> pd.DataFrame:
        if self._truth is None:
            raise DataError(f"The data have no target column {listing(self._target_names)} to compare with.")
        return roles.complete(self._truth, "target")

    def _names_for_array(self, width: int) -> list[str]:
        with_identifiers = [name for name in self._table_names if name in self._columns or name in self.left_out]
        for names in (self._table_names, self.feature_names, with_identifiers):
            if len(names) == width:
                return names
        raise DataError(f"The array has {width} columns, but the model has {self.n_features} features.")

    def _read_like_trained(self, name: str, column: Column) -> Column:
        like = self._columns[name]
        if like.was_empty:
            return all_missing(like, len(column))
        if column.kind == like.kind and column.timezone == like.timezone:
            return matchable(name, column, like)
        return read_column_like(name, column.to_series(), like)

    def _positions(self, rows: RowIds | pd.Series[Any]) -> Array:
        return positions_of(rows, self._row_ids, self._index, self.id)


def output_dim_for(task: Task) -> int:
    """Get the width that a network's output must have for a task.

    Args:
        task: The task.

    Returns:
        The number of classes, labels or numeric targets, but 1 for two classes.

    Example:
        >>> tp.output_dim_for(tp.tsk("penguins"))
        3
    """
    return task.output_dim


def require_task(task: object) -> None:
    """Raise unless `task` is one, with the fix for a bare frame."""
    if not isinstance(task, Task):
        raise DataError(
            f"Expected a Task, got {type(task).__name__}. Make one with as_task_classif(frame, target=...) or "
            "as_task_regr. To predict for a frame, use predict_newdata."
        )


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
