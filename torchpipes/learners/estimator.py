"""Any scikit-learn estimator as a learner. scikit-learn takes long to import, so only its users wait for it."""

from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pydantic
import torch

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.column import NUMBERS
from torchpipes.data.identifiers import without_identifiers
from torchpipes.data.prediction import Prediction, PredictionClassif, PredictionMultilabel
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskRegr
from torchpipes.errors import DataError
from torchpipes.graph.graph import Graph, as_graph
from torchpipes.learners.learner import Learner, SeedParams
from torchpipes.params.signature import takes_any_keyword
from torchpipes.registry.lookups import po, ppl
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.randomness import seed_for, seeded


@cache
def _untyped_params(names: tuple[str, ...]) -> type[params.Params]:
    field = (Any, pydantic.Field(None, description="By default, the estimator's own."))
    fields: dict[str, Any] = {name.replace("__", "."): field for name in names if name != "seed"}
    return pydantic.create_model("Params", __base__=SeedParams, **fields)


def _predicts(estimator: Any) -> bool:
    """A stack whose final estimator is the default has no `predict` until it is fitted."""
    from sklearn.base import ClassifierMixin, RegressorMixin

    return hasattr(estimator, "predict") or isinstance(_last_step(estimator)[1], ClassifierMixin | RegressorMixin)


def _unfitted(estimator: Any) -> Any:
    from sklearn.base import clone

    if isinstance(estimator, type) or not _predicts(estimator):
        raise ValueError("input should be an object with fit and predict, such as RandomForestClassifier()")
    return clone(estimator)


def _preprocessing(given: Any) -> Any:
    return given if given is None or isinstance(given, str) else as_graph(given)


class SklearnLearner(Learner):
    """A scikit-learn classifier or regressor. Its parameters are the learner's; `estimator` is the fitted copy."""

    takes_weights = True  # `_weights` asks the estimator

    class Config(params.Params):
        estimator: Annotated[Any, pydantic.AfterValidator(_unfitted)]
        preprocess: Annotated[Graph | Literal["auto"] | None, pydantic.BeforeValidator(_preprocessing)] = "auto"

    class State(NamedTuple):
        estimator: Any
        preprocessing: Graph
        schema: Task

    @property
    def task_types(self) -> tuple[str, ...]:
        from sklearn.base import is_classifier, is_regressor

        estimator = self.config.estimator
        return ("classif", "multilabel") * (not is_regressor(estimator)) + ("regr",) * (not is_classifier(estimator))

    @property
    def estimator(self) -> Any:
        """The fitted estimator."""
        return self.state.estimator

    def _default_id(self) -> str:
        return type(_last_step(self.config.estimator)[1]).__name__

    def _schema(self) -> type[params.Params]:
        if "_names" not in vars(self):
            self._names = tuple(self.config.estimator.get_params())
        return _untyped_params(self._names)

    def _usable(self, task: Task) -> Task:
        return without_identifiers(task) if self._chooses_preprocessing else task

    @property
    def _chooses_preprocessing(self) -> bool:
        in_pipeline, _ = _last_step(self.config.estimator)
        return self.config.preprocess == "auto" and not in_pipeline

    def _fit(self, task: Task, seed: int) -> State:
        values = {name.replace(".", "__"): value for name, value in self.param_set.values.items() if name != "seed"}
        estimator = _unfitted(_unfitted(self.config.estimator).set_params(**values))
        own_seed = seed_for("network", seed)
        unseeded = [name for name, v in estimator.get_params().items() if name.endswith("random_state") and v is None]
        estimator.set_params(**dict.fromkeys(unseeded, own_seed))
        preprocessing = self._preprocessing_for(task)
        with seeded(own_seed, borrowing=needed_by(estimator, preprocessing, task)):
            [prepared] = preprocessing.train(task)
            estimator.fit(_features(prepared), _target(prepared), **self._weights(estimator, prepared))
        return self.State(estimator, preprocessing, task.schema())

    def _predict(self, task: Task) -> Prediction:
        estimator, preprocessing, _ = self.state
        [task] = preprocessing.predict(task)
        features, task = _features(task), task.without_features()
        if isinstance(task, TaskRegr):
            return task.prediction(torch.tensor(estimator.predict(features)).reshape(task.nrow, -1))
        if isinstance(task, TaskClassif):
            return PredictionClassif(task, _class_probabilities(estimator, features, task))
        return PredictionMultilabel(task, _label_probabilities(estimator, features))

    def _preprocessing_for(self, task: Task) -> Graph:
        chosen = self.config.preprocess
        if chosen == "auto":
            is_plain = all(kind in NUMBERS for kind in task.feature_types.values()) and not any(
                task.missings().values()
            )
            chosen = _robustify(self.config.estimator) if self._chooses_preprocessing and not is_plain else None
        return as_graph(chosen or po("nop"))

    def _weights(self, estimator: Any, task: Task) -> dict[str, Array]:
        from sklearn.utils.validation import has_fit_parameter

        if task.weights is None:
            return {}
        prefix, last = _last_step(estimator)
        passes_arguments_on = takes_any_keyword(last.fit)  # as ensembles do
        if not (has_fit_parameter(last, "sample_weight") or passes_arguments_on):
            raise DataError(f"The task has row weights, but {self.id} takes no sample_weight.")
        return {f"{prefix}sample_weight": task.weights.copy()}


def _robustify(estimator: Any) -> Graph:
    """A linear model needs its features linear. Others get them respaced where a tree's float32 would lose them."""
    if type(estimator).__module__.startswith("sklearn.linear_model"):
        return as_graph(ppl("robustify", respace=False))
    graph: Graph = ppl("robustify")
    graph.param_set.set_values({"respace.tolerance": 1e6, "respace.reach": 1e30})
    return graph


def _last_step(estimator: Any) -> tuple[str, Any]:
    """What predicts in the end, and the prefix of its arguments."""
    from sklearn.pipeline import Pipeline

    if isinstance(estimator, Pipeline):
        return f"{estimator.steps[-1][0]}__", estimator.steps[-1][1]
    return "", estimator


def _features(task: Task) -> pd.DataFrame:
    if lazy := [name for name, kind in task.feature_types.items() if kind == "lazy_tensor"]:
        raise DataError(f"scikit-learn takes no lazy tensors such as {lazy[0]!r}. Leave them out with task.select.")
    return task.data(cols=task.feature_names)


def _target(task: Task) -> Array:
    if isinstance(task, TaskClassif):
        labels: Array = np.asarray(task.class_names)[task.known_class_codes()]
        return labels
    target = task.encode_target().squeeze(1).numpy()
    return target if isinstance(task, TaskRegr) else target.astype(int)


def _class_probabilities(estimator: Any, features: pd.DataFrame, task: TaskClassif) -> Array:
    """One column for each class of the task, also for those that the training rows lacked."""
    labels = np.asarray(task.class_names)
    if not hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict(features)[:, None] == labels, dtype=float)
    return np.asarray(estimator.predict_proba(features) @ (estimator.classes_[:, None] == labels), dtype=float)


def _label_probabilities(estimator: Any, features: pd.DataFrame) -> Array:
    if not hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict(features), dtype=float).reshape(len(features), -1)
    found = estimator.predict_proba(features)
    if isinstance(found, list):  # one table for each label
        return np.column_stack([table @ values for table, values in zip(found, estimator.classes_, strict=True)])
    return np.asarray(found, dtype=float)
