"""Copies of rows, and identifiers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import TargetEncoder

import torchpipes as tp
from torchpipes import lrn, po
from torchpipes.data.identifiers import identifiers
from torchpipes.data.inner_splits import InnerSplits

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(100, 3)), columns=["a", "b", "y"])
JOINED = pd.concat([FRAME] * 3, ignore_index=True)


def regr(frame, **roles):
    return tp.as_task_regr(frame, "y", **roles)


@pytest.mark.parametrize("frame", [JOINED, JOINED.assign(order_id=range(300))], ids=["equal", "but for an id"])
def test_copies_stay_on_one_side(frame):
    job = lrn("regr.mlp").prepare(regr(frame)).job
    bag_splits = InnerSplits(regr(frame)).of(tp.rsmp("cv", folds=3), 1)
    for train, test in [(job.train.task.row_ids, job.valid.task.row_ids), *bag_splits]:
        assert len(train) + len(test) == 300 and not set(train % 100) & set(test % 100)


def test_a_search_inside_a_fit_does_not_reward_memorising_copies():
    learner = tp.as_learner(KNeighborsRegressor(), n_neighbors=tp.to_tune([1, 30]))
    tuned = tp.auto_tuner(learner, tp.rsmp("cv", folds=3), "regr.mse", method="grid", seed=1).train(regr(JOINED))
    assert tuned.learner.param_set["n_neighbors"] == 30


def test_a_target_encoder_does_not_see_a_rows_copies():
    frame = pd.concat([FRAME.assign(shop=[f"shop {n}" for n in range(100)])] * 3, ignore_index=True)
    [encoded] = po("sklearn", TargetEncoder(), affect_columns=["shop"]).train([regr(frame)])
    assert encoded.row_ids.tolist() == list(range(300))
    assert encoded.data()["shop"].corr(frame["y"]) < 0.1


@pytest.mark.parametrize(("n_columns", "n_values", "noise"), [(2, 3, 0), (3, 6, 0), (5, 4, 1), (1, 200, 1)])
def test_rows_that_repeat_by_nature_are_split_like_any(n_columns, n_values, noise):
    frame = pd.DataFrame(RNG.integers(0, n_values, (1000, n_columns)))
    frame["y"] = frame.sum(axis=1) % 2 + noise * RNG.integers(0, 2, 1000)
    assert InnerSplits(regr(frame)).n_units > 950


def test_a_few_repeats_of_rounded_values_are_natural_unless_they_fill_a_class():
    rounded = pd.DataFrame(RNG.integers(0, 20, (100, 6))).assign(y=FRAME["y"])
    assert InnerSplits(regr(pd.concat([FRAME, FRAME[:10]]))).n_units == 100
    assert InnerSplits(regr(pd.concat([rounded, rounded[:10]]))).n_units == 110
    labelled = rounded.assign(y=np.arange(100) < 5)
    assert InnerSplits(tp.as_task_classif(pd.concat([labelled, labelled[:5], labelled[:5]]), "y")).n_units == 100


@pytest.mark.parametrize(
    ("name", "values", "is_one"),
    [
        ("id", range(100), True),
        ("CustomerID", RNG.permutation(10**6)[:100], True),
        ("row_number", range(100), True),
        ("token", [f"x{n:04}" for n in range(100)], True),
        ("S.No", range(100), True),
        ("level_0", range(0, 200, 2), True),
        ("id_client", RNG.permutation(10**6)[:100], True),
        ("loan", RNG.permutation(10**5)[:100], False),
        ("key_presses", RNG.permutation(10**5)[:100], False),
        ("shop_id", np.arange(100) % 10, False),
        ("day", range(100), False),
        ("cycle_no", range(100), False),
        ("price_index", range(100), False),
        ("paid", range(100), False),
        ("id", RNG.random(100), False),
    ],
)
def test_what_counts_as_an_identifier(name, values, is_one):
    assert identifiers(regr(FRAME.assign(**{name: values}))) == [name] * is_one


@pytest.mark.parametrize(
    "learner", [lrn("regr.auto", epochs=1, n_members=2), lrn("regr.mlp", epochs=1), tp.as_learner(Ridge())]
)
def test_an_identifier_is_named_and_not_needed_unless_it_was_chosen(learner):
    frame = FRAME.assign(id=range(100))
    assert "left out as identifiers" in repr(learner.train(regr(frame))) and "'id'" in repr(learner)
    assert learner.predict_newdata(FRAME).response.equals(learner.predict_newdata(frame).response)
    assert "left out" not in repr(learner.train(regr(frame, features=["a", "id"])))
    with pytest.raises(tp.DataError, match="id"):
        learner.predict_newdata(FRAME)


def test_a_model_without_its_identifier_saves_and_has_importances(tmp_path):
    task = regr(FRAME.assign(id=range(100)))
    tp.save(lrn("regr.mlp", epochs=1).train(task), tmp_path / "model.zip")
    loaded = tp.load(tmp_path / "model.zip")
    assert "left out" in repr(loaded) and len(loaded.predict_newdata(FRAME)) == 100
    assert not np.any(tp.permutation_importance(loaded, task, seed=1).table.loc["id"])


def test_identifiers_alone_are_refused():
    task = regr(FRAME[["y"]].assign(id=range(100)))
    with pytest.raises(tp.DataError, match=r"'id'.*features="):
        lrn("regr.auto").train(task)
    assert lrn("regr.torch_featureless", epochs=1).train(task).is_trained
