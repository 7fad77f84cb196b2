"""A learner as a scikit-learn estimator."""

from __future__ import annotations

from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_is_fitted, validate_data

from torchpipes.data.arrays import Array
from torchpipes.data.frames import as_frame
from torchpipes.data.names import free_name
from torchpipes.data.prediction import PredictionClassif
from torchpipes.data.roles import refuse_copies_of_target
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskMultilabel, TaskRegr
from torchpipes.errors import DataError, ParamError
from torchpipes.learners.conversion import to_learner
from torchpipes.learners.learner import Learner

_OWN_PARAMETERS = ("learner", "random_state")


class _LearnerEstimator(BaseEstimator):  # type: ignore[misc]
    learner_: Learner

    def __init__(self, learner: Learner, random_state: int | np.random.RandomState | None = None) -> None:
        self.learner = learner
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """`learner` and `random_state`, and if `deep` the learner's parameters, with `__` for each dot."""
        nested = self.learner.param_set.get_values() if deep and isinstance(self.learner, Learner) else {}
        return {**{name.replace(".", "__"): value for name, value in nested.items()}, **super().get_params(deep=False)}

    def set_params(self, **values: Any) -> Self:
        """Set parameters by the names of `get_params`. The learner's go to a copy of it, and of `learner_`."""
        is_same_model = self.__sklearn_is_fitted__() and values.get("learner", self.learner) is self.learner
        super().set_params(**{name: values.pop(name) for name in _OWN_PARAMETERS if name in values})
        if values:
            self.learner = self.learner.clone(param_vals=values)
            if is_same_model:  # a threshold applies at once
                self.learner_ = self.learner_.clone(param_vals=values)
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a copy of the learner, `learner_`, on a table or an array. Rows of weight 0 are left out."""
        features = self._features(X, y, is_training=True)
        if isinstance(y, pd.Series) and not y.hasnans:
            y = y.to_numpy()  # check_array would turn nullable integers and booleans into floats
        y = check_array(y, dtype=None, ensure_2d=False, ensure_min_samples=2, input_name="y", estimator=self)
        y = self._checked_target(y)
        check_consistent_length(features, y, sample_weight)
        free = partial(free_name, taken=features.columns)
        targets = {free(f"y{number or ''}"): values for number, values in enumerate(y.reshape(len(y), -1).T)}
        weights = {} if sample_weight is None else {free("sample_weight"): _checked_weights(sample_weight)}
        frame = pd.concat([features, pd.DataFrame({**targets, **weights}, features.index)], axis=1)
        if hasattr(self, "feature_names_in_"):
            refuse_copies_of_target(frame, list(features.columns), list(targets))
        task = self._task_type(y)(frame, list(targets), weights=next(iter(weights), None))
        learner = self.learner.untrained()
        if self.random_state is not None:
            learner.param_set["seed"] = _seed(self.random_state)
        self.learner_ = learner.train(task, None if task.weights is None else task.weights > 0)
        self._names = features.columns
        self._keep(task, y)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True  # the learner's graph decides
        return tags

    def _features(self, X: Any, y: Any = "no_validation", *, is_training: bool = False) -> pd.DataFrame:
        """A table keeps its column types. Anything else must pass for an array."""
        if not nw.dependencies.is_into_dataframe(X):
            dtype = object if isinstance(X, list) and np.asarray(X).dtype.kind == "U" else None  # keeps numbers
            X = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X", estimator=self)
        elif any(isinstance(name, tuple) for name in X.columns):
            X = as_frame(X)  # scikit-learn checks the columns' names and order only if they are text
        validate_data(self, X, y, reset=is_training, skip_check_array=True)
        features = as_frame(X)
        if features.empty:
            raise DataError(f"X needs at least one row and one column, but has the shape {features.shape}.")
        return features

    def _prediction(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.learner_.predict_newdata(self._features(X).set_axis(self._names, axis=1))

    def _checked_target(self, y: Array) -> Array:
        return y

    def _task_type(self, y: Array) -> type[Task]:
        raise NotImplementedError

    def _keep(self, task: Task, y: Array) -> None:
        """Note what is needed to give predictions the form of `y`."""
        raise NotImplementedError


class LearnerClassifier(ClassifierMixin, _LearnerEstimator):  # type: ignore[misc]
    """A learner as a classifier, for one label a row or a matrix of 0 and 1. Get one from `as_sklearn`.

    Attributes:
        learner_: The trained learner, with its `network` and `history`.
        classes_: The labels, in the order of `predict_proba`'s columns.

    Args:
        learner: An untrained learner, of which `fit` trains a copy.
        random_state: If set, it takes the place of the learner's `seed`.

    Example:
        >>> estimator = tp.LearnerClassifier(tp.lrn("classif.mlp", epochs=1))
        >>> estimator.fit([[0], [1], [2]], ["a", "b", "b"]).classes_.tolist()
        ['a', 'b']
    """

    def predict(self, X: Any) -> Array:
        """The labels, as they were in `y`. The learner's `threshold` holds."""
        prediction = self._prediction(X)
        if isinstance(prediction, PredictionClassif):
            return np.asarray(self.classes_[prediction.response_codes()])
        return np.asarray(prediction.response, dtype=self._target_dtype)

    def predict_proba(self, X: Any) -> Array:
        """One column for each of `classes_`."""
        return np.ascontiguousarray(self._prediction(X).values)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _checked_target(self, y: Array) -> Array:
        check_classification_targets(y)
        return y if is_multilabel(y) else np.asarray(column_or_1d(y, warn=True))

    def _task_type(self, y: Array) -> type[Task]:
        return TaskClassif if y.ndim == 1 else TaskMultilabel

    def _keep(self, task: Task, y: Array) -> None:
        self._target_dtype = y.dtype
        self.classes_ = np.array(task.class_names, y.dtype) if isinstance(task, TaskClassif) else np.arange(y.shape[1])


class LearnerRegressor(RegressorMixin, _LearnerEstimator):  # type: ignore[misc]
    """A learner as a regressor, for one or several targets. Get one from `as_sklearn`.

    Attributes:
        learner_: The trained learner, with its `network` and `history`.

    Args:
        learner: An untrained learner, of which `fit` trains a copy.
        random_state: If set, it takes the place of the learner's `seed`.

    Example:
        >>> estimator = tp.LearnerRegressor(tp.lrn("regr.mlp", epochs=1))
        >>> estimator.fit([[0], [1], [2]], [5, 7, 9]).predict([[3]]).shape
        (1,)
    """

    def predict(self, X: Any) -> Array:
        """The predicted values, with as many axes as `y` had."""
        return np.asarray(self._prediction(X).values).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _task_type(self, y: Array) -> type[Task]:
        return TaskRegr

    def _keep(self, task: Task, y: Array) -> None:
        self._target_shape = y.shape[1:]


def as_sklearn(
    learner: Any, task_type: Literal["classif", "regr"] | None = None, **values: Any
) -> LearnerClassifier | LearnerRegressor:
    """An unfitted scikit-learn estimator that trains a copy of the learner.

    Its parameters are the learner's, with `__` for each dot (`linear__out_features`), and `random_state`,
    which if set takes the place of `seed`.

    Args:
        learner: A learner, its key, or a graph that ends in a model op.
        task_type: Needed only if the learner is for any kind of task, as with `po("torch_model")`.
        values: Parameter values.

    Returns:
        A classifier or a regressor, for pipelines, searches and all else that takes one.

    Example:
        >>> tp.as_sklearn("classif.mlp", opt__lr=0.01).get_params()["opt__lr"]
        0.01
    """
    learner = to_learner(learner)
    kinds = {"classif": LearnerClassifier, "regr": LearnerRegressor}
    possible = [kind for kind in kinds if kind in (learner.task_types or kinds)]
    chosen = [kind for kind in possible if task_type in (None, kind)]
    if len(chosen) != 1:
        options = " or ".join(f"task_type={kind!r}" for kind in possible)
        raise ParamError(f"{learner.id} takes {options}, got {task_type!r}.")
    return kinds[chosen[0]](learner).set_params(**values)


def _checked_weights(sample_weight: Any) -> Array:
    weights: Array = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.ndim != 1 or not weights.any():
        raise DataError("sample_weight must have one number a row, and not every weight may be zero.")
    return weights


def _seed(random_state: Any) -> int:
    """An integer is the seed itself, so that the fit equals that of the learner with this `seed`."""
    return int(random_state if isinstance(random_state, Integral) else check_random_state(random_state).randint(2**31))
