"""Scores of a prediction, on scikit-learn's metrics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch

from torchpipes import params
from torchpipes.data.column import ALL
from torchpipes.errors import DataError, ParamError, ignoring_warnings, listing
from torchpipes.params.signature import named_arguments, signature_of
from torchpipes.registry.lookups import msr

if TYPE_CHECKING:
    from torchpipes.data.prediction import Prediction
    from torchpipes.data.task import Task

PredictType = Literal["response", "prob"]


class Measure(params.Configurable):
    """Base of the scores of a prediction. A subclass defines `_score`, and may declare `Params`.

    Attributes:
        minimize: Whether lower is better. None if that is unknown.
        predict_type: What is scored: "response" or "prob".
        task_types: The kinds of task that it applies to, or None for all.

    Example:
        >>> class MaxError(tp.Measure):
        ...     default_id, minimize = "max_error", True
        ...     def _score(self, prediction):
        ...         return (prediction.truth - prediction.response).abs().max()
        >>> task = tp.as_task_regr({"x": [0, 1], "y": [2.0, 5.0]}, "y")
        >>> MaxError().score(tp.Prediction(task, [2.5, 3.0]))
        2.0
    """

    task_types: ClassVar[tuple[str, ...] | None] = None
    minimize: bool | None = None
    predict_type: PredictType = "response"

    def score(self, prediction: Prediction) -> float:
        """The score, with the rows weighted if the task has weights."""
        self.check_task(prediction.task)
        if not len(prediction):
            raise DataError(f"{self.id}: there are no rows to score.")
        if prediction.task.weights is not None and not prediction.task.weights.any():
            raise DataError(f"{self.id}: all rows to score have the weight 0.")
        return float(self._score(prediction))

    def check_task(self, task: Task) -> None:
        """Raise if the measure does not apply to this kind of task."""
        if self.task_types is not None and task.task_type not in self.task_types:
            raise ParamError(f"{self.id} measures {listing(self.task_types)} tasks, not {task.task_type!r} ones.")

    def is_undefined_on(self, task: Task) -> bool:
        """Whether these rows are known to give NaN, whatever is predicted."""
        return False

    def _score(self, prediction: Prediction) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define _score.")


class MetricMeasure(Measure):
    """A measure from a function of the truth and the response, or of the truth and the probabilities."""

    class Config(params.Params):
        metric: Callable[..., Any]
        predict_type: PredictType | None = None
        minimize: bool | None = None

    def __init__(self, metric: Callable[..., Any], **kwargs: Any) -> None:
        if hasattr(metric, "_score_func"):
            raise ParamError(
                "A scikit-learn scorer takes an estimator. Pass the metric itself, with its options bound as in "
                'functools.partial(f1_score, average="macro").'
            )
        self._function = metric.func if isinstance(metric, functools.partial) else metric
        self._module = str(getattr(self._function, "__module__", ""))
        super().__init__(metric, **kwargs)
        # scikit-learn's names say what a metric takes and which way is better.
        takes_prob = {"y_score", "y_proba", "y_prob", "prob"} & set(named_arguments(metric))
        self.predict_type = self.config.predict_type or ("prob" if takes_prob else "response")
        by_name = {"score": False, "corrcoef": False, "error": True, "loss": True, "deviance": True}
        guess = by_name.get(self._default_id().rpartition("_")[2])
        self.minimize = guess if self.config.minimize is None else self.config.minimize

    def check_task(self, task: Task) -> None:
        if not self._module.startswith("sklearn.") or task.task_type not in ("classif", "multilabel"):
            return
        for_two_classes = [("average", "binary", "macro")]
        if task.task_type == "classif":
            for_two_classes.append(("multi_class", "raise", "ovr"))
        options = signature_of(self.config.metric).parameters
        for name, default, fix in for_two_classes:
            if task.output_dim > 1 and name in options and options[name].default == default:
                raise ParamError(
                    f"{self.id} is for two classes unless it is told how to average. "
                    f'Pass functools.partial({self._default_id()}, {name}="{fix}").'
                )

    def is_undefined_on(self, task: Task) -> bool:
        return self._module.startswith("sklearn.") and gives_nan(self, task)

    def _default_id(self) -> str:
        return str(getattr(self._function, "__name__", "metric")).strip("<>")

    def _score(self, prediction: Prediction) -> float:
        metric = self.config.metric
        if self._module == "sklearn.metrics._regression" and prediction.task.task_type == "classif":
            truth, response = (np.asarray(labels) for labels in (prediction.truth, prediction.response))
            if not all(map(pd.api.types.is_number, set(response))):
                raise ParamError(f"{self.id} takes numbers, but the classes are labels such as {str(response[0])!r}.")
            return float(metric(truth.astype(float), response.astype(float), **_weights(metric, prediction)))
        if self._module.startswith("sklearn."):
            return apply_sklearn(metric, prediction, self.predict_type)
        return float(metric(prediction.truth, getattr(prediction, self.predict_type), **_weights(metric, prediction)))


def as_measure(measure: Any, **options: Any) -> Measure:
    """Make a measure from a key, a measure or a metric function.

    Args:
        measure: A key of `mlr_measures`, a `Measure`, or a function of the truth and the prediction, such as one
            of scikit-learn's metrics.
        options: For a function, `id`, `minimize` and `predict_type` ("response" or "prob"). The last two are
            guessed from scikit-learn's naming conventions. For a key or a measure, `id` and its parameters.

    Returns:
        A new `Measure`.

    Example:
        >>> def max_error(truth, response):
        ...     return (truth - response).abs().max()
        >>> measure = tp.as_measure(max_error)
        >>> measure.id, measure.minimize
        ('max_error', True)
    """
    return MetricMeasure(measure, **options) if callable(measure) else msr(measure, **options)


def as_measures(measures: Any) -> list[Measure]:
    """One or several measures as a list, with distinct ids."""
    several = isinstance(measures, Iterable) and not isinstance(measures, str)
    listed = [as_measure(measure) for measure in (measures if several else [measures])]
    ids = [measure.id for measure in listed]
    if len(set(ids)) < len(ids):
        raise ParamError(f"Measures need distinct ids, got {listing(ids)}. Pass id= to msr().")
    return listed


def gives_nan(measure: Measure, task: Task) -> bool:
    """Whether an arbitrary prediction scores NaN."""
    if task.task_type not in ("classif", "multilabel", "regr"):
        return False
    output = torch.linspace(0.1, 0.9, task.nrow * task.output_dim, device="cpu").reshape(task.nrow, -1)
    with ignoring_warnings():
        try:
            return bool(np.isnan(measure.score(task.prediction(output))))
        except ValueError:  # a real prediction may suit the metric better, or else shows the fault
            return False


def _weights(metric: Callable[..., Any], prediction: Prediction) -> dict[str, Any]:
    if prediction.task.weights is None:
        return {}
    if "sample_weight" not in named_arguments(metric):
        raise ParamError(f"The task has row weights, but the metric {metric!r} takes no sample_weight.")
    return {"sample_weight": prediction.task.weights}


def apply_sklearn(metric: Callable[..., Any], prediction: Any, predict_type: PredictType, **options: Any) -> float:
    """One of scikit-learn's metrics, with the task's weights, class order and positive class."""
    task = prediction.task
    if task.task_type == "classif":
        truth, predicted, coded = _as_codes(metric, prediction, predict_type)
        options = {**coded, **options}
    else:
        truth = np.asarray(task.truth(), dtype=float)
        predicted = np.asarray(getattr(prediction, predict_type), dtype=float).reshape(truth.shape)
    return float(metric(truth, predicted, **options, **_weights(metric, prediction)))


def _as_codes(
    metric: Callable[..., Any], prediction: Any, predict_type: PredictType
) -> tuple[Any, Any, dict[str, Any]]:
    """The truth, the prediction and a metric's options that name classes, all with classes as codes.

    Codes keep the classes' order, which scikit-learn would sort. Of two classes, 1 is the positive one.
    """
    task = prediction.task
    options: dict[str, Any] = {}
    bound = metric.keywords if isinstance(metric, functools.partial) else {}

    def code_of(label: Any) -> int:
        if label not in task.class_names:
            raise ParamError(f"The metric names the class {label!r}, but the classes are {listing(task.class_names)}.")
        return int(task.class_names.index(label))

    positive = task.positive_code
    if bound.get("pos_label") is not None:
        positive, options["pos_label"] = code_of(bound["pos_label"]), 1

    def coded(codes: Any) -> Any:
        return np.equal(codes, positive).astype(int) if task.is_binary else codes

    if predict_type == "prob":
        if "labels" in named_arguments(metric):
            options["labels"] = np.arange(len(task.classes))
        return coded(task.known_class_codes()), prediction.values[:, positive if task.is_binary else ALL], options
    if bound.get("labels") is not None:
        options["labels"] = coded([code_of(label) for label in bound["labels"]])
    truth = task.known_class_codes() if task.is_binary else task.class_codes()
    return coded(truth), coded(prediction.response_codes()), options
