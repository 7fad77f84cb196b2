"""Pictures of predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchpipes.data.task_types import numeric_truth
from torchpipes.errors import DataError
from torchpipes.figures import BLUE, GREY, Figure, literal

if TYPE_CHECKING:
    from torchpipes.data.prediction import PredictionClassif, PredictionRegr

_MAX_NUMBERED_CLASSES = 30
_MAX_POINTS = 5000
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

    if len(np.unique(prediction.task.class_codes())) < 2:
        raise DataError("A ROC curve needs rows of two classes, but these all have the same.")
    figure = Figure((5, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    curves = {}
    for label, (is_true, prob) in prediction.one_against_rest().items():
        false, true, _ = roc_curve(is_true, prob, sample_weight=prediction.task.weights)
        curves[f"{literal(label)} (AUC {auc(false, true):.3f})"] = axes.plot(false, true)[0]
    if len(curves) <= _N_COLOURS:
        axes.legend(curves.values(), curves, loc="lower right")
    else:
        for curve in curves.values():
            curve.set(color=BLUE, alpha=0.4, linewidth=1)
        axes.set_title(f"{len(curves)} classes, mean AUC {prediction.score('classif.auc'):.3f}")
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
