"""The bases of preprocessing ops, for users' own too."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from torchpipes import params
from torchpipes.data.column import TABULAR, Column, Kind
from torchpipes.data.frames import require_columns
from torchpipes.data.names import free_names
from torchpipes.data.selectors import Selector, SelectorParam
from torchpipes.data.task import Task
from torchpipes.errors import DataError, listing
from torchpipes.graph.pipeop import PipeOp
from torchpipes.registry.lookups import mlr_pipeops

builtin = mlr_pipeops.builtin


class ColumnParams(params.Params):
    """Base for the `Params` of a preprocessing op, with the one parameter that all of them have.

    Attributes:
        affect_columns: A selector or column names. Of those, the op takes the kinds that it can work on.

    Example:
        >>> class Clip(tp.PipeOpColumnwise):
        ...     class Params(tp.ColumnParams):
        ...         limit: float = 3.0
        >>> Clip(affect_columns=["year"]).param_set.ids()
        ['affect_columns', 'limit']
    """

    affect_columns: SelectorParam | None = Field(
        None, description="A selector or names. Of those, the op takes the kinds that it can work on."
    )


class PipeOpPreprocess(PipeOp):
    """Base of the ops that replace some features by others. A subclass defines `_fit` and `_transform`.

    Both get the task with only the affected features: those of `kinds` that `affect_columns` chooses.

    Attributes:
        kinds: The feature types that the op works on.
        keeps_values: The new features carry the old ones' information, so those count as used by the network.

    Example:
        >>> class Total(tp.PipeOpPreprocess):
        ...     kinds = ("numeric", "integer")
        ...     def _transform(self, task, learned):
        ...         return {"total": tp.Column("numeric", sum(one.read() for one in task.columns.values()))}
        >>> Total().train([tp.tsk("penguins")])[0].feature_names
        ['island', 'total', 'sex']
    """

    kinds: ClassVar[tuple[Kind, ...]] = TABULAR
    keeps_values: ClassVar[bool] = True  # the new features stand for the old ones
    Params: ClassVar[type[params.Params]] = ColumnParams

    input_types = output_types = (Task, Task)

    def _fit(self, task: Task) -> Any:
        """What to learn from the training rows."""
        return None

    def _transform(self, task: Task, learned: Any) -> Mapping[str, Column]:
        """The features that take the place of the affected ones."""
        raise NotImplementedError(f"{type(self).__name__} must define _transform.")

    def _train(self, inputs: list[Task]) -> list[Task]:
        task = inputs[0]
        selector = dict(self.param_vals).get("affect_columns")
        chosen = task if selector is None else task.select(selector(task))
        affected = task.with_columns({name: one for name, one in chosen.columns.items() if self._affects(one)})
        is_by_name = isinstance(selector, Selector) and selector.rule == "name"
        if is_by_name and (skipped := [name for name in chosen.columns if name not in affected.columns]):
            raise DataError(
                f"affect_columns names {listing(skipped)}, but {self.id} cannot take {chosen.columns[skipped[0]].kind} "
                f"features. Leave it out{self._how_to_convert(chosen.columns[skipped[0]])}."
            )
        self.state = {"features": affected.feature_names, "learned": self._fit(affected) if affected.columns else None}
        return [self._applied(task, is_training=True)]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [self._applied(inputs[0], is_training=False)]

    def _affects(self, column: Column) -> bool:
        return column.kind in self.kinds

    def _how_to_convert(self, column: Column) -> str:
        is_taken_as_labels = column.kind in TABULAR and self._affects(replace(column, kind="factor"))
        return ', or declare its values as labels with .astype("category")' if is_taken_as_labels else ""

    def _applied(self, task: Task, is_training: bool) -> Task:
        affected = trained_columns(task, self.state["features"], self.kinds)
        if not affected:
            return task
        replacements = self._replacements(task.with_columns(affected), is_training)
        if is_training and (renamed := _renamed(task, affected, replacements)):
            self.state["renamed"] = renamed
        renamed = self.state.get("renamed", {})
        columns: dict[str, Column] = {}
        for name, column in task.columns.items():
            for new_name, new in replacements.get(name, {}).items() if name in affected else [(name, column)]:
                if (new_name := renamed.get((name, new_name), new_name)) in columns:
                    raise DataError(f"The feature {new_name!r} was not there in training. Drop that column.")
                columns[new_name] = new
        return task.with_columns(columns, made_from=affected.keys() - columns if self.keeps_values else ())

    def _replacements(self, task: Task, is_training: bool) -> Mapping[str, Mapping[str, Column]]:
        """The new features, by the name of the old one at whose place they go."""
        return {task.feature_names[0]: self._transform(task, self.state["learned"])}


class PipeOpColumnwise(PipeOpPreprocess):
    """Base of the ops that work on each feature alone. A subclass defines `_fit_column` and `_transform_column`.

    Example:
        >>> class Center(tp.PipeOpColumnwise):
        ...     kinds = ("numeric", "integer")
        ...     def _fit_column(self, name, column):
        ...         return column.present().mean()
        ...     def _transform_column(self, name, column, learned):
        ...         return {name: column.map(lambda values: values - learned)}
        >>> [task] = Center().train([tp.as_task_regr({"x": [1, 3], "y": [0, 1]}, "y")])
        >>> task.data()["x"].tolist()
        [-1.0, 1.0]
    """

    def _fit_column(self, name: str, column: Column) -> Any:
        """What to learn from one feature's training rows."""
        return None

    def _transform_column(self, name: str, column: Column, learned: Any) -> Mapping[str, Column]:
        """The features that take its place. `column.map` makes them without copying."""
        raise NotImplementedError(f"{type(self).__name__} must define _transform_column.")

    def _fit(self, task: Task) -> dict[str, Any]:
        return {name: self._fit_column(name, column) for name, column in task.columns.items()}

    def _replacements(self, task: Task, is_training: bool) -> Mapping[str, Mapping[str, Column]]:
        learned = self.state["learned"]
        return {name: self._transform_column(name, column, learned[name]) for name, column in task.columns.items()}


def _renamed(
    task: Task, affected: Collection[str], replacements: Mapping[str, Mapping[str, Column]]
) -> dict[tuple[str, str], str]:
    """A free name for each new feature whose own is taken, by the feature that it replaces and its own name."""
    staying = [name for name in task.columns if name not in affected or name in replacements.get(name, ())]
    made = [(name, new_name) for name, new in replacements.items() for new_name in new if new_name != name]
    names = free_names([new_name for _, new_name in made], [*staying, *task.target_names])
    return {key: name for key, name in zip(made, names, strict=True) if name != key[1]}


def trained_columns(task: Task, names: Collection[str], kinds: Collection[Kind]) -> dict[str, Column]:
    """The features that an op was trained on, which must be there and of its kinds."""
    available = task.columns
    require_columns(names, available, "feature")
    columns = {name: available[name] for name in names}
    if changed := [name for name, column in columns.items() if column.kind not in kinds]:
        raise DataError(f"The features {listing(changed)} have another type than in training.")
    return columns
