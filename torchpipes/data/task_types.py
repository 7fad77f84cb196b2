"""The built-in kinds of task: classification, multi-label classification and regression."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch

from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.column import Codebook
from torchpipes.data.frames import with_declared_levels
from torchpipes.data.labels import canonical, unified
from torchpipes.data.prediction import Prediction
from torchpipes.data.reading import read_numbers
from torchpipes.data.task import RowIds, Task
from torchpipes.data.text import refuse_variant_spellings
from torchpipes.errors import DataError, listing

# Cached, as validation needs them in every epoch. The cache is outside the task, so views and pickles do not copy it.
_CLASS_CODES: WeakKeyDictionary[Task, Array] = WeakKeyDictionary()


class TaskClassif(Task):
    """A task that has one class for each row, or one column of probabilities for each class.

    Classes are sorted, or in category order. A binary task has one logit, that of `positive`.

    Args:
        data, target: As for `Task`.
        positive: Which of two classes is the positive one. By default, the last.
        roles: `id`, `weights`, `group` and `features`, as for `Task`.

    Example:
        >>> task = tp.TaskClassif({"age": [30, 50, 40], "churn": ["no", "yes", "no"]}, "churn")
        >>> task.class_names, task.positive
        (['no', 'yes'], 'yes')
    """

    task_type = "classif"
    default_measure = "classif.ce"

    def __init__(self, data: Any, target: Any, *, positive: Hashable | None = None, **roles: Any) -> None:
        super().__init__(data, target, **roles)
        classes = self.class_names
        [positive] = self._as_classes([positive])
        if positive is not None and (len(classes) != 2 or positive not in classes):
            raise DataError(f"positive={positive!r} must be one of exactly two classes, got {listing(classes)}.")
        self.positive_code = 1 if positive is None else classes.index(positive)

    @property
    def classes(self) -> pd.Index[Any]:
        """The classes, with the target's dtype."""
        return self._classes

    @property
    def class_names(self) -> list[Any]:
        return self._classes.tolist()

    @property
    def is_binary(self) -> bool:
        return len(self._classes) == 2

    @property
    def positive(self) -> Any:
        """The class whose logit the network gives, or None with more than two classes."""
        return self.class_names[self.positive_code] if self.is_binary else None

    @property
    def _output_key(self) -> str:  # type: ignore[override]
        return "binary" if self.is_binary else "multiclass"

    def truth(self, rows: RowIds | None = None) -> Any:
        truth = super().truth(rows)
        return truth if isinstance(truth, pd.DataFrame) else _respelled(truth, self._as_classes)

    def _as_classes(self, labels: list[Any]) -> list[Any]:
        """Each label in the Unicode form or float width that its class has."""
        classes = set(self.class_names)
        by_form = {} if classes.issuperset(labels) else {canonical(one): one for one in self.class_names}
        return [label if label in classes else by_form.get(canonical(label), label) for label in labels]

    def class_codes(self) -> Array:
        """Each row's position among the classes, or -1 for a class that training did not have."""
        if self not in _CLASS_CODES:
            _CLASS_CODES[self] = self._read_class_codes()
        return _CLASS_CODES[self].copy()

    def _read_class_codes(self) -> Array:
        if len(self.target_names) > 1:
            most_likely: Array = numeric_truth(self.truth()).argmax(axis=1)
            return most_likely
        codes, labels = pd.factorize(self.truth())
        known = Codebook({label: code for code, label in enumerate(self.class_names)})
        return known.translation(labels.tolist()).astype(np.int64)[codes]

    def weigh_by_class(self, values: Array) -> Array:
        """For each row, the entry of `values` for its class, or the expectation under its class probabilities.

        `values` has the shape `(classes,)` or `(rows, classes)`.
        """
        table = values if values.ndim == 2 else np.broadcast_to(values, (self.nrow, len(self._classes)))
        if len(self.target_names) > 1:
            return np.asarray((numeric_truth(self.truth()) * table).sum(axis=1))
        return table[np.arange(self.nrow), self.known_class_codes()]

    def class_totals(self) -> Array:
        """The number of rows in each class, or the sum of their weights."""
        if len(self.target_names) > 1:
            return np.asarray(
                (np.ones(self.nrow) if self.weights is None else self.weights) @ numeric_truth(self.truth())
            )
        return np.bincount(self.known_class_codes(), self.weights, len(self._classes)).astype(float)

    def known_class_codes(self) -> Array:
        """Like `class_codes`, but a class that training did not have is an error."""
        codes = self.class_codes()
        if (codes == MISSING).any():
            new = self.truth()[codes == MISSING].unique().tolist()
            raise DataError(f"The classes {listing(new)} are not among those of training, {listing(self.class_names)}.")
        return codes

    def encode_target(self) -> torch.Tensor:
        if self.is_binary:
            return torch.from_numpy(self.weigh_by_class(np.eye(2)[self.positive_code])).float().unsqueeze(1)
        if len(self.target_names) > 1:
            return torch.from_numpy(numeric_truth(self.truth())).float()
        return torch.from_numpy(self.known_class_codes())

    def schema_fields(self) -> dict[str, Any]:
        return {**super().schema_fields(), "classes": self.classes, "positive": self.positive_code}

    @classmethod
    def from_schema_fields(cls, fields: Mapping[str, Any]) -> Self:
        task = super().from_schema_fields(fields)
        task._classes, task.positive_code = pd.Index(fields["classes"]), fields["positive"]
        return task

    def strata(self) -> Array:
        return self.class_codes()

    def check_trainable(self) -> None:
        super().check_trainable()
        if len(self.target_names) == 1 and self.truth().nunique() < 2:
            raise DataError(f"All training rows have the class {self.truth().tolist()[0]!r}; at least two are needed.")

    def _check_target(self, truth: pd.DataFrame) -> pd.DataFrame:
        if truth.shape[1] == 1:
            labels = _respelled(with_declared_levels(truth.iloc[:, 0]), unified)
            self._classes = _read_classes(labels)
            return labels.to_frame()
        self._classes = truth.columns
        shares = numeric_truth(truth)
        if (bad := (shares < 0).any(axis=1) | (np.abs(shares.sum(axis=1) - 1) > 0.02)).any():
            raise DataError(
                f"Several target columns are class probabilities, which sum to 1, but a row has "
                f"{shares[bad][0].tolist()}. For true-or-false columns, use as_task_multilabel, and for "
                "other numbers as_task_regr."
            )
        return _like(truth, shares / shares.sum(axis=1, keepdims=True))

    def _describe_target(self) -> str:
        positive = f"; positive: {self.positive!r}" if self.is_binary else ""
        return f"{super()._describe_target()} (classes: {listing(self.class_names)}{positive})"


class TaskMultilabel(Task):
    """A task with one target column for each label, true where the label applies.

    Args:
        data, id, weights, group, features: As for `Task`.
        target: The names of the label columns, or their values: True and False, or 1 and 0.

    Example:
        >>> tp.TaskMultilabel({"x": [0, 1], "cat": [1, 0], "dog": [1, 1]}, ["cat", "dog"]).output_dim
        2
    """

    task_type = "multilabel"
    default_measure = "multilabel.hamming"
    _output_key = "multilabel"

    def encode_target(self) -> torch.Tensor:
        return torch.from_numpy(numeric_truth(self.truth())).float()

    def _check_target(self, truth: pd.DataFrame) -> pd.DataFrame:
        for name, series in truth.items():
            if bad := [value for value in series.unique().tolist() if value not in (0, 1, "0", "1")]:
                raise DataError(
                    f"The label {name!r} must be True or False, or 1 or 0, got {bad[0]!r}. "
                    f"Compare the column with the one of {listing(series.unique().tolist(), 5)} that means True."
                )
        return truth


class TaskRegr(Task):
    """A task with one or several numeric targets.

    Args:
        data, target, id, weights, group, features: As for `Task`.

    Example:
        >>> tp.TaskRegr({"area": [50, 80], "rent": [700, 1000]}, "rent").truth().tolist()
        [700.0, 1000.0]
    """

    task_type = "regr"
    default_measure = "regr.mse"
    _output_key = "numbers"

    def with_target_transform(self, forward: Callable[[Array], Any], inverse: Callable[[Array], Any]) -> Self:
        """The task on which a network learns `forward(target)`. Predictions go through `inverse`."""
        return self._with(_transforms=(*self._transforms, (forward, inverse)))

    def encode_target(self) -> torch.Tensor:
        target = numeric_truth(self.truth())  # in double precision until it is scaled
        for forward, _ in self._transforms:
            with np.errstate(all="ignore"):
                transformed = np.array(forward(target), dtype=np.float64).reshape(target.shape)
            if not (finite := np.isfinite(transformed)).all():
                raise DataError(f"The target's transformation is not finite for the value {target[~finite][0]}.")
            target = transformed
        return torch.from_numpy(target)

    def prediction(self, output: torch.Tensor) -> Prediction:
        prediction = super().prediction(output)
        for inverse in self.target_inverses:
            prediction.values = np.asarray(inverse(prediction.values)).reshape(prediction.values.shape)
        return prediction

    def _check_target(self, truth: pd.DataFrame) -> pd.DataFrame:
        return _like(truth, numeric_truth(truth))


def as_task_classif(data: Any, target: Any, *, positive: Hashable | None = None, **roles: Any) -> TaskClassif:
    """Make a classification task from a table.

    Args:
        data: A pandas, polars or Arrow table, a numpy array, or a dict of columns.
        target: The name of the column of classes, or its values. Several columns are class probabilities.
        positive: Which of two classes is the positive one. By default, the last.
        roles: `id`, `weights`, `group` and `features`, as for `Task`.

    Returns:
        A `TaskClassif`.

    Example:
        >>> tp.as_task_classif({"age": [30, 50, 40], "churn": ["no", "yes", "no"]}, "churn")
        <TaskClassif task: 3 rows, 1 features>
          target: 'churn' (classes: 'no', 'yes'; positive: 'yes')
          integer (1): 'age'
    """
    return TaskClassif(data, target, positive=positive, **roles)


def as_task_multilabel(data: Any, target: Any, **roles: Any) -> TaskMultilabel:
    """Make a task with several true-or-false targets from a table.

    Args:
        data: A pandas, polars or Arrow table, a numpy array, or a dict of columns.
        target: The names of the label columns, or their values: True and False, or 1 and 0.
        roles: `id`, `weights`, `group` and `features`, as for `Task`.

    Returns:
        A `TaskMultilabel`.

    Example:
        >>> tp.as_task_multilabel({"x": [0, 1], "cat": [1, 0], "dog": [1, 1]}, ["cat", "dog"])
        <TaskMultilabel task: 2 rows, 1 features>
          target: 'cat', 'dog'
          integer (1): 'x'
    """
    return TaskMultilabel(data, target, **roles)


def as_task_regr(data: Any, target: Any, **roles: Any) -> TaskRegr:
    """Make a regression task from a table.

    Args:
        data: A pandas, polars or Arrow table, a numpy array, or a dict of columns.
        target: The name of the target column, a list of names, or the target's values.
        roles: `id`, `weights`, `group` and `features`, as for `Task`.

    Returns:
        A `TaskRegr`.

    Example:
        >>> tp.as_task_regr({"area": [50, 80], "rent": [700, 1000]}, "rent", id="flats")
        <TaskRegr flats: 2 rows, 1 features>
          target: 'rent'
          integer (1): 'area'
    """
    return TaskRegr(data, target, **roles)


def numeric_truth(truth: pd.Series[Any] | pd.DataFrame) -> Array:
    """Target columns as a new matrix of finite numbers."""
    frame = pd.DataFrame(truth)
    matrix = np.empty(frame.shape)
    for position, (name, series) in enumerate(frame.items()):
        matrix[:, position] = read_numbers(str(name), series)
        if not np.isfinite(matrix[:, position]).all():
            raise DataError(f"The target {name!r} has blank or infinite values. Drop those rows.")
    return matrix


def _like(frame: pd.DataFrame, values: Array) -> pd.DataFrame:
    return pd.DataFrame(values, frame.index, frame.columns)


def _respelled(labels: pd.Series[Any], forms_of: Callable[[list[Any]], Sequence[Any]]) -> pd.Series[Any]:
    """The labels, each replaced by its form from `forms_of`. Plain numeric labels are whole, so they stay."""
    if isinstance(labels.dtype, pd.CategoricalDtype):
        found = labels.dtype.categories.tolist()
    else:
        found = [] if labels.dtype.kind in "iufb" else labels.drop_duplicates().tolist()
    if (forms := forms_of(found)) == found:
        return labels
    merged = labels.astype(object).map(dict(zip(found, forms, strict=True)))
    if isinstance(labels.dtype, pd.CategoricalDtype):
        return merged.astype(pd.CategoricalDtype(pd.Index(forms).unique(), labels.dtype.ordered))
    return merged.astype(labels.dtype)


def _read_classes(labels: pd.Series[Any]) -> pd.Index[Any]:
    name = str(labels.name)
    if isinstance(labels.dtype, pd.CategoricalDtype):
        classes: pd.Index[Any] = pd.CategoricalIndex(labels.dtype.categories, dtype=labels.dtype)
    else:
        try:
            classes = pd.Index(labels.drop_duplicates(), name=None).sort_values().rename(None)
        except TypeError:
            raise DataError(f"The target {name!r} mixes types, as in {listing(labels.head(50))}.") from None
        refuse_variant_spellings(name, classes)
        for label in classes:
            if isinstance(label, str) and not label.strip():
                raise DataError(f"The target {name!r} is blank in some rows. Drop them.")
            if isinstance(label, float) and not label.is_integer():
                raise DataError(
                    f"The target {name!r} has fractions such as {label}. Use as_task_regr, or declare them "
                    'as classes with .astype("category").'
                )
    if len(classes) < 2:
        raise DataError(f"The target {name!r} has only the class {listing(classes)}; at least two are needed.")
    return classes
