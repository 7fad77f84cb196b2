import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris, make_regression
from sklearn.ensemble import BaggingRegressor, StackingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import torchpipes as tp
from torchpipes import lrn, nn, po, tsk

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Weights act on the loss, not on batches, imputers and scalers.",
    "check_dtype_object": "A dict in a cell raises DataError, which names the column, and not numpy's TypeError.",
}


def tiny(kind, *layers, **values):
    graph = tp.chain_graphs([po("imputemedian"), po("scale"), po("torch_ingress_num"), *layers, nn("head")])
    settings = {"epochs": 6, "batch_size": 64, "seed": 1, "opt.lr": 0.1, **values}
    return tp.as_sklearn(graph >> po(f"torch_model_{kind}"), **settings)


@pytest.fixture(scope="module")
def iris():
    X, y = load_iris(return_X_y=True, as_frame=True)
    return X, np.array(["c", "a", "b"])[y]


@pytest.fixture(scope="module")
def penguins():
    frame = tsk("penguins").data()
    return frame.drop(columns="species"), frame["species"]


@parametrize_with_checks([tiny("classif"), tiny("regr")], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked_as_scikit_learn_does():
    check_dataframe_column_names_consistency("LearnerClassifier", tiny("classif"))


@pytest.mark.parametrize("seeding", [{"seed": 3}, {"random_state": 3}, {"seed": 9, "random_state": 3}])
def test_a_raw_frame_gives_the_learners_own_prediction(penguins, seeding):
    X, y = penguins
    own = lrn("classif.mlp", neurons=8, epochs=2, seed=3).train(tsk("penguins")).predict_newdata(X)
    estimator = tp.as_sklearn("classif.mlp", neurons=8, epochs=2, **seeding).fit(X, y)
    np.testing.assert_array_equal(estimator.predict_proba(X), own.prob[list(estimator.classes_)])
    assert estimator.predict(X).tolist() == own.response.tolist()
    np.testing.assert_array_equal(estimator.predict_proba(pl.from_pandas(X)), own.prob)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(X), own.prob)


@pytest.mark.parametrize("labels", [[True, False], [7, -1], ["yes", "no"], [2.0, 1.0]])
def test_labels_come_back_as_they_were(labels):
    X = np.linspace(-1, 1, 40)[:, None]
    y = np.repeat(labels, 20)
    estimator = tiny("classif", epochs=40).fit(X, y)
    assert estimator.classes_.tolist() == sorted(labels)
    assert estimator.predict(X[[0, -1]]).dtype == y.dtype
    assert estimator.predict(X[[0, -1]]).tolist() == labels
    assert repr(estimator.fit(X, pd.Series(pd.array(labels).repeat(20))).classes_.tolist()) == repr(sorted(labels))
    assert estimator.set_params(threshold=0.0).fit(X, y).predict(X).tolist() == [max(labels)] * 40


def test_rows_of_mixed_types_keep_their_numbers():
    rows = [[number / 2, "ab"[number % 2]] for number in range(30)]
    estimator = tp.as_sklearn("regr.mlp", neurons=4, epochs=1, seed=1)
    expected = estimator.fit(pd.DataFrame(rows), range(30)).predict(pd.DataFrame(rows))
    np.testing.assert_array_equal(estimator.fit(rows, range(30)).predict(rows), expected)


def test_with_one_batch_and_no_preprocessing_a_weight_equals_repeating_the_row():
    X, y = make_regression(20, 3, random_state=0)
    weights = np.arange(20) % 3
    graph = po("torch_ingress_num") >> nn("head") >> po("torch_model_regr", epochs=5, batch_size=64, seed=1)
    estimator = tp.as_sklearn(graph, opt__lr=0.1)
    weighted = clone(estimator).fit(X, y, weights).predict(X)
    np.testing.assert_allclose(weighted, estimator.fit(X.repeat(weights, 0), y.repeat(weights)).predict(X), atol=1e-3)
    assert np.abs(weighted - estimator.fit(X, y).predict(X)).max() > 1


def test_rows_of_weight_zero_reach_no_scaler():
    X, y = make_regression(20, 3, random_state=0)
    X[:5] *= 1e6
    weighted = tiny("regr").fit(X, y, np.arange(20) >= 5)
    np.testing.assert_allclose(weighted.predict(X[5:]), tiny("regr").fit(X[5:], y[5:]).predict(X[5:]), rtol=1e-4)


def test_features_may_have_the_names_of_the_arguments_and_any_index():
    X, y = make_regression(20, 2, random_state=0)
    frame = pd.DataFrame(X, ["row"] * 20, ["y", "sample_weight"])
    weights = np.arange(1, 21)
    expected = tiny("regr").fit(X, y, weights).predict(X)
    np.testing.assert_array_equal(tiny("regr").fit(frame, pd.Series(y), weights).predict(frame), expected)


def test_a_target_left_in_the_frame_is_refused(penguins):
    X, y = penguins
    with pytest.raises(tp.DataError, match="'species' equals the target"):
        tiny("classif").fit(X.assign(species=y), y)


def test_parameters_go_to_a_copy_of_the_learner(iris):
    learner = lrn("classif.mlp", epochs=1)
    estimator = tp.LearnerClassifier(learner).set_params(opt__lr=0.5).fit(*iris)
    assert clone(estimator).get_params()["opt__lr"] == estimator.learner_.param_set["opt.lr"] == 0.5
    assert "opt.lr" not in learner.param_set.values and not estimator.learner.is_trained
    with pytest.raises(tp.ParamError, match="Did you mean 'neurons'"):
        estimator.set_params(neuron=3)
    with pytest.raises(NotFittedError):
        tp.as_sklearn(estimator.learner_).predict(iris[0])


def test_the_kind_follows_the_learner():
    assert is_classifier(tp.as_sklearn(tp.bagging("classif.mlp")))
    assert is_regressor(tp.as_sklearn(tp.auto_tuner(lrn("regr.mlp", p=tp.to_tune(0, 1)), "holdout", n_evals=2)))
    assert is_regressor(tp.as_sklearn(tp.as_learner(Ridge())))
    either = po("torch_ingress_num") >> nn("head") >> po("torch_model")
    assert is_regressor(tp.as_sklearn(either, "regr"))
    with pytest.raises(tp.ParamError, match="task_type='classif' or task_type='regr', got None"):
        tp.as_sklearn(either)
    with pytest.raises(tp.ParamError, match="takes task_type='classif', got 'regr'"):
        tp.as_sklearn("classif.mlp", "regr")


@pytest.mark.parametrize("key", [key for key in tp.mlr_learners if not key.endswith(".module")])
def test_every_preset_can_be_wrapped_and_cloned(key):
    estimator = clone(tp.as_sklearn(key, seed=4))
    assert is_classifier(estimator) == key.startswith("classif.")
    assert estimator.get_params()["seed"] == 4


def test_grid_search_over_a_layer_in_a_pipeline(iris):
    pipeline = make_pipeline(StandardScaler(), tiny("classif", nn("linear"), nn("relu")))
    name = "learnerclassifier__linear__out_features"
    search = GridSearchCV(pipeline, {name: np.array([1, 16])}, cv=2).fit(*iris)
    assert search.best_params_ == {name: 16} and search.best_score_ > 0.8
    assert search.best_estimator_[-1].learner_.network.linear.out_features == 16


def test_calibration(iris):
    calibrated = CalibratedClassifierCV(tiny("classif"), cv=2).fit(*iris, sample_weight=np.ones(150))
    assert calibrated.score(*iris) > 0.8


def test_bagging_seeds_each_member():
    X, y = make_regression(100, 3, random_state=0)
    bag = BaggingRegressor(tiny("regr", epochs=20), n_estimators=3, random_state=0).fit(X, y)
    assert bag.score(X, y) > 0.9
    assert len({member.learner_.model.seed for member in bag.estimators_}) == 3


def test_stacking_on_a_raw_frame(penguins):
    network = tp.as_sklearn("classif.mlp", neurons=8, epochs=3, opt__lr=0.03, seed=1)
    stack = StackingClassifier([("network", network)], LogisticRegression(), cv=2).fit(*penguins)
    assert stack.score(*penguins) > 0.9


def test_scores_that_take_probabilities(iris):
    assert cross_val_score(tiny("classif"), iris[0], iris[1] == "c", scoring="roc_auc", cv=2).min() > 0.9
