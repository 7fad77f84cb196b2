"""Values that are set after training."""

import numpy as np
import pytest

import torchpipes as tp
from tests.export.support import inputs_for, session_of
from torchpipes import lrn, nn, po

TASK = tp.tsk("breast_cancer").filter(range(0, 569, 4))
TASK = TASK.select(TASK.feature_names[:3])
GRAPH = po("scale") >> po("torch_ingress_num") >> nn("head") >> po("torch_model_classif", epochs=2, seed=1)
LEARNERS = {
    "graph": lambda: tp.as_learner(GRAPH),
    "preset": lambda: lrn("classif.mlp", epochs=2, neurons=4, seed=1),
    "bag": lambda: tp.bagging(tp.as_learner(GRAPH), 2),
    "auto": lambda: lrn("classif.auto", epochs=2, n_members=2, neurons=4, seed=1),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_threshold_applies_at_once_and_in_files(kind, tmp_path):
    learner = LEARNERS[kind]().train(TASK)
    before, twin = learner.predict(TASK), learner.clone()
    threshold = float(np.quantile(before.values[:, 1], 0.9))
    wanted = before.with_threshold(threshold).response
    assert not wanted.equals(before.response)
    tp.save(learner.configure(threshold=threshold), tmp_path / "model.zip")
    assert learner.predict(TASK).response.equals(wanted) and "awaiting" not in repr(learner)
    assert tp.load(tmp_path / "model.zip").predict(TASK).response.equals(wanted)
    assert twin.predict(TASK).response.equals(before.response)
    assert learner.configure(threshold=None).predict(TASK).response.equals(before.response)


def test_a_new_threshold_is_exported(tmp_path):
    learner = LEARNERS["bag"]().train(TASK).configure(threshold=0.7)
    tp.export_onnx(learner, tmp_path / "model.onnx")
    session = session_of(tmp_path / "model.onnx")
    response, prob = session.run(["response", "prob"], inputs_for(session, TASK.data()))
    assert np.array_equal(response, prob[:, 1] >= 0.7) and not np.array_equal(response, prob[:, 1] >= 0.5)


def test_a_fitted_estimator_follows_a_new_threshold():
    features = TASK.data()[TASK.feature_names]
    estimator = tp.as_sklearn(LEARNERS["preset"]()).fit(features, TASK.truth())
    assert set(estimator.set_params(threshold=0.0).predict(features)) == {TASK.positive}


@pytest.mark.parametrize("kind", ["graph", "preset", "auto"])
def test_printing_names_what_awaits_training(kind, tmp_path):
    learner = LEARNERS[kind]().train(TASK).configure(epochs=1)
    tp.save(learner, tmp_path / "model.zip")
    for one in (learner, tp.load(tmp_path / "model.zip")):
        assert repr(one).rpartition("awaiting the next: ")[2] in ("epochs", "torch_model_classif.epochs")
    assert "awaiting" not in repr(learner.train(TASK))


@pytest.mark.parametrize(
    ("values", "stops_early"),
    [({}, True), ({"epochs": 3}, False), ({"patience": 0}, False), ({"validate": None}, False)],
)
def test_mlp_stops_early_unless_it_is_told_how_to_train(values, stops_early):
    job = lrn("classif.mlp", **values).prepare(TASK).job
    assert (job.valid is not None) == bool(job.settings.patience) == stops_early


@pytest.mark.parametrize("role", [{"group": "one"}, {"weights": "few"}])
def test_mlp_holds_out_no_rows_that_it_cannot_spare(role):
    task = tp.as_task_regr({"x": range(60), "y": range(60), "one": [1] * 60, "few": [1] * 3 + [0] * 57}, "y", **role)
    job = lrn("regr.mlp").prepare(task).job
    assert job.valid is None and job.settings.epochs == 100


def test_calibration_without_validation_rows_is_refused():
    with pytest.raises(tp.ParamError, match="calibrate needs validation"):
        lrn("classif.mlp", epochs=1, calibrate=True).train(TASK)


def test_realmlp_picks_its_epoch_by_the_loss_for_a_rare_class():
    task = tp.as_task_classif({"x": range(100), "y": np.arange(100) < 5}, "y")
    assert [len(lrn("classif.realmlp").prepare(one).job.settings.measures_valid) for one in (task, TASK)] == [0, 1]
