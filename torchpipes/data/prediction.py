"""What a model predicts for the rows of a task."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
import pandas as pd

from torchpipes.data.arrays import Array
from torchpipes.data.measures import Measure, as_measure, as_measures
from torchpipes.errors import ParamError, suggestion

if TYPE_CHECKING:
    from collections.abc import Callable

    from torchpipes.data.task import Task
    from torchpipes.data.task_types import TaskClassif
    from torchpipes.figures import Figure

ClassifPlot = Literal["confusion", "roc", "prc", "calibration", "threshold"]


class Prediction:
    """One predicted value for each row of a task. It carries the index of the task's frame.

    A learner's `predict` returns a subclass that suits the task. A new kind of task may use this class as it is.

    Args:
        task: The rows that were predicted.
        values: One entry for each row.

    Attributes:
        response: The predicted values.
        truth: The target's values.
        row_ids: The positions of the rows in the original frame.

    Example:
        >>> task = tp.as_task_regr({"x": [0, 1], "y": [2.0, 5.0]}, "y")
        >>> tp.Prediction(task, [2.5, 3.0]).to_frame()
           truth  response
        0    2.0       2.5
        1    5.0       3.0
    """

    def __init__(self, task: Task, values: Any) -> None:
        self.task = task
        self.values = values

    @property
    def row_ids(self) -> Array:
        """The positions of the rows in the original frame."""
        return self.task.row_ids

    @property
    def truth(self) -> Any:
        """The target's values. Raises if the data have none."""
        return self.task.truth()

    @property
    def response(self) -> Any:
        """The predicted values."""
        return pd.Series(list(self.values), self.task.index, name=self.task.target_names[0])

    @overload
    def score(self, measures: str | Measure | Callable[..., Any] | None = None) -> float: ...
    @overload
    def score(self, measures: list[Any] | tuple[Any, ...]) -> dict[str, float]: ...
    def score(self, measures: Any = None) -> float | dict[str, float]:
        """The score under a measure, its key or a metric function. A list gives a dict by id."""
        if isinstance(measures, list | tuple):
            return {measure.id: measure.score(self) for measure in as_measures(measures)}
        if measures is None and self.task.default_measure is None:
            raise ParamError(f"A {self.task.task_type!r} task has no default measure. Pass one, or a function.")
        return as_measure(measures or type(self.task).default_measure).score(self)

    def with_values(self, task: Task, values: Any) -> Self:
        """A prediction of the same kind, and with the same threshold."""
        twin = copy.copy(self)
        twin.task, twin.values = task, values
        return twin

    def to_frame(self) -> pd.DataFrame:
        """The truth, if there is one, beside all that was predicted."""
        columns = {}
        for prefix, part in self._parts().items():
            if isinstance(part, pd.DataFrame):
                columns.update({f"{prefix}.{name}": series.array for name, series in part.items()})
            else:
                columns[prefix] = part.array
        return pd.DataFrame(columns, self.task.index)

    if TYPE_CHECKING:  # a learner's type does not tell its kind of task, so editors are shown what the kinds add

        @property
        def prob(self) -> pd.DataFrame:
            """For classification: one column of probabilities for each label."""

        @property
        def confusion(self) -> pd.DataFrame:
            """For classification: one row for each true class, one column for each response."""

        def with_threshold(self, threshold: float) -> Self:
            """For two classes or several labels: the prediction that is positive from this probability on."""

        def plot(self, *args: Any, **kwargs: Any) -> Figure:
            """For classification, `"confusion"`, `"roc"` and others. For regression, predicted against true values."""

    def __len__(self) -> int:
        return self.task.nrow

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self)} rows>\n{self.to_frame().to_string(max_rows=10)}"

    def _parts(self) -> dict[str, Any]:
        return {**({"truth": self.truth} if self.task.has_truth else {}), "response": self.response}

    def _by_target(self, values: Array) -> Any:
        names = self.task.target_names
        if len(names) == 1:
            return pd.Series(values[:, 0], self.task.index, name=names[0])
        return pd.DataFrame(values, self.task.index, names)


class PredictionRegr(Prediction):
    """Predicted numbers, in the target's units.

    Args:
        task: The task whose rows were predicted.
        values: One row for each of the task's, and one column for each target. A vector is one column.

    Attributes:
        response, truth: A Series, or a DataFrame for several targets.

    Example:
        >>> import numpy as np
        >>> task = tp.as_task_regr({"x": [0, 1], "y": [2.0, 5.0]}, "y")
        >>> tp.PredictionRegr(task, np.array([[2.5], [3.0]])).to_frame()
           truth  response
        0    2.0       2.5
        1    5.0       3.0
    """

    def __init__(self, task: Task, values: Any) -> None:
        values = values.to_numpy() if isinstance(values, pd.Series | pd.DataFrame) else values
        super().__init__(task, values[:, None] if values.ndim == 1 else values)

    @property
    def response(self) -> Any:
        """A Series, or a DataFrame for several targets."""
        return self._by_target(self.values)

    def plot(self) -> Figure:
        """Predicted against true values."""
        from torchpipes.data.plots import plot_against_truth

        return plot_against_truth(self)


class ProbabilisticPrediction(Prediction):
    """Probabilities, and the response that results from a threshold on them."""

    threshold = 0.5

    def with_threshold(self, threshold: float) -> Self:
        """The prediction whose response is positive from this probability on."""
        if not 0 <= threshold <= 1:
            raise ParamError(f"A threshold is a probability, got {threshold}.")
        changed = type(self)(self.task, self.values)
        changed.threshold = threshold
        return changed

    @property
    def prob(self) -> pd.DataFrame:
        """One column for each label."""
        return pd.DataFrame(self.values, self.task.index, self._labels())

    def _labels(self) -> list[Any]:
        return self.task.target_names

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), "prob": self.prob}


class PredictionClassif(ProbabilisticPrediction):
    """The probability of each class, and the class that is chosen.

    Attributes:
        values: The probabilities, as an array of the shape `(rows, classes)`.
        prob: The same as a DataFrame, with one column for each class.
        response, truth: The predicted and the true labels.
        confusion: The confusion matrix.
        threshold: With two classes, the probability from which the response is positive.

    Example:
        >>> import numpy as np
        >>> task = tp.as_task_classif({"x": [0, 1], "y": ["no", "yes"]}, "y")
        >>> prediction = tp.PredictionClassif(task, np.array([[0.9, 0.1], [0.6, 0.4]]))
        >>> prediction.score("classif.ce"), prediction.with_threshold(0.3).response.tolist()
        (0.5, ['no', 'yes'])
    """

    task: TaskClassif

    @property
    def response(self) -> pd.Series[Any]:
        """The original labels."""
        names = self.task.target_names
        labels = self.task.classes.array.take(self.response_codes())
        return pd.Series(labels, self.task.index, name=names[0] if len(names) == 1 else None)

    def response_codes(self) -> Array:
        """The position of each response among the classes."""
        if not self.task.is_binary:
            return np.asarray(self.values.argmax(axis=1))
        positive = self.task.positive_code
        return np.asarray(np.where(self.values[:, positive] >= self.threshold, positive, 1 - positive))

    def with_threshold(self, threshold: float) -> Self:
        if not self.task.is_binary:
            raise ParamError(f"A threshold needs two classes, but there are {len(self.task.classes)}.")
        return super().with_threshold(threshold)

    def one_against_rest(self) -> dict[Any, tuple[Array, Array]]:
        """A row mask and the probabilities, for the positive class or, with more than two, for each that occurs."""
        task, truth = self.task, self.task.known_class_codes()
        codes = [task.positive_code] if task.is_binary else np.flatnonzero(np.bincount(truth, task.weights))
        return {task.class_names[code]: (truth == code, self.values[:, code]) for code in codes}

    @property
    def confusion(self) -> pd.DataFrame:
        """Counts, or sums of row weights: one row for each true class, one column for each response."""
        size, labels = len(self.task.classes), self._labels()
        cells = self.task.known_class_codes() * size + self.response_codes()
        counts = np.bincount(cells, self.task.weights, size * size).reshape(size, size)
        return pd.DataFrame(counts, pd.Index(labels, name="truth"), pd.Index(labels, name="response"))

    def plot(self, type: ClassifPlot = "confusion", measure: Any = None) -> Figure:
        """The confusion matrix, the ROC, precision-recall or calibration curves, or a `measure` by threshold."""
        from torchpipes.data import plots

        by_type: dict[str, Callable[[PredictionClassif], Figure]] = {
            "confusion": plots.plot_confusion,
            "roc": plots.plot_roc,
            "prc": plots.plot_precision_recall,
            "calibration": plots.plot_calibration,
            "threshold": lambda one: plots.plot_by_threshold(one, as_measure(measure or self.task.default_measure)),
        }
        if type not in by_type:
            raise ParamError(f"There is no plot {type!r}. {suggestion(type, by_type)}")
        if measure is not None and type != "threshold":
            raise ParamError(f'Only the plot "threshold" takes a measure, and {type!r} does not.')
        return by_type[type](self)

    def _labels(self) -> list[Any]:
        return self.task.class_names


class PredictionMultilabel(ProbabilisticPrediction):
    """The probability of each label, and whether it applies.

    Attributes:
        values: The probabilities, as an array of the shape `(rows, labels)`.
        prob: The same as a DataFrame, with one column for each label.
        response, truth: The predicted and the true values, in one column for each label.
        threshold: The probability from which a label applies.

    Example:
        >>> import numpy as np
        >>> task = tp.as_task_multilabel({"x": [0, 1], "cat": [1, 0], "dog": [1, 1]}, ["cat", "dog"])
        >>> tp.PredictionMultilabel(task, np.array([[0.9, 0.6], [0.2, 0.7]])).response
             cat   dog
        0   True  True
        1  False  True
    """

    @property
    def response(self) -> Any:
        """True or False, in one column for each label."""
        return self._by_target(self.values >= self.threshold)


def thresholded(prediction: Prediction, threshold: float | None) -> Prediction:
    """The prediction under a learner's `threshold`, where None stands for the default."""
    if not isinstance(prediction, ProbabilisticPrediction):
        return prediction
    if threshold is None:
        return type(prediction)(prediction.task, prediction.values)
    return prediction.with_threshold(threshold)
