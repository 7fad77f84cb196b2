import numpy as np
import pandas as pd
import pytest
import sklearn.inspection
from sklearn.linear_model import LogisticRegression, Ridge

import torchpipes as tp
from torchpipes import lrn, tsk


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "noise": rng.normal(size=300),
            "size": np.where(rng.random(300) < 0.1, np.nan, rng.normal(size=300)),
            "$kind$": rng.choice(["a", "b", "c"], 300),
            "day": pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.to_timedelta(rng.integers(0, 99, 300), "D"),
        }
    )
    return frame.assign(y=frame["size"].fillna(0) + 5 * (frame["$kind$"] == "a"), weight=rng.random(300))


@pytest.fixture(scope="module")
def task(frame):
    return tp.as_task_regr(frame, "y", weights="weight")


@pytest.fixture(scope="module")
def ridge(task):
    return tp.as_learner(Ridge()).train(task)


def test_it_equals_scikit_learns_on_the_raw_frame(frame, task):
    X = frame[task.feature_names]
    estimator = tp.as_sklearn("regr.mlp", neurons=8, epochs=3, opt__lr=0.05, seed=1).fit(X, frame["y"])
    expected = sklearn.inspection.permutation_importance(
        estimator, X, frame["y"], scoring="r2", n_repeats=2, random_state=7, sample_weight=frame["weight"]
    )
    found = tp.permutation_importance(
        estimator.learner_, tp.as_task_regr(frame, "y", weights="weight"), "regr.rsq", n_repeats=2, seed=7
    )
    np.testing.assert_allclose(found.repeats.loc[X.columns], expected.importances, atol=1e-9)
    np.testing.assert_allclose(found.table["std"][X.columns], expected.importances_std, atol=1e-9)


@pytest.mark.parametrize("measure", [None, "regr.rsq"])
def test_a_useful_column_is_positive_whichever_way_the_measure_goes(ridge, task, measure):
    found = tp.permutation_importance(ridge, task, measure, row_ids=range(200, 300), n_repeats=2, seed=1)
    importance = found.table["importance"]
    assert list(importance.index[:2]) == ["$kind$", "size"]
    assert importance["size"] > 100 * abs(importance["noise"])
    assert found.baseline == ridge.predict(task, range(200, 300)).score(measure)


def test_a_group_is_shuffled_as_one():
    x = np.random.default_rng(0).normal(size=(100, 2))
    task = tp.as_task_regr({"a": 100 * x[:, 0] + x[:, 1], "b": 100 * x[:, 0], "y": x[:, 1]}, "y")
    learner = tp.as_learner(Ridge(alpha=1e-6)).train(task)
    found = tp.permutation_importance(learner, task, features={"both": ["a", "b"], "a": "a"}, n_repeats=2, seed=1)
    assert found.table["importance"]["both"] < 5 and found.table["importance"]["a"] > 5000


def test_a_bag_of_classifiers_and_a_column_that_it_never_saw():
    task = tsk("iris")
    seen = task.select(task.feature_names[1:])
    bag = tp.bagging(tp.as_learner(LogisticRegression(max_iter=500)), folds=2, seed=1).train(seen)
    importance = tp.permutation_importance(bag, task, "classif.logloss", n_repeats=1, seed=1).table["importance"]
    assert importance[task.feature_names[0]] == 0 and importance.iloc[0] > 0.5


def test_the_plot_shows_the_top_features_literally(ridge, task, tmp_path):
    found = tp.permutation_importance(ridge, task, n_repeats=2, seed=1)
    [axes] = (figure := found.plot(top=2)).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [r"\$kind\$", "size"]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(found.table["importance"].head(2).tolist())
    figure.savefig(tmp_path / "importance.svg")
    assert "$kind$" in repr(found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_repeats": 0}, "n_repeats"),
        ({"features": ["sise"]}, "Did you mean 'size'"),
        ({"features": []}, "no feature"),
        ({"measure": lambda truth, response: 0.0}, "with a direction"),
        ({"measure": ["regr.mse", "regr.mae"]}, "one measure"),
        ({"measure": tp.as_measure(lambda truth, response, sample_weight: np.nan, minimize=True)}, "nan on these rows"),
    ],
)
def test_mistakes_are_named(ridge, task, arguments, message):
    with pytest.raises(tp.Error, match=message):
        tp.permutation_importance(ridge, task, **arguments)


def test_it_needs_a_trained_learner_and_a_task(ridge, task, frame):
    with pytest.raises(tp.TrainingError, match="not trained"):
        tp.permutation_importance(lrn("regr.mlp"), task)
    with pytest.raises(tp.ParamError, match="learner_"):
        tp.permutation_importance(Ridge(), task)
    with pytest.raises(tp.DataError, match="as_task_regr"):
        tp.permutation_importance(ridge, frame)
