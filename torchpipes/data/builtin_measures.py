"""The built-in measures."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pydantic

from torchpipes import params
from torchpipes.data.arrays import MISSING, Array
from torchpipes.data.column import ALL, Codebook
from torchpipes.data.measures import Measure, apply_sklearn, gives_nan
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, listing
from torchpipes.registry.lookups import mlr_measures


class _Builtin(Measure):
    """A measure that is one of scikit-learn's metrics, which is imported on first use."""

    metric: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "default_id" in vars(cls):
            cls.task_types = (cls.default_id.partition(".")[0],)
            mlr_measures.builtin(cls)

    def is_undefined_on(self, task: Task) -> bool:
        return gives_nan(self, task)

    def _score(self, prediction: Any) -> float:
        import sklearn.metrics

        metric = getattr(sklearn.metrics, self.metric)
        return apply_sklearn(metric, prediction, self.predict_type, **self._options(prediction.task))

    def _options(self, task: Any) -> dict[str, Any]:
        return dict(self.param_vals)


class ClassificationError(_Builtin):
    """The share of wrong responses."""

    default_id, minimize = "classif.ce", True

    def _score(self, prediction: Any) -> float:
        # This runs after every epoch, where scikit-learn's checks and import would cost more than the validation.
        task = prediction.task
        truth = task.known_class_codes() if task.is_binary else task.class_codes()
        return float(np.average(truth != prediction.response_codes(), weights=task.weights))


class Accuracy(_Builtin):
    """The share of right responses."""

    default_id, metric, minimize = "classif.acc", "accuracy_score", False


class BalancedAccuracy(_Builtin):
    """The mean, over the true classes, of the share of right responses."""

    default_id, metric, minimize = "classif.bacc", "recall_score", False

    def _options(self, task: Any) -> dict[str, Any]:
        codes = task.class_codes()[ALL if task.weights is None else task.weights > 0]
        return {"average": "macro", "labels": np.unique(codes == task.positive_code if task.is_binary else codes)}


class LogLoss(_Builtin):
    """The mean negative logarithm of the true class's probability."""

    default_id, minimize, predict_type = "classif.logloss", True, "prob"

    def _score(self, prediction: Any) -> float:
        # scikit-learn's cannot take class probabilities as the truth.
        logarithms = np.log(prediction.values.clip(min=np.finfo(float).eps))
        by_row = -prediction.task.weigh_by_class(logarithms)
        return float(np.average(by_row, weights=prediction.task.weights))


class Auc(_Builtin):
    """The area under the ROC curve; with more than two classes, the mean of each true one against the rest."""

    default_id, minimize, predict_type = "classif.auc", False, "prob"

    def _score(self, prediction: Any) -> float:
        from sklearn.metrics import roc_auc_score

        # scikit-learn's own mean is NaN as soon as a fold lacks one class.
        areas = [
            roc_auc_score(is_true, prob, sample_weight=prediction.task.weights)
            for is_true, prob in prediction.one_against_rest().values()
        ]
        return float(np.mean(areas))


class PrecisionRecallAuc(_Builtin):
    """The area under the precision-recall curve, as average precision; over more classes, each against the rest."""

    default_id, minimize, predict_type = "classif.prauc", False, "prob"

    def _score(self, prediction: Any) -> float:
        from sklearn.metrics import average_precision_score

        weights = prediction.task.weights
        areas = [
            average_precision_score(is_true, prob, sample_weight=weights)
            if np.average(is_true, weights=weights)
            else np.nan
            for is_true, prob in prediction.one_against_rest().values()
        ]
        return float(np.mean(areas))


class Brier(_Builtin):
    """The squared error of the positive class's probability, or the sum over more than two classes."""

    default_id, minimize, predict_type = "classif.brier", True, "prob"

    def _score(self, prediction: Any) -> float:
        # scikit-learn's takes no class probabilities as the truth, and is too slow for every epoch of a small fit.
        task, prob = prediction.task, prediction.values
        by_row = 1 - 2 * task.weigh_by_class(prob) + np.einsum("ij,ij->i", prob, prob)
        return float(np.average(by_row, weights=task.weights) / (1 + task.is_binary))


class _PerClass(_Builtin):
    minimize = False

    def _options(self, task: Any) -> dict[str, Any]:
        return {"average": "binary" if task.output_dim == 1 else "macro", "zero_division": 0.0, **self.param_vals}


class F1(_PerClass):
    """The F1 score of the positive class, or the mean over more than two classes."""

    default_id, metric = "classif.f1", "f1_score"


class FBeta(_PerClass):
    """Like F1, with recall weighted `beta` times as much as precision."""

    default_id, metric = "classif.fbeta", "fbeta_score"

    class Params(params.Params):
        beta: pydantic.PositiveFloat = 1.0


class Precision(_PerClass):
    """The share of positive responses that are right, or the mean over more than two classes."""

    default_id, metric = "classif.precision", "precision_score"


class Recall(_PerClass):
    """The share of positive rows that are found, or the mean over more than two classes."""

    default_id, metric = "classif.recall", "recall_score"


class Specificity(_Builtin):
    """The share of negative rows that get a negative response, or the mean over more than two classes."""

    default_id, minimize = "classif.specificity", False

    def _score(self, prediction: Any) -> float:
        task, counts = prediction.task, prediction.confusion.to_numpy()
        occurs = counts.sum(0) + counts.sum(1) > 0
        codes = [task.positive_code] if task.is_binary else np.flatnonzero(occurs)
        negatives = (np.delete(counts, code, axis=0) for code in codes)
        shares = [
            1 - rows[:, code].sum() / rows.sum() for code, rows in zip(codes, negatives, strict=True) if rows.any()
        ]
        return float(np.mean(shares)) if shares else np.nan


class Mcc(_Builtin):
    """The Matthews correlation between truth and response: 1 if all are right, and 0 for guessing."""

    default_id, metric, minimize = "classif.mcc", "matthews_corrcoef", False


class Costs(_Builtin):
    """The mean cost of the responses. In the frame `costs`, rows are true classes and columns are responses."""

    default_id, minimize = "classif.costs", True

    class Params(params.Params):
        costs: pd.DataFrame
        normalize: bool = pydantic.Field(True, description="The mean over the rows, and not the sum.")

        @pydantic.field_validator("costs")
        @classmethod
        def _is_a_cost_matrix(cls, costs: pd.DataFrame) -> pd.DataFrame:
            if costs.index.name == "response" or costs.columns.name == "truth":
                raise ValueError("its index must be the truth, and its columns the response: pass costs.T")
            if not np.isfinite(costs.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)).all():
                raise ValueError("every cost must be a finite number; the classes belong in the index")
            return costs

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        self._matrix(task)

    def _score(self, prediction: Any) -> float:
        counts = prediction.confusion.to_numpy()
        return float(
            (counts * self._matrix(prediction.task)).sum() / (counts.sum() if self.param_vals.normalize else 1)
        )

    def _matrix(self, task: Any) -> Array:
        """The costs in the order of the task's classes. Labels match as levels do, so a CSV's header may be text."""
        costs, classes = self.param_vals.costs, task.class_names
        codebook = Codebook({label: code for code, label in enumerate(classes)})
        orders = []
        for what, labels in (("index", costs.index.tolist()), ("columns", costs.columns.tolist())):
            codes = codebook.translation(labels)[:-1].tolist()
            if sorted(code for code in codes if code != MISSING) != list(range(len(classes))):
                raise ParamError(
                    f"{self.id}: the {what} of costs must have each of {listing(classes)} once, got {listing(labels)}."
                )
            orders.append([codes.index(code) for code in range(len(classes))])
        return np.asarray(costs.to_numpy(float)[np.ix_(*orders)])


class Hamming(_Builtin):
    """The share of wrong labels."""

    default_id, metric, minimize = "multilabel.hamming", "hamming_loss", True


class MultilabelF1(_PerClass):
    """The mean F1 score of the labels."""

    default_id, metric = "multilabel.f1", "f1_score"


class MultilabelAuc(_Builtin):
    """The mean area under the labels' ROC curves."""

    default_id, metric, minimize, predict_type = "multilabel.auc", "roc_auc_score", False, "prob"


class Mse(_Builtin):
    """The mean squared error."""

    default_id, metric, minimize = "regr.mse", "mean_squared_error", True


class Rmse(_Builtin):
    """The root of the mean squared error; with several targets, the mean of their roots."""

    default_id, metric, minimize = "regr.rmse", "root_mean_squared_error", True


class Mae(_Builtin):
    """The mean absolute error."""

    default_id, metric, minimize = "regr.mae", "mean_absolute_error", True


class RSquared(_Builtin):
    """The share of the target's variance that is explained."""

    default_id, metric, minimize = "regr.rsq", "r2_score", False
