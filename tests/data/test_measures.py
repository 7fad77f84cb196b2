"""Measures against scikit-learn on the original labels, and the predictions that they score."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import torchpipes as tp

N_ROWS = 60


def predicted(kind, weighted=False, **options):
    rng = np.random.default_rng(0)
    make, targets = {
        "binary": (tp.as_task_classif, {"y": rng.choice(["no", "yes"], N_ROWS)}),
        "multiclass": (tp.as_task_classif, {"y": rng.choice(["a", "b", "c"], N_ROWS)}),
        "regr": (tp.as_task_regr, {"y": rng.normal(size=N_ROWS)}),
        "multiregr": (tp.as_task_regr, {name: rng.normal(size=N_ROWS) for name in "yz"}),
        "multilabel": (tp.as_task_multilabel, {name: rng.random(N_ROWS) < 0.4 for name in "yz"}),
        "one label": (tp.as_task_multilabel, {"y": rng.random(N_ROWS) < 0.4}),
    }[kind]
    task = make({**targets, "w": rng.random(N_ROWS)}, list(targets), weights="w" if weighted else None, **options)
    return task.prediction(torch.from_numpy(rng.normal(size=(N_ROWS, task.output_dim))))


def on_response(metric, **options):
    return lambda one: metric(one.truth, one.response, sample_weight=one.task.weights, **options)


def on_prob(metric, label=None, **options):
    def score(one):
        truth, prob = (one.truth, one.prob) if label is None else (one.truth == label, one.prob[label])
        return metric(truth, prob, sample_weight=one.task.weights, **options)

    return score


def macro_specificity(truth, response, sample_weight):
    tables = metrics.multilabel_confusion_matrix(truth, response, sample_weight=sample_weight)
    return np.mean(tables[:, 0, 0] / tables[:, 0].sum(1))


BUILTIN = [
    *(
        case
        for kind, options in {"binary": {"pos_label": "yes"}, "multiclass": {"average": "macro"}}.items()
        for case in [
            (kind, "classif.ce", on_response(metrics.zero_one_loss)),
            (kind, "classif.acc", on_response(metrics.accuracy_score)),
            (kind, "classif.bacc", on_response(metrics.balanced_accuracy_score)),
            (kind, "classif.mcc", on_response(metrics.matthews_corrcoef)),
            (kind, "classif.logloss", on_prob(metrics.log_loss)),
            (kind, "classif.f1", on_response(metrics.f1_score, **options)),
            (kind, "classif.fbeta", on_response(metrics.f1_score, **options)),
            (kind, "classif.precision", on_response(metrics.precision_score, **options)),
            (kind, "classif.recall", on_response(metrics.recall_score, **options)),
        ]
    ),
    ("binary", "classif.auc", on_prob(metrics.roc_auc_score, "yes")),
    ("multiclass", "classif.auc", on_prob(metrics.roc_auc_score, multi_class="ovr")),
    ("binary", "classif.prauc", on_prob(metrics.average_precision_score, "yes")),
    ("multiclass", "classif.prauc", on_prob(metrics.average_precision_score)),
    ("binary", "classif.specificity", on_response(metrics.recall_score, pos_label="no")),
    ("multiclass", "classif.specificity", on_response(macro_specificity)),
    ("binary", "classif.brier", on_prob(metrics.brier_score_loss, "yes")),
    ("multiclass", "classif.brier", on_prob(metrics.brier_score_loss)),
    *(
        case
        for kind in ("regr", "multiregr")
        for case in [
            (kind, "regr.mse", on_response(metrics.mean_squared_error)),
            (kind, "regr.rmse", on_response(metrics.root_mean_squared_error)),
            (kind, "regr.mae", on_response(metrics.mean_absolute_error)),
            (kind, "regr.rsq", on_response(metrics.r2_score)),
        ]
    ),
    ("multilabel", "multilabel.hamming", on_response(metrics.hamming_loss)),
    ("multilabel", "multilabel.f1", on_response(metrics.f1_score, average="macro")),
    ("one label", "multilabel.f1", on_response(metrics.f1_score)),
    ("multilabel", "multilabel.auc", on_prob(metrics.roc_auc_score)),
]
OTHERS = [
    ("binary", tp.msr("classif.fbeta", beta=2), on_response(metrics.fbeta_score, beta=2, pos_label="yes")),
    ("binary", metrics.matthews_corrcoef, on_response(metrics.matthews_corrcoef)),
    ("binary", metrics.average_precision_score, on_prob(metrics.average_precision_score, "yes")),
    ("binary", partial(metrics.f1_score, pos_label="no"), on_response(metrics.f1_score, pos_label="no")),
    (
        "binary",
        partial(metrics.average_precision_score, pos_label="no"),
        on_prob(metrics.average_precision_score, "no"),
    ),
    ("multiclass", metrics.cohen_kappa_score, on_response(metrics.cohen_kappa_score)),
    ("multiclass", metrics.top_k_accuracy_score, on_prob(metrics.top_k_accuracy_score)),
    (
        "multiclass",
        partial(metrics.f1_score, labels=["c", "a"], average="macro"),
        on_response(metrics.f1_score, labels=["c", "a"], average="macro"),
    ),
    ("regr", partial(metrics.mean_pinball_loss, alpha=0.9), on_response(metrics.mean_pinball_loss, alpha=0.9)),
]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("kind", "measure", "expected"), BUILTIN + OTHERS)
def test_a_measure_equals_scikit_learns(kind, measure, expected, weighted):
    prediction = predicted(kind, weighted)
    assert prediction.score(measure) == pytest.approx(expected(prediction))


@pytest.mark.parametrize(("kind", "key"), [case[:2] for case in BUILTIN])
def test_a_perfect_prediction_is_better_in_the_measures_direction(kind, key):
    random = predicted(kind)
    task, target = random.task, random.task.encode_target()
    if task.task_type != "regr":
        target = 20 * (torch.eye(3)[target] if kind == "multiclass" else target) - 10
    assert (task.prediction(target).score(key) < random.score(key)) == tp.msr(key).minimize


def test_measures_follow_the_positive_class():
    prediction = predicted("binary", positive="no")
    assert prediction.score("classif.f1") == on_response(metrics.f1_score, pos_label="no")(prediction)
    assert prediction.score("classif.auc") == on_prob(metrics.roc_auc_score, "no")(prediction)


def test_a_fold_that_lacks_a_class_is_scored():
    task = tp.as_task_classif({"y": list("aabbc")}, "y").filter([0, 1, 2, 3])
    prob = np.array([[0.7, 0.2, 0.1], [0.2, 0.3, 0.5], [0.3, 0.6, 0.1], [0.1, 0.8, 0.1]])
    scores = tp.PredictionClassif(task, prob).score(["classif.auc", "classif.bacc", "classif.logloss", "classif.brier"])
    brier = np.square(prob - np.eye(3)[[0, 0, 1, 1]]).sum() / 4
    assert list(scores.values()) == pytest.approx([0.875, 0.75, -np.log([0.7, 0.2, 0.6, 0.8]).mean(), brier])


def test_a_class_that_training_lacked_is_wrong_or_named():
    schema = tp.as_task_classif({"y": list("abc")}, "y").schema()
    prediction = tp.PredictionClassif(schema.conform({"y": ["a", "z"]}), np.eye(3)[[0, 1]])
    assert prediction.score() == 0.5
    with pytest.raises(tp.DataError, match="'z' are not among those of training"):
        prediction.score("classif.logloss")


def test_new_data_are_scored_with_their_own_weights_and_need_a_target():
    schema = tp.as_task_regr({"x": [1], "w": [1], "y": [1]}, "y", weights="w").schema()

    def score(**columns):
        return tp.PredictionRegr(schema.conform({"x": [1, 1], **columns}), np.zeros((2, 1))).score("regr.mae")

    assert (score(y=[1, 5]), score(y=[1, 5], w=[3, 1])) == (3, 2)
    with pytest.raises(tp.DataError, match="no target column 'y'"):
        score()
    with pytest.raises(tp.DataError, match="weight 0"):
        score(y=[1, 5], w=[0, 0])


def test_a_users_function_gets_labels_and_says_which_way_is_better():
    def mean_yes(truth, prob):
        return prob.loc[truth == "yes", "yes"].mean()

    prediction = predicted("binary")
    assert prediction.score([mean_yes]) == {"mean_yes": mean_yes(prediction.truth, prediction.prob)}
    directions = [tp.as_measure(metric).minimize for metric in (metrics.max_error, metrics.r2_score, mean_yes)]
    assert directions == [True, False, None]
    assert tp.as_measure(mean_yes, minimize=False).minimize is False


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: predicted("regr").score("classif.acc"), "measures 'classif' tasks, not 'regr'"),
        (lambda: predicted("regr").score(["regr.mse", "regr.mse"]), "distinct ids"),
        (lambda: predicted("regr", weighted=True).score(metrics.max_error), "takes no sample_weight"),
        (lambda: predicted("binary").score(partial(metrics.f1_score, pos_label="oui")), "'oui'.*'no', 'yes'"),
        (lambda: predicted("binary").with_threshold(50), "a probability"),
        (lambda: predicted("multiclass").with_threshold(0.5), "two classes"),
        (lambda: predicted("binary").plot("rock"), "Did you mean 'roc'"),
    ],
)
def test_misuse_is_explained(act, message):
    with pytest.raises(tp.ParamError, match=message):
        act()


@pytest.mark.parametrize("weighted", [False, True])
def test_the_confusion_matrix_has_a_row_for_each_true_class(weighted):
    prediction = predicted("multiclass", weighted)
    np.testing.assert_allclose(prediction.confusion, on_response(metrics.confusion_matrix)(prediction))


def test_a_prediction_prints_as_a_frame():
    prediction = predicted("binary")
    assert list(prediction.to_frame()) == ["truth", "response", "prob.no", "prob.yes"]
    assert repr(prediction).startswith("<PredictionClassif for 60 rows>")


def test_the_confusion_plot_shows_each_count_in_its_cell():
    prediction = predicted("multiclass")
    [axes] = prediction.plot().axes
    shown = {text.get_position()[::-1]: int(text.get_text()) for text in axes.texts}
    assert shown == dict(np.ndenumerate(prediction.confusion.to_numpy()))


def test_the_roc_plot_shows_the_weighted_curve():
    prediction = predicted("binary", weighted=True)
    [axes] = prediction.plot("roc").axes
    np.testing.assert_allclose(axes.lines[-1].get_data(), on_prob(metrics.roc_curve, "yes")(prediction)[:2])
    assert axes.get_legend().texts[0].get_text() == f"yes (AUC {prediction.score('classif.auc'):.3f})"
    with pytest.raises(tp.DataError, match="two classes"):
        tp.PredictionClassif(prediction.task.filter([0]), prediction.values[:1]).plot("roc")


def test_long_labels_leave_room_for_the_matrix_and_many_classes_get_no_legend():
    task = tp.as_task_classif({"y": [letter * 50 for letter in "abcdefghijkl"]}, "y")
    prediction = tp.PredictionClassif(task, np.eye(12))
    figure = prediction.plot()
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().width * figure.get_figwidth() > 12 * 0.35
    [axes] = prediction.plot("roc").axes
    assert (axes.get_legend(), axes.get_title()) == (None, "12 classes, mean AUC 1.000")


def test_each_target_has_a_panel_of_predicted_against_true():
    prediction = predicted("multiregr")
    for axes, name in zip(prediction.plot().axes, "yz", strict=True):
        points = pd.concat([prediction.truth[name], prediction.response[name]], axis=1)
        np.testing.assert_allclose(axes.collections[0].get_offsets(), points)


@pytest.mark.parametrize("plot", ["confusion", "roc"])
def test_labels_are_drawn_as_they_are(plot):
    task = tp.as_task_classif({"y": ["$5^$", "_other", "<50K"]}, "y")
    figure = tp.PredictionClassif(task, np.eye(3)).plot(plot)
    assert all(label in figure._repr_svg_() for label in ("_other", "5^"))
    figure.savefig(png := io.BytesIO(), format="png")
    assert png.getvalue().startswith(b"\x89PNG")
