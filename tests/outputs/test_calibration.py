import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import torchpipes as tp
from tests.export.support import inputs_for, session_of
from tests.learners.cases import FRAME, LOGISTIC, TASKS, X
from tests.learners.support import quick
from torchpipes import lrn, tsk
from torchpipes.outputs.calibration import Calibrator
from torchpipes.params import ParamVals

RNG = np.random.default_rng(1)
SIGNAL = 1.5 * RNG.normal(size=(16_000, 1)) - 4.8
RARE = tp.as_task_classif({"x": SIGNAL[:, 0], "y": SIGNAL[:, 0] + RNG.logistic(size=16_000) > 0}, "y")


def calibrator(task, loss="cross_entropy", sampler=None):
    return Calibrator(task, tp.t_loss(loss), ParamVals({"sampler": sampler, "batch_sampler": None}))


def predicted(task, logits):
    return task.prediction(torch.tensor(logits))


@pytest.mark.parametrize("kind", TASKS)
def test_overconfidence_and_a_shift_are_undone(kind):
    task, logits = TASKS[kind]
    wrong = predicted(task, 3 * logits + np.eye(logits.shape[1])[0])
    assert_allclose(predicted(task, task.output.logits_of(wrong)).values, wrong.values, atol=1e-6)
    calibration = calibrator(task).for_network(wrong)
    assert calibration.factor == pytest.approx(1 / 3, rel=0.12)
    calibration.apply(wrong)
    assert np.abs(wrong.values - predicted(task, logits).values).mean() < 0.02


def test_the_factor_follows_row_weights_and_stays_modest_on_a_few_rows_that_are_all_right():
    frame = pd.DataFrame({"x": X[:20, 0], "y": [False, True] * 10, "w": [0] * 4 + [1] * 16})
    logits = [[1.0], [-1.0]] * 2 + [[-1.0], [1.0]] * 8
    tasks = tp.as_task_classif(frame, "y"), tp.as_task_classif(frame, "y", weights="w")
    plain, weighted = (calibrator(task).for_network(predicted(task, logits)).factor for task in tasks)
    assert plain < 1.5 < weighted < 5


@pytest.mark.parametrize("tilt", [{"loss": "binary_cross_entropy", "sampler": iter}, {"loss": "mse"}])
def test_the_tilt_of_a_sampler_or_another_loss_stays(tilt):
    assert not calibrator(RARE, **tilt).for_network(predicted(RARE, SIGNAL + 4)).intercepts.any()


def test_the_mean_of_noisy_members_gets_the_rare_classes_share_and_is_sharpened():
    members = [predicted(RARE, 2 * SIGNAL + 3 * RNG.normal(size=SIGNAL.shape) + 3) for _ in range(8)]
    each = calibrator(RARE).for_network(members[0])
    for member in members:
        each.apply(member)
    of_mean = calibrator(RARE).for_mean_of([lambda _, one=one: one for one in members])
    of_mean.apply(bag := members[0].with_values(RARE, np.mean([one.values for one in members], 0)))
    assert bag.values[:, 1].mean() == pytest.approx(RARE.truth().mean(), rel=0.05)
    assert 2 * each.factor < 0.55 and of_mean.factor == 1.5


@pytest.mark.parametrize("kind", TASKS)
def test_the_members_are_calibrated_as_the_held_out_prediction_is(kind):
    task = TASKS[kind][0].filter(range(160))
    learner = quick(n_members=1, restore_best_weights=False).train(task)
    held_out = learner.oof_prediction
    assert len(held_out) == 20
    assert_allclose(learner.predict(task, held_out.row_ids).values, held_out.values, atol=1e-4)


@pytest.mark.parametrize("kind", ["classes", "first is positive", "labels"])
def test_a_calibrated_bag_saves_and_exports(kind, tmp_path):
    task = TASKS[kind][0].filter(range(160))
    learner = quick(n_layers=1, n_ramps=0).train(task)
    wanted = learner.predict(task).values
    assert np.abs(np.mean([one.predict(task).values for one in learner.members], 0) - wanted).max() > 1e-3
    tp.save(learner, tmp_path / "bag.zip")
    assert np.array_equal(tp.load(tmp_path / "bag.zip").predict(task).values, wanted)
    tp.export_onnx(learner, tmp_path / "bag.onnx")
    session = session_of(tmp_path / "bag.onnx")
    assert_allclose(session.run(["prob"], inputs_for(session, task.data()))[0], wanted, atol=1e-5)


def test_calibration_raises_the_confidence_of_members_that_have_hardly_learned():
    learners = (quick(n_members=8, opt__lr=0.004, epochs=4, calibrate=one).train(tsk("iris")) for one in (False, True))
    before, after = (learner.oof_prediction.score("classif.logloss") for learner in learners)
    assert after < 0.9 * before


def test_calibration_counts_the_rows_as_the_loss_does():
    frame = FRAME[:160].assign(y=LOGISTIC[:160, 0], w=np.where(LOGISTIC[:160, 0], 20.0, 1.0))
    by_row = quick(loss__class_weight=1.0).train(tp.as_task_classif(frame, "y", weights="w"))
    by_class = quick(loss__class_weight=20.0).train(tp.as_task_classif(frame.drop(columns="w"), "y"))
    assert_allclose(by_class.oof_prediction.values, by_row.oof_prediction.values, atol=1e-5)
    assert by_class.predict_newdata(frame).prob[True].mean() > 0.85


def test_label_smoothing_does_not_inflate_a_rare_class():
    task = RARE.filter(range(4000))
    learners = (lrn("classif.realmlp", neurons=8, epochs=6, seed=1, **one) for one in ({"calibrate": False}, {}))
    raw, calibrated = (one.train(task).predict(task).prob[True].mean() / task.truth().mean() for one in learners)
    assert raw > 2 and calibrated == pytest.approx(1, abs=0.15)
