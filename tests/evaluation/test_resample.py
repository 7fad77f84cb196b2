import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier, StackingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import torchpipes as tp
from tests.evaluation.support import CV, IRIS, fragile, small
from torchpipes.data.inner_splits import InnerSplits
from torchpipes.learners import fits, learner as training, runner

FEATURES = IRIS.data(cols=IRIS.feature_names)


def test_each_split_equals_a_fit_by_hand():
    learner = small(seed=np.int64(3))
    result = tp.resample(IRIS, learner, CV, seed=1, stack=False)
    by_hand = [learner.clone().train(IRIS, one.train).predict(IRIS, one.test) for one in CV.split(IRIS, 1)]
    for found, wanted in zip(result.predictions, by_hand, strict=True):
        pd.testing.assert_frame_equal(found.prob, wanted.prob)
    assert result.aggregate() == pytest.approx(np.mean([one.score() for one in by_hand]))
    assert list(result.aggregate(["classif.acc", "classif.ce"])) == ["classif.acc", "classif.ce"]
    assert result.score()["step"].str.contains("stack=False").all()
    assert not learner.is_trained


def test_folds_stack_and_agree_with_single_fits():
    stacked, single = (tp.resample(IRIS, small(), CV, seed=1, stack=stack, store_models=True) for stack in (1, 0))
    assert stacked.score()["step"].str.startswith("stacked").all()
    assert len({one.model.seed for one in stacked.learners}) == 3
    for one, other in zip(stacked.predictions, single.predictions, strict=True):
        np.testing.assert_allclose(one.values, other.values, atol=1e-4)


@pytest.mark.parametrize(("limit", "sizes"), [(1, [1] * 5), (4, [3, 2])])
def test_only_one_stack_is_prepared_at_a_time(monkeypatch, limit, sizes):
    events, prepare, run_jobs = [], fits.Request.prepare, training.run_jobs
    monkeypatch.setattr(runner, "stack_limit", lambda job: (limit, "too large"))
    monkeypatch.setattr(runner, "_KEPT_VALUES", 0)
    monkeypatch.setattr(fits.Request, "prepare", lambda *args: events.append("prepare") or prepare(*args))
    monkeypatch.setattr(training, "run_jobs", lambda jobs: events.append(len(jobs)) or run_jobs(jobs))
    steps = tp.resample(IRIS, small(epochs=1), tp.rsmp("cv", folds=5)).score()["step"]
    assert events == ["prepare", *(event for size in sizes for event in ["prepare"] * size + [size])]
    assert steps.str.contains("too large").all() == (limit == 1)


@pytest.mark.parametrize("fold", [0, 1])
def test_a_failed_fold_is_recorded_and_spoils_the_mean(fold):
    learner = fragile(int(CV.split(IRIS, 1)[fold].test[0]))
    with pytest.warns(RuntimeWarning, match="1 of 6 fits failed.*the row is missing"):
        comparison = tp.benchmark(IRIS, [learner, small()], CV, seed=1)
    result = comparison["iris", "fragile"]
    assert list(result.errors) == [fold] and result.predictions[fold] is None
    assert result.score()["classif.ce"].isna().tolist() == [number == fold for number in range(3)]
    assert "OSError: the row is missing" in result.score()["error"][fold] and "failed" in repr(comparison)
    assert math.isnan(result.aggregate())
    assert comparison.aggregate()["n_failed"].tolist() == [1, 0]
    assert comparison.plot().axes[0].get_yticklabels()[0].get_text() == "fragile (1 failed)"


def test_validating_on_the_test_rows_does_not_keep_them():
    result = tp.resample(IRIS, small(validate="test"), CV, seed=1, store_models=True)
    for learner, prediction in zip(result.learners, result.predictions, strict=True):
        assert learner.internal_valid_scores["loss"] == pytest.approx(prediction.score("classif.logloss"), rel=1e-4)
        assert learner.validate == "test"


def test_a_benchmark_gives_all_learners_the_same_splits(capsys):
    tasks, learners = [IRIS, tp.tsk("penguins")], [RandomForestClassifier(3), tp.lrn("classif.mlp", epochs=1)]
    result = tp.benchmark(tasks, learners, tp.rsmp("cv", folds=2), progress=True)
    assert "8/8" in capsys.readouterr().err
    for task in tasks:
        rows = [result[task.id, id].predictions[0].row_ids.tolist() for id in ("RandomForestClassifier", "classif.mlp")]
        assert rows[0] == rows[1]
    means = result.score().groupby(["task", "learner"], sort=False)["classif.ce"].mean()
    assert result.aggregate()["classif.ce"].tolist() == pytest.approx(means.tolist())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tp.resample(FEATURES, small(), CV), tp.DataError, "Expected a Task"),
        (lambda: tp.resample(IRIS, small(), CV, n_jobs=0), tp.ParamError, "n_jobs must be"),
        (lambda: tp.resample(IRIS, small(), CV, seed=-1), tp.ParamError, "seed must be"),
        (lambda: tp.resample(IRIS, fragile(-1), CV), OSError, "the row is missing"),
        (lambda: tp.resample(IRIS, small(epochs=0), "holdout").learners, tp.ParamError, "store_models=True"),
        (lambda: tp.benchmark(IRIS, [small(), small()], CV), tp.ParamError, "distinct ids"),
        (lambda: tp.as_learner(LinearRegression()).train(IRIS), tp.DataError, "not for 'classif' tasks"),
        (lambda: tp.as_learner(LinearRegression), tp.ParamError, "an object with fit and predict"),
        (lambda: tp.as_learner(LinearSVC()).predict(IRIS), tp.TrainingError, "not trained"),
        (lambda: tp.bagging(small()).network, AttributeError, "network"),
        (lambda: tp.bagging(fragile(0), 2).train(IRIS), OSError, "of the bag"),
        (lambda: tp.rsmp("time_series", test_size=50).split(IRIS), tp.DataError, "too short"),
        (lambda: tp.rsmp("custom", train_sets=[1, 2]), tp.ParamError, "list of row ids for each split"),
        (lambda: tp.rsmp("custom", train_sets=[[1]], test_sets=[[150]]).split(IRIS), tp.DataError, "no rows with"),
        (lambda: tp.rsmp("custom", train_sets=[[1]], test_sets=[[2], [3]]).split(IRIS), tp.ParamError, "1 train_sets"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("resampling", "group", "wanted"),
    [
        (tp.rsmp("time_series", folds=2), None, [([0, 1], [2, 3]), ([0, 1, 2, 3], [4, 5])]),
        (tp.rsmp("time_series", folds=2, test_size=1, gap=1, max_train_size=2), None, [([1, 2], [4]), ([2, 3], [5])]),
        (tp.rsmp("time_series", folds=2), "day", [([0], [1, 2, 3]), ([0, 1, 2, 3], [4, 5])]),
        (tp.rsmp("custom", train_sets=[range(3)], test_sets=np.array([[5, 4]])), None, [([0, 1, 2], [4, 5])]),
    ],
)
def test_splits_in_time_and_by_hand(resampling, group, wanted):
    task = tp.as_task_regr({"y": range(6), "day": list("cbbbaa")}, "y", group=group)
    assert [(one.train.tolist(), one.test.tolist()) for one in resampling.split(task)] == wanted


def test_an_estimator_predicts_as_it_does_alone_also_without_a_class():
    rows, pipeline = np.arange(50, 150), make_pipeline(StandardScaler(), LogisticRegression())
    learner = tp.as_learner(pipeline, logisticregression__fit_intercept=False).train(IRIS, rows)
    pipeline.set_params(logisticregression__fit_intercept=False).fit(FEATURES.iloc[rows], IRIS.truth(rows))
    found = pickle.loads(pickle.dumps(learner)).predict_newdata(FEATURES).values
    np.testing.assert_allclose(found, np.c_[np.zeros(150), pipeline.predict_proba(FEATURES)])


def test_an_estimator_without_probabilities_gives_its_response():
    learner = tp.as_learner(LinearSVC()).train(IRIS)
    assert learner.predict(IRIS).response.tolist() == learner.estimator.predict(FEATURES).tolist()


def test_an_estimator_follows_the_seed():
    first, again, other = (
        tp.as_learner(RandomForestClassifier(3), seed=seed).train(IRIS).predict(IRIS).values.tolist()
        for seed in (1, np.int64(1), 2)
    )
    assert first == again != other


def test_a_stack_of_estimators_is_a_learner_and_takes_weights():
    x, weights = np.arange(20.0), [1] * 19 + [0]
    task = tp.as_task_regr({"x": x, "y": np.r_[2 * x[:-1], 1000], "w": weights}, "y", weights="w")
    stack = StackingRegressor([("line", LinearRegression())], cv=2)
    for estimator in (stack, make_pipeline(StandardScaler(), stack)):
        np.testing.assert_allclose(tp.as_learner(estimator).train(task).predict(task).response, 2 * x, atol=0.01)
    with pytest.raises(tp.ParamError, match="fit and predict"):
        tp.as_learner(make_pipeline(StandardScaler()))


def test_default_ids_of_graphs_are_distinct_and_fit_a_printed_table():
    deep = [tp.nn("linear", out_features=2), tp.nn("relu")] * 3
    ends = [tp.nn("head"), tp.po("torch_model_classif", epochs=1)]
    bodies = [deep[:2], [*deep, tp.nn("tanh")], [*deep, tp.nn("gelu")]]
    graphs = [tp.chain_graphs([tp.po("torch_ingress_num"), *body, *ends]) for body in bodies]
    table = tp.benchmark(IRIS, graphs, "holdout", seed=1).aggregate()
    assert table.learner[0] == "linear.relu.head"
    assert table.learner.nunique() == 3
    assert all(f"{id}.tuned.bagged" in repr(table.learner + ".tuned.bagged") for id in table.learner)


def test_a_network_with_lazy_weights_is_resampled():
    body = tp.po("torch_ingress_num") >> tp.nn("module", torch.nn.LazyLinear(3)) >> tp.po("torch_model_classif")
    learner = tp.as_learner(body, epochs=1, seed=1)
    found, alone = (tp.resample(IRIS, learner, CV, seed=1, stack=stack) for stack in (True, False))
    assert found.aggregate("classif.logloss") == alone.aggregate("classif.logloss")


def test_an_estimator_takes_weights_and_labels():
    task = tp.as_task_regr({"x": [0, 1, 2, 3], "y": [0, 2, 4, 50], "w": [1, 1, 1, 0]}, "y", weights="w")
    assert tp.as_learner(LinearRegression()).train(task).predict(task).response.tolist() == pytest.approx([0, 2, 4, 6])
    with pytest.raises(tp.DataError, match="takes no sample_weight"):
        tp.as_learner(KNeighborsRegressor()).train(task)
    labels = tp.as_task_multilabel({"x": range(4), "a": [0, 0, 1, 1], "b": [1, 1, 1, 1]}, ["a", "b"])
    forest = tp.as_learner(RandomForestClassifier(2, bootstrap=False)).train(labels)
    assert forest.predict(labels).values.tolist() == [[0, 1], [0, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize("rows", [np.arange(149, 20, -1), np.arange(0, 150, 2).repeat(2)], ids=["reversed", "copies"])
def test_a_bag_averages_its_members_and_predicts_out_of_fold(rows):
    bag = tp.bagging(small(seed=4), folds=3, repeats=2).train(IRIS, rows)
    each = np.array([member.predict(IRIS).values for member in bag.members])
    np.testing.assert_allclose(bag.predict(IRIS).values, each.mean(axis=0))
    splits = InnerSplits(IRIS.filter(rows)).of(tp.rsmp("repeated_cv", folds=3, repeats=2), 4)
    wanted = [each[[row in split.test for split in splits], row].mean(axis=0) for row in rows]
    np.testing.assert_allclose(bag.oof_prediction.values, wanted, atol=1e-6)
    assert bag.oof_prediction.row_ids.tolist() == rows.tolist()
    assert len({member.model.seed for member in bag.members}) == 6
    assert all(member.model.step.startswith("stacked") for member in bag.members)


def test_a_bag_keeps_no_features():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 50))).add_prefix("x").assign(y=[0, 1] * 1000)
    learner = small(epochs=1, validate="test", threshold=0.9)
    bag = tp.bagging(learner, folds=2).train(tp.as_task_classif(frame, "y"))
    assert len(pickle.dumps(bag)) < frame.memory_usage().sum() / 3
    assert bag.predict_newdata(frame).threshold == bag.oof_prediction.threshold == 0.9
