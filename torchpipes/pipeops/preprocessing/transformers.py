"""Transformations of several features together."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pydantic
import torch
from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.column import NUMBERS, Column
from torchpipes.data.frames import as_frame
from torchpipes.data.inner_splits import original_ids
from torchpipes.data.inputs import Input
from torchpipes.data.names import as_names, free_names
from torchpipes.data.reading import read_column, read_column_like
from torchpipes.data.task import Task
from torchpipes.errors import DataError, listing
from torchpipes.pipeops.preprocessing.base import ColumnParams, PipeOpPreprocess, builtin
from torchpipes.pipeops.preprocessing.scaling import center_and_scale, standardised

_ROWS = 16384


@builtin
class Pca(PipeOpPreprocess):
    """Replaces numbers by their principal components, `PC1`, `PC2`, and so on."""

    default_id, kinds = "pca", NUMBERS

    class Params(ColumnParams):
        center: bool = True
        scale: bool = False
        rank: PositiveInt | None = Field(None, description="How many components to keep. By default, all.")

    def _fit(self, task: Task) -> tuple[list[tuple[float, float]], Array]:
        values = self.param_vals
        moments = [center_and_scale(column.present()) for column in task.columns.values()]
        moments = [(center * values.center, scale if values.scale else 1.0) for center, scale in moments]
        variances, directions = np.linalg.eigh(sum(block.T @ block for block in self._blocks(task, moments)))
        # A direction in which the training rows do not vary is arbitrary, so it stays at zero.
        directions = (directions * (variances > 1e-12 * variances.max()))[:, ::-1][:, : values.rank]
        signs = np.sign(directions[np.abs(directions).argmax(axis=0), range(directions.shape[1])])
        return moments, directions * signs

    def _transform(self, task: Task, learned: Any) -> Mapping[str, Column]:
        moments, directions = learned
        scores = np.hstack([(directions.T @ block.T).astype(np.float32) for block in self._blocks(task, moments)])
        return {f"PC{number}": Column("numeric", values) for number, values in enumerate(scores, start=1)}

    def _blocks(self, task: Task, moments: list[tuple[float, float]]) -> Iterable[Array]:
        columns = {
            name: column.map(partial(standardised, center=center, scale=scale))
            for (name, column), (center, scale) in zip(task.columns.items(), moments, strict=True)
        }
        for start in range(0, max(task.nrow, 1), _ROWS):
            yield Input(columns, torch.float64).read(start, min(start + _ROWS, task.nrow)).numpy()


@cache
def _untyped_params(names: tuple[str, ...]) -> type[params.Params]:
    fields: dict[str, Any] = dict.fromkeys(names, (Any, Field(None, description="By default, the transformer's own.")))
    return pydantic.create_model("Params", __base__=ColumnParams, **fields)


def _unfitted(transformer: Any) -> Any:
    import sklearn.base

    has_methods = hasattr(transformer, "fit_transform") and hasattr(transformer, "transform")
    if isinstance(transformer, type) or not has_methods:
        raise ValueError("input should be an object with fit_transform and transform, such as PowerTransformer()")
    return sklearn.base.clone(transformer)


def _needs_target(transformer: Any) -> bool:
    from sklearn.base import BaseEstimator
    from sklearn.utils import get_tags

    parts = (transformer, *transformer.get_params().values())
    return any(get_tags(one).target_tags.required for one in parts if isinstance(one, BaseEstimator))


@builtin
class SklearnTransformer(PipeOpPreprocess):
    """Any scikit-learn transformer: `po("sklearn", PowerTransformer(), affect_columns=["income"])`.

    It gets a frame of the affected features, and the target. Its parameters are the op's.
    """

    default_id = "sklearn"

    class Config(params.Params):
        transformer: Annotated[Any, pydantic.AfterValidator(_unfitted)]

    def _schema(self) -> type[params.Params]:
        return _untyped_params(tuple(self.config.transformer.get_params(deep=False)))

    def _fit(self, task: Task) -> Any:
        changed = {name: value for name, value in self.param_set.values.items() if name != "affect_columns"}
        return _unfitted(self.config.transformer).set_params(**changed)

    def _applied(self, task: Task, is_training: bool) -> Task:
        if not (is_training and _needs_target(self.config.transformer)):
            return super()._applied(task, is_training)
        return super()._applied(task._with(_row_ids=original_ids(task)), is_training)._with(_row_ids=task.row_ids)

    def _replacements(self, task: Task, is_training: bool) -> Mapping[str, Mapping[str, Column]]:
        transformer, rows, copies = self.state["learned"], task, None
        if is_training:
            _, first, position = np.unique(task.row_ids, return_index=True, return_inverse=True)
            if len(first) < task.nrow:  # a row's copy would tell a target encoder the row's own target
                rows, copies = task.take(first), position
        frame = rows.data(cols=task.feature_names).reset_index(drop=True)
        result = self._fit_transform(transformer, frame, rows) if is_training else transformer.transform(frame)
        if isinstance(result, pd.DataFrame):
            result = result.set_axis(free_names(as_names(result.columns)), axis=1)
        table = as_frame(result.toarray() if hasattr(result, "toarray") else result)
        if len(table) != rows.nrow:
            raise DataError(f"The transformer must give one row for each of the {rows.nrow}, but gave {len(table)}.")
        if copies is not None:
            table = table.take(copies)
        if is_training:
            columns = [read_column(name, series) for name, series in table.items()]  # type: ignore[arg-type]
            names = self._names(transformer, table, isinstance(result, pd.DataFrame))
            self.state["outputs"] = task.with_columns(dict(zip(names, columns, strict=True))).schema().columns.copy()  # type: ignore[attr-defined]
        outputs = zip(self.state["outputs"].items(), table.items(), strict=True)
        return {
            task.feature_names[0]: {name: read_column_like(name, series, like) for (name, like), (_, series) in outputs}
        }

    def _fit_transform(self, transformer: Any, frame: pd.DataFrame, task: Task) -> Any:
        """Call `fit_transform`, not `fit` and `transform`: a target encoder cross-fits there to avoid leakage."""
        try:
            return transformer.fit_transform(frame, task.truth().to_numpy())
        except (ValueError, TypeError) as error:
            if others := [name for name, kind in task.feature_types.items() if kind not in NUMBERS]:
                raise DataError(
                    f"{type(transformer).__name__} failed: {error}. It was also given {listing(others)}, which are "
                    'not numbers. Choose its features, as with affect_columns=selector_type(["numeric", "integer"]).'
                ) from error
            raise

    def _names(self, transformer: Any, table: pd.DataFrame, is_named: bool) -> list[str]:
        if is_named:
            return list(table.columns)
        try:
            return free_names(as_names(transformer.get_feature_names_out()))
        except AttributeError:  # also from a pipeline, which has the method even if a step lacks it
            return [f"{self.id}.{number}" for number in range(table.shape[1])]
