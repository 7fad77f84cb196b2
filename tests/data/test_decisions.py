"""Costs, and the plots by which a threshold is chosen."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn import calibration, metrics

import torchpipes as tp

RANDOM = np.random.default_rng(0)
PROB = RANDOM.random(2000)
FRAME = pd.DataFrame({"x": PROB, "y": (RANDOM.random(2000) < PROB).astype(int), "w": RANDOM.integers(1, 4, 2000)})
COSTS = pd.DataFrame([[0, 1], [4, -1]])


def predicted(frame=FRAME, **roles):
    return tp.PredictionClassif(tp.as_task_classif(frame, "y", **roles), np.column_stack([1 - frame.x, frame.x]))


def cost(costs=COSTS, **values):
    return tp.msr("classif.costs", costs=costs, **values)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("costs", [COSTS, COSTS.iloc[::-1], pd.read_csv(io.StringIO(COSTS.to_csv()), index_col=0)])
def test_costs_are_looked_up_by_true_class_and_response(costs, positive):
    by_row = COSTS.to_numpy()[FRAME.y, (PROB >= 0.5).astype(int)]
    assert predicted(positive=positive).score(cost(costs)) == pytest.approx(by_row.mean())
    assert predicted(weights="w").score(cost(costs, normalize=False)) == by_row @ FRAME.w


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        (COSTS.iloc[:1], "index of costs must have each of 0, 1 once"),
        (COSTS.set_axis([1, 1], axis=1), "columns of costs"),
        (COSTS.replace(4, np.nan), "finite number"),
        (COSTS.assign(truth=["a", "b"]), "belong in the index"),
        (COSTS.rename_axis(index="response"), "pass costs.T"),
    ],
)
def test_faulty_costs_are_refused_before_training(costs, message):
    with pytest.raises(tp.ParamError, match=message):
        tp.lrn("classif.mlp", measures_valid=cost(costs)).prepare(predicted().task)


def test_costs_are_copied_pick_an_epoch_and_are_saved(tmp_path):
    costs, task = COSTS.copy(), predicted().task
    learner = tp.lrn("classif.mlp", epochs=2, validate=0.2, measures_valid=cost(costs))
    costs.iloc[:] = 0
    tp.save(learner.train(task), tmp_path / "model.zip")
    loaded = tp.load(tmp_path / "model.zip").param_set["measures_valid"]
    assert predicted().score(loaded) == predicted().score(cost()) != 0
    assert "classif.costs" in learner.internal_valid_scores


@pytest.mark.parametrize(("key", "rows"), [("classif.prauc", 0), ("classif.specificity", 1)])
def test_a_measure_is_undefined_without_the_class_that_it_is_about(key, rows):
    assert tp.msr(key).is_undefined_on(predicted().task.filter(np.flatnonzero(FRAME.y == rows)))


def curve(prediction, type, **options):
    [axes] = prediction.plot(type, **options).axes
    return axes, max(axes.lines, key=lambda line: len(line.get_xdata())).get_data()


def test_the_precision_recall_curve():
    axes, (recall, precision) = curve(predicted(weights="w"), "prc")
    np.testing.assert_allclose(
        [precision, recall], metrics.precision_recall_curve(FRAME.y, PROB, sample_weight=FRAME.w)[:2]
    )
    assert f"{predicted(weights='w').score('classif.prauc'):.3f}" in axes.get_legend().texts[0].get_text()


def test_the_calibration_curve_counts_a_weight_as_so_many_rows():
    expected = calibration.calibration_curve(FRAME.y, PROB, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(curve(predicted(), "calibration")[1][::-1], expected)
    repeated = predicted(FRAME.loc[FRAME.index.repeat(FRAME.w)].reset_index(drop=True))
    np.testing.assert_allclose(*(curve(one, "calibration")[1] for one in (predicted(weights="w"), repeated)))


def test_the_best_threshold_is_near_that_of_decision_theory():
    axes, (thresholds, scores) = curve(predicted(), "threshold", measure=cost())
    assert scores[40] == predicted().with_threshold(thresholds[40]).score(cost())
    assert axes.lines[-1].get_xdata()[0] == pytest.approx(1 / (1 + 4 + 1), abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"), [(("threshold", "classif.auc"), "no threshold changes"), (("roc", "classif.ce"), "Only")]
)
def test_a_measure_that_a_plot_cannot_show_is_refused(arguments, message):
    with pytest.raises(tp.ParamError, match=message):
        predicted().plot(*arguments)
