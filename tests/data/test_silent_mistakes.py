"""Tables and calls that would give a wrong result without a sign."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.preprocessing import PowerTransformer, TargetEncoder

import torchpipes as tp
from tests.data.cases import Fit, features, mixed_frame, regr_task
from torchpipes import po

each_fit = pytest.mark.parametrize("fit", [Fit("regr.mlp"), Fit("regr.graph")], ids=["mlp", "graph"])


def test_later_dates_stay_within_what_training_saw():
    dates = pd.date_range("2023-01-01", periods=14 * 24, freq="h")
    graph = tp.ppl("robustify")
    seen = pd.DataFrame(features(graph.train(regr_task(t=dates))[0]))
    later = pd.DataFrame(features(graph.predict(regr_task(t=dates + pd.Timedelta(days=63)))[0]))
    assert_array_equal(later["t.time"], seen["t.time"].max())
    assert_array_equal(later.filter(regex="day_of_(year|month)"), np.zeros((len(dates), 4)))
    assert_allclose(later["t.hour_cos"], np.cos(dates.hour * np.pi / 12), atol=1e-9)
    assert_allclose(later["t.day_of_week_sin"], np.sin(dates.day_of_week * 2 * np.pi / 7), atol=1e-9)


@pytest.mark.parametrize(("name", "dtype"), [("y", None), ("y", "float32"), ("label", None)])
def test_a_feature_that_equals_a_target_given_as_values_is_refused(name, dtype):
    frame = pd.DataFrame({"x": np.arange(30), "y": np.arange(30) / 7, "label": ["a", "b"] * 15})
    as_task, values = tp.as_task_regr if name == "y" else tp.as_task_classif, frame[name].to_numpy(dtype)
    with pytest.raises(tp.DataError, match=f"feature '{name}' equals the target"):
        as_task(frame, values)
    assert as_task(frame, values, features=["x"]).feature_names == ["x"]


def test_a_target_with_other_row_labels_is_refused_unless_one_side_has_none():
    frame = mixed_frame()
    table, target = frame[["age"]].iloc[:30], frame.y.iloc[10:40]
    with pytest.raises(tp.DataError, match="index has other rows"):
        tp.as_task_regr(table, target)
    assert_array_equal(tp.as_task_regr(table.to_numpy(), target).truth(), target)
    assert_array_equal(tp.as_task_regr(table.set_axis(target.index), target.reset_index(drop=True)).truth(), target)


def test_a_boolean_series_is_matched_by_label():
    frame = mixed_frame()
    task = tp.as_task_regr(frame.sort_values("visits"), "y")
    assert task.filter(frame.y == 2).truth().tolist() == [2] * 16
    with pytest.raises(tp.DataError, match="mask's index does not match"):
        task.filter((frame.y == 2).set_axis(frame.index + 1))


@each_fit
def test_durations_are_seconds_in_new_data_too(fit):
    frame = mixed_frame().assign(wait=pd.to_timedelta(np.arange(48), "h"))
    learner = fit(frame)
    expected = learner.predict(fit.task(frame)).values
    for new in (frame, pl.from_pandas(frame), frame.assign(wait=np.arange(48) * 3600)):
        assert_array_equal(learner.predict_newdata(new).values, expected)


@each_fit
@pytest.mark.parametrize("dtype", [object, "str"])
def test_a_text_column_that_was_empty_in_training_is_ignored(fit, dtype):
    frame = mixed_frame().assign(note=pd.Series([None] * 48, dtype=dtype))
    learner = fit(frame)
    for later in ("hello", 1.5):
        assert_array_equal(*(learner.predict_newdata(new).values for new in (frame, frame.assign(note=later))))


def test_rows_without_a_target_need_no_weights():
    fit, frame = Fit("regr.mlp"), mixed_frame().assign(w=1.0)
    learner = fit.learner().train(fit.task(frame, weights="w"))
    assert_array_equal(*(learner.predict_newdata(new).values for new in (frame, frame.assign(y=np.nan, w=np.nan))))


@each_fit
@pytest.mark.parametrize("values", [[True, False], [1, 0]])
def test_values_of_a_type_that_no_trained_label_has_are_refused(fit, values):
    frame = mixed_frame().assign(answer=["yes", "no"] * 24)
    learner, new = fit(frame), frame.assign(answer=values * 24)
    for data in (new, fit.task(new), fit.task(new.astype({"answer": "category"}))):
        with pytest.raises(tp.DataError, match=r"'answer' has values such as .* cannot match"):
            learner.predict_newdata(data)


def test_a_named_column_that_an_op_cannot_take_is_refused():
    task = regr_task(zip=[10115, 80331], city=["a", "b"])
    with pytest.raises(tp.DataError, match="names 'zip', but encode cannot take integer"):
        po("encode", affect_columns=["zip", "city"]).train([task])


STAMPS = pd.date_range("2020", periods=60, freq="745h7min")


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        *(
            (STAMPS.strftime(layout), "dates as text")
            for layout in ("%a, %d %b %Y", "%A, %B %d, %Y", "%Y-%m", "%b %Y", "%H:%M", "%I:%M %p")
        ),
        ([stamp.ctime() for stamp in STAMPS], "dates as text"),
        ([f"${n / 10}{'KM'[n % 2]}" for n in range(60)], "should hold numbers"),
        ([f"{n} kg" if n % 2 else f"{n} lb" for n in range(60)], "should hold numbers"),
        ([1.5 * n if n % 5 else "n/a" for n in range(60)], "such as 'n/a'"),
        ([f"{n}.25" if n % 4 else f"<{n}.5 LOD" for n in range(60)], "should hold numbers"),
    ],
)
def test_more_kinds_of_disguised_text_are_refused(texts, cause):
    with pytest.raises(tp.DataError, match=cause):
        regr_task(x=list(texts))


@pytest.mark.parametrize(
    "texts", [["09:00", "13:45"], ["2010-11", "2011-12"], [f"{n}{'AB'[n % 2]}" for n in range(60)]]
)
def test_labels_that_only_resemble_it_pass(texts):
    assert regr_task(x=texts).feature_types == {"x": "factor"}


def test_a_pickled_view_holds_its_own_rows_and_gives_the_same_features():
    rows = [9, 1, 2]  # `age` has its gaps elsewhere
    view = tp.as_task_regr(mixed_frame(20_000), "y").filter(rows)
    stored = pickle.dumps(view)
    assert len(stored) < 5000
    pd.testing.assert_frame_equal(*(tp.ppl("robustify").train(one)[0].data() for one in (pickle.loads(stored), view)))


def test_the_trained_graph_holds_no_validation_rows():
    fit = Fit("regr.mlp")
    learners = [fit(mixed_frame(), validate=fit.task(mixed_frame(n_rows))) for n_rows in (48, 5000)]
    small, large = (len(pickle.dumps(learner.graph_model)) for learner in learners)
    assert large < small + 1000
    assert learners[1].validate.nrow == 5000


def test_copies_of_a_row_do_not_leak_its_target_into_a_target_encoder():
    frame = pd.DataFrame({"user": [f"u{n}" for n in range(200)], "y": np.arange(200) % 10 == 0})
    graph = po("classbalancing") >> po("sklearn", TargetEncoder())
    encoded = graph.train(tp.as_task_classif(frame, "y"))[0].data()
    assert len(encoded) == 200 and np.ptp(encoded.user) < 0.1


def prediction_of(labels):
    fit, frame = Fit("classif.mlp"), mixed_frame().assign(y=labels * 16)
    return fit(frame).predict_newdata(frame)


def test_a_metric_of_numbers_gets_the_labels():
    prediction = prediction_of([1, 5, 100])
    expected = (prediction.truth - prediction.response).abs().mean()
    assert prediction.score(metrics.mean_absolute_error) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (metrics.mean_absolute_error, "takes numbers"),
        (metrics.f1_score, r'partial\(f1_score, average="macro"\)'),
        (metrics.roc_auc_score, r'partial\(roc_auc_score, multi_class="ovr"\)'),
        (metrics.make_scorer(metrics.f1_score), "Pass the metric itself"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_with_the_fix(metric, cause):
    with pytest.raises(tp.ParamError, match=cause):
        prediction_of(["a", "b", "c"]).score(metric)


def test_the_suggested_options_work():
    prediction = prediction_of(["a", "b", "c"])
    assert prediction.score(partial(metrics.f1_score, average="macro")) == prediction.score("classif.f1")
    assert prediction.score(partial(metrics.roc_auc_score, multi_class="ovr")) == prediction.score("classif.auc")


def test_common_slips_are_told_their_fix():
    fit, frame = Fit("regr.mlp"), mixed_frame()
    task = fit.task(frame)
    with pytest.raises(tp.DataError, match=r"Pass split\.train"):
        fit.learner().train(task, tp.partition(task))
    with pytest.raises(tp.DataError, match=r"also given 'city'.*affect_columns"):
        po("sklearn", PowerTransformer()).train([task.select(["age", "city"])])
    with pytest.raises(tp.DataError, match="Compare the column with the one of 'yes', 'no' that means True"):
        tp.as_task_multilabel(frame.assign(a=["yes", "no"] * 24), ["a", "member"])
