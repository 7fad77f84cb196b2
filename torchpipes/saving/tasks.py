"""A task's schema and what ops know of its columns. No row is ever described."""

from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchpipes.data.column import Codebook, Column
from torchpipes.data.inputs import Input
from torchpipes.data.prediction import Prediction
from torchpipes.data.selectors import Selector
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskMultilabel, TaskRegr
from torchpipes.errors import LoadError, SaveError
from torchpipes.graph.outline import Outline
from torchpipes.saving.forms import Fields, Form, attributes
from torchpipes.saving.values import checked_zone
from torchpipes.shapes import Shape, is_known

_TYPES = {kind.task_type: kind for kind in (TaskClassif, TaskMultilabel, TaskRegr)}
_OF_THE_ROWS = ("data", "rows", "steps", "levels", "loader")
_STAND_IN_ROWS = 256
_MAX_LEVELS = 2**26


def _describe_column(column: Column) -> Fields:
    if len(column):
        raise SaveError("A column holds rows, which a file never does. Keep what was learned from it instead.")
    own = [one for one in fields(column) if one.name not in _OF_THE_ROWS]
    return {one.name: value for one in own if (value := getattr(column, one.name)) != one.default}


def _restore_column(timezone: Any = None, **known: Any) -> Column:
    return Column(data=np.empty(0), timezone=checked_zone(timezone), **known)


def _describe_task(task: Task) -> Fields:
    fields = task.schema_fields()
    if type(task) in _TYPES.values():
        return {"type": task.task_type, **fields}
    usual = {*vars(type(task).from_schema_fields(fields)), *vars(Task)}
    added = {name: value for name, value in vars(task.schema()).items() if name not in usual}
    return {"type": type(task), **fields, "attributes": added}


def _restore_task(type: Any, attributes: dict[str, Any] | None = None, **fields: Any) -> Task:
    kind = _TYPES[type] if isinstance(type, str) else type
    if not issubclass(kind, Task):
        raise LoadError(f"it takes {kind.__name__} for a kind of task")
    task: Task = kind.from_schema_fields(fields)
    added = {name: one for name, one in (attributes or {}).items() if not callable(getattr(kind, name, 0))}
    vars(task).update(added | vars(task))
    return task


@dataclass(frozen=True, eq=False)
class _MadeUpInput(Input):
    shape: Shape

    def read(self, start: int, stop: int) -> torch.Tensor:
        if self.shape[1:] == (len(self.columns),):
            return super().read(start, stop)
        sizes = [int(size) if is_known(size) else 1 for size in self.shape[1:]]  # of a lazy tensor
        return torch.rand(stop - start, *sizes).to(self.dtype)


def stand_in(schema: Task, id: str, outline: Outline) -> Task:
    """The task after an ingress op, with made-up rows. Layers get their sizes from it, and then the stored weights."""
    numbers, codes = np.linspace(0.5, 1.5, _STAND_IN_ROWS), np.arange(_STAND_IN_ROWS)
    columns = {}
    for name, (kind, n_levels) in outline.features.items():
        if n_levels > _MAX_LEVELS:
            raise LoadError(f"the feature {name!r} has more than {_MAX_LEVELS:,} levels")
        is_categorical = Column(kind, numbers).is_categorical
        data = np.minimum(codes, n_levels - 1) if is_categorical else numbers
        columns[name] = Column(kind, data, range(n_levels))
    task = schema.with_made_up_rows(columns, pd.DataFrame(_made_up_truth(schema, numbers, codes), index=codes))
    assert outline.shape.dtype is not None
    return task.with_input(
        id, _MadeUpInput({name: columns[name] for name in outline.taken}, outline.shape.dtype, outline.shape)
    )


def _made_up_truth(schema: Task, numbers: Any, codes: Any) -> dict[Hashable, Any]:
    names = schema.target_names
    if isinstance(schema, TaskClassif) and len(names) == 1:
        return {names[0]: schema.classes[codes % len(schema.classes)]}
    return dict.fromkeys(names, numbers if isinstance(schema, TaskRegr) else codes % 2)


FORMS = [
    Form("schema", Task, _describe_task, _restore_task),
    Form("column", Column, _describe_column, _restore_column),
    Form("codebook", Codebook, attributes("codes", "unknown", "missing"), Codebook),
    Form("selector", Selector, attributes("rule", "arguments"), Selector),
    Form("input", Outline, attributes("shape", "features", "taken"), Outline),
    Form("rows", Prediction, attributes(), lambda: None),
]
