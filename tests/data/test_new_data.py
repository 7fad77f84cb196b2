"""New data that are written otherwise than the training data."""

import datetime
import unicodedata
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import torchpipes as tp
from tests.data.cases import Fit, features, regr_task
from torchpipes import po

CAFE, CREPE = "café", "crêpe"
NARROW = float(np.float32(0.1))


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def read_like(trained, new):
    return regr_task(x=trained).schema().conform(new if hasattr(new, "columns") else {"x": new})


def menu():
    return pd.DataFrame({"dish": [CAFE, CREPE] * 20, "y": [0.0, 1.0] * 20})


@pytest.mark.parametrize(
    ("levels", "new", "codes"),
    [
        ([CAFE, CREPE], [decomposed(CREPE), decomposed(CAFE).upper()], [1, 0]),
        ([decomposed(CAFE), "Café"], [CAFE, decomposed("Café"), "CAFÉ"], [0, 1, 2]),
        (["A1", "B2"], ["\uff22\uff12"], [1]),
        ([0.1, 1 / 3], np.float32([1 / 3, 0.1, 0.1001]), [1, 0, 2]),
        (np.float32([0.1, 0.7]), [0.7, "0.1", Decimal("0.1")], [1, 0, 0]),
        ([0.1, 0.7], np.float16([0.7, 0.1]), [1, 0]),
        ([2.0**24, 0.5], [2.0**24 + 1, 2.0**24 + 0.5], [2, 2]),
    ],
)
def test_a_level_is_found_in_any_form(levels, new, codes):
    task, ingress = regr_task(x=pd.Categorical(levels, levels)), po("torch_ingress_categ")
    ingress.train([task])
    [taken] = ingress.predict([task.schema().conform({"x": new})])[0].inputs.values()
    assert taken.columns["x"].read().tolist() == codes


@pytest.mark.parametrize(
    ("values", "merged"),
    [
        ([decomposed(CAFE), CAFE, decomposed(CREPE)], [CAFE, CAFE, decomposed(CREPE)]),
        (pd.Categorical([decomposed(CAFE), CAFE, "tea"]), [CAFE, CAFE, "tea"]),
        (pd.Categorical([NARROW, 0.1, 0.3, 0.3 + 1e-12]), [0.1, 0.1, 0.3, 0.3 + 1e-12]),
    ],
)
def test_forms_of_one_label_merge_in_training(values, merged):
    assert features(regr_task(x=values)) == {"x": merged}
    task = tp.as_task_classif({"x": range(len(values)), "y": values}, "y")
    assert (task.truth().tolist(), task.class_names) == (merged, sorted(set(merged)))


def test_classes_are_found_in_any_form():
    task = tp.as_task_classif(menu(), "dish", positive=decomposed(CAFE))
    new = task.schema().conform({"y": [0], "dish": [decomposed(CREPE)]})
    assert (task.positive, new.truth().tolist()) == (CAFE, [CREPE])


def test_so_are_groups_and_column_names():
    task = tp.as_task_regr({CAFE: [1, 2, 3], "shop": [CAFE, CREPE, decomposed(CAFE)], "y": range(3)}, "y", group="shop")
    assert task.groups.tolist() == [0, 1, 0]
    for table in (dict, pd.DataFrame, pl.DataFrame):
        assert features(task.schema().conform(table({decomposed(CAFE): [5]}))) == {CAFE: [5]}


def test_an_array_may_have_the_identifier_that_was_left_out():
    frame = pd.DataFrame({"id": range(30), "x": np.arange(30) % 7, "y": np.arange(30) % 7})
    learner = tp.as_learner(Ridge()).train(tp.as_task_regr(frame, "y"))
    assert_array_equal(learner.predict_newdata(frame.to_numpy()[:, :2]).values, learner.predict_newdata(frame).values)


def test_scikit_learns_encoders_get_the_trained_spelling():
    encoded = tp.as_learner(Ridge(), preprocess=po("sklearn", OneHotEncoder()))
    for learner in (encoded, tp.as_learner(make_pipeline(OneHotEncoder(), Ridge()))):
        learner.train(tp.as_task_regr(menu(), "y"))
        first, *others = learner.predict_newdata({"dish": [CREPE, decomposed(CREPE), "CRÊPE"]}).response
        assert others == [first, first]


def test_mostly_unknown_labels_are_named_once_also_after_loading(tmp_path):
    bag = tp.bagging(Fit("regr.mlp").learner(), folds=2).train(tp.as_task_regr(menu(), "y"))
    tp.save(bag, tmp_path / "bag.zip")
    new = menu().assign(dish=["coffee"] * 21 + [CAFE] * 19)
    for learner, data in ((bag, tp.as_task_regr(new, "y")), (tp.load(tmp_path / "bag.zip"), new)):
        with pytest.warns(UserWarning, match="21 of 40 rows, the column 'dish' .* 'coffee'") as caught:
            learner.predict_newdata(data)
        assert [one.filename for one in caught] == [__file__]


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        (["a", "b"] * 20, ["c"] * 9),
        (["a", "b"] * 20, ["c"] * 20 + ["a"] * 20),
        (["a", "b"] * 20, ["A "] * 20 + [None] * 30),
        ([f"id{n}" for n in range(40)], ["c"] * 40),
        ([f"id{n // 3}" for n in range(40)], ["c"] * 40),
        (["a"] * 30 + [f"id{n}" for n in range(10)], ["c"] * 40),
    ],
)
def test_new_labels_that_are_to_be_expected_raise_no_alarm(trained, new):
    learner = tp.as_learner(Ridge(), preprocess=tp.ppl("robustify")).train(regr_task(x=trained))
    with warnings.catch_warnings(action="error"):
        learner.predict_newdata({"x": new})


def test_our_own_splits_raise_no_alarm():
    task = tp.as_task_regr(menu().assign(shop=[0, 1] * 20), "y", group="shop")
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(tp.resample(task, Ridge(), tp.rsmp("cv", folds=2)).aggregate("regr.mse"))
        tp.bagging(Ridge(), folds=2).train(task).predict(task, [0, 2] * 10)  # one member knows the label
        Fit("regr.mlp").learner(validate=0.5).train(task)


PARIS = pd.DatetimeIndex(["2024-01-05 09:00", "2024-07-05 00:00", None], tz="Europe/Paris")


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        (PARIS, ["2024-01-05T08:00Z", "2024-07-05T00:00:00+02:00", ""]),
        (PARIS, ["2024-01-05T03:00-05:00", "2024-07-05", None]),
        (PARIS, [PARIS[0].tz_convert("Asia/Tokyo"), PARIS[1].to_pydatetime(), pd.NaT]),
        (PARIS, pd.Categorical(["2024-01-05 09:00", "2024-07-05", None])),
        (PARIS, pl.DataFrame({"x": ["2024-01-05 09:00:00.000", "2024-07-05", None]})),
        (PARIS, pd.array(PARIS.tz_convert("UTC"), pd.ArrowDtype(pa.timestamp("us", "UTC")))),
        (PARIS.tz_localize(None), [" 2024-01-05 09:00", datetime.date(2024, 7, 5), np.nan]),
    ],
)
def test_dates_in_any_form_are_put_on_the_training_clock(trained, new):
    assert_array_equal(read_like(trained, new).columns["x"].read(), regr_task(x=trained).columns["x"].read())


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (PARIS, "'x' have a time zone"),
        (["2024-01-05", "2024-01-05T09:00Z"], "'x' have a time zone"),
        (["05/01/2024"], "'05/01/2024', which is neither"),
        ([20240105], "20240105, which is neither"),
    ],
)
def test_ambiguous_dates_are_refused(new, message):
    with pytest.raises(tp.DataError, match=message):
        read_like(PARIS.tz_localize(None), new)


@pytest.mark.parametrize("dtype", [float, "Int64", "boolean", "datetime64[s]", "category"])
def test_a_column_that_was_empty_in_training_stays_empty(dtype):
    empty = pd.Series([None, None], dtype=dtype)
    for new in (["call back", "soon"], [1.5, 2.5]):
        assert features(read_like(empty, new)) == {"x": [None, None]}
        assert features(regr_task(x=empty).schema().conform(regr_task(x=new))) == {"x": [None, None]}
