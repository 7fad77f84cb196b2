"""Pictures of predictions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from torchpipes.data.arrays import Array
from torchpipes.data.task_types import numeric_truth
from torchpipes.errors import DataError, ParamError
from torchpipes.figures import BLUE, GREY, ORANGE, Figure, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from torchpipes.data.measures import Measure
    from torchpipes.data.prediction import PredictionClassif, PredictionRegr

_MAX_NUMBERED_CLASSES = 30
_MAX_POINTS = 5000
_N_BINS, _N_THRESHOLDS = 10, 51
_UNIT = (-0.03, 1.03)
_N_COLOURS = 10  # after these, matplotlib repeats itself and a legend would mislead


def plot_confusion(prediction: PredictionClassif) -> Figure:
    """The confusion matrix, shaded by each true class's shares."""
    counts = prediction.confusion.to_numpy()
    labels = [literal(label) for label in prediction.task.class_names]
    margin = 0.08 * max(map(len, labels)) if len(labels) <= _MAX_NUMBERED_CLASSES else 0
    side = min(3 + 0.35 * len(labels), 14) + margin
    figure = Figure((side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1e-300)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(labels) <= _MAX_NUMBERED_CLASSES:
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(labels)), labels)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{round(count, 1):.10g}", ha="center", va="center", color=colour)
    return figure


def plot_roc(prediction: PredictionClassif) -> Figure:
    """The ROC curve of the positive class, or of each class against the rest."""
    from sklearn.metrics import auc, roc_curve

    def draw(axes: Axes, is_true: Array, prob: Array, weights: Array | None) -> tuple[Any, float]:
        false, true, _ = roc_curve(is_true, prob, sample_weight=weights)
        return axes.plot(false, true)[0], auc(false, true)

    return _curves(prediction, draw, "A ROC curve", ("false positive rate", "true positive rate"), "AUC", "lower right")


def plot_precision_recall(prediction: PredictionClassif) -> Figure:
    """Precision by recall, with the average precision as AP."""
    from sklearn.metrics import average_precision_score, precision_recall_curve

    def draw(axes: Axes, is_true: Array, prob: Array, weights: Array | None) -> tuple[Any, float]:
        precision, recall, _ = precision_recall_curve(is_true, prob, sample_weight=weights)
        [line] = axes.plot(recall, precision, drawstyle="steps-post")
        return line, average_precision_score(is_true, prob, sample_weight=weights)

    return _curves(prediction, draw, "A precision-recall curve", ("recall", "precision"), "AP", "best", diagonal=False)


def plot_calibration(prediction: PredictionClassif) -> Figure:
    """The observed against the predicted rate in bins of equally many rows, with their mean distance as ECE."""

    def draw(axes: Axes, is_true: Array, prob: Array, weights: Array | None) -> tuple[Any, float]:
        weights = np.ones(len(prob)) if weights is None else weights
        edges = np.quantile(prob, np.arange(1, _N_BINS) / _N_BINS, weights=weights, method="inverted_cdf")
        bins = np.searchsorted(edges, prob)
        sizes = np.bincount(bins, weights)
        predicted, observed = (
            np.bincount(bins, weights * one)[sizes > 0] / sizes[sizes > 0] for one in (prob, is_true)
        )
        return axes.plot(predicted, observed, "o-")[0], np.average(abs(observed - predicted), weights=sizes[sizes > 0])

    return _curves(prediction, draw, "A calibration curve", ("predicted probability", "observed rate"), "ECE", "best")


def _curves(
    prediction: PredictionClassif,
    draw: Callable[[Axes, Array, Array, Array | None], tuple[Any, float]],
    what: str,
    labels: tuple[str, str],
    score_name: str,
    legend_place: Any,
    diagonal: bool = True,
) -> Figure:
    """A curve in the unit square for the positive class, or for each class against the rest."""
    if np.count_nonzero(prediction.confusion.sum(axis=1)) < 2:
        raise DataError(f"{what} needs rows of two classes, but these all have the same.")
    figure = Figure((5, 5), layout="constrained")
    axes = figure.add_subplot(xlabel=labels[0], ylabel=labels[1], aspect="equal", xlim=_UNIT, ylim=_UNIT)
    if diagonal:
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    by_class = prediction.one_against_rest()
    lines, scores = zip(*(draw(axes, *rows, prediction.task.weights) for rows in by_class.values()), strict=True)
    if len(lines) <= _N_COLOURS:
        names = [f"{literal(label)} ({score_name} {score:.3f})" for label, score in zip(by_class, scores, strict=True)]
        axes.legend(lines, names, loc=legend_place)
    else:
        for line in lines:
            line.set(color=BLUE, alpha=0.4, linewidth=1)
        axes.set_title(f"{len(lines)} classes, mean {score_name} {np.mean(scores):.3f}")
    return figure


def plot_by_threshold(prediction: PredictionClassif, measure: Measure) -> Figure:
    """A measure of the responses under each threshold, with the best one marked."""
    if measure.predict_type == "prob":
        raise ParamError(f"{measure.id} scores probabilities, which no threshold changes. Pass one of responses.")
    # Even steps alone would be too coarse for a rare class, whose probabilities are all small.
    steps = np.linspace(0, 1, _N_THRESHOLDS)
    thresholds = np.union1d(steps, np.quantile(prediction.values[:, prediction.task.positive_code], steps))
    scores = np.array([measure.score(prediction.with_threshold(one)) for one in thresholds])
    figure = Figure((5.6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=f"threshold for {literal(prediction.task.positive)}", ylabel=literal(measure.id))
    axes.plot(thresholds, scores, color=BLUE)
    axes.axvline(prediction.threshold, color=GREY, linestyle=":", label=f"in use: {prediction.threshold:.3g}")
    if measure.minimize is not None and not np.isnan(scores).all():
        best = np.nanargmin(scores if measure.minimize else -scores)
        axes.plot(thresholds[best], scores[best], "o", color=ORANGE, label=f"best here: {thresholds[best]:.3g}")
    axes.legend()
    return figure


def plot_against_truth(prediction: PredictionRegr) -> Figure:
    """Predicted against true values, with a panel for each target."""
    names, truth = prediction.task.target_names, numeric_truth(prediction.truth)
    figure = Figure((4.5 * len(names), 4.5), layout="constrained")
    for column, name in enumerate(map(literal, names)):
        axes = figure.add_subplot(1, len(names), column + 1, xlabel=f"true {name}", ylabel=f"predicted {name}")
        points = truth[:, column], prediction.values[:, column]
        axes.scatter(*points, s=10, alpha=0.5, color=BLUE, linewidths=0, rasterized=len(truth) > _MAX_POINTS)
        axes.axline((truth[0, column], truth[0, column]), slope=1, color=GREY, linestyle=":")
    return figure
