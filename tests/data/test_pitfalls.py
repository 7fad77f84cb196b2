"""What real tables do to a learner, on the presets and on a graph with two inputs."""

import io
import pickle
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchpipes as tp
from tests.data.cases import Fit, mixed_frame, two_inputs
from torchpipes import nn, po

FITS = {name: Fit(name) for name in ("classif.mlp", "regr.mlp", "classif.graph", "regr.graph")}


@pytest.fixture(params=FITS)
def fit(request):
    return FITS[request.param]


@cache
def trained(fit):
    return fit(mixed_frame())


def values(learner, data):
    return learner.predict_newdata(data).values


def linear(*preprocessing, **settings):
    ops = [*preprocessing, po("torch_ingress_num"), nn("head"), po("torch_model_regr")]
    return tp.as_learner(tp.chain_graphs(ops), **{"epochs": 1, "seed": 1, **settings})


FORMS = {
    "category": lambda frame: frame.astype({"city": "category"}),
    "object": lambda frame: frame.astype(object),
    "nullable": lambda frame: frame.astype(
        {"age": "Float32", "visits": "UInt8", "rooms": "Int64", "member": "boolean", "city": "string", "y": "Int64"}
    ),
    "pd.NA": lambda frame: frame.astype(object).where(frame.notna(), pd.NA),
    "narrow": lambda frame: frame.astype({"age": "float32", "visits": "int8", "day": "datetime64[s]"}),
    "sparse": lambda frame: frame.astype({"age": "Sparse[float]", "visits": "Sparse[int]", "member": "Sparse[bool]"}),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow-backed dates and dictionaries": lambda frame: frame.astype({"day": "date32[pyarrow]"}).assign(
        city=pd.arrays.ArrowExtensionArray(pa.array(frame.city).dictionary_encode())
    ),
    "python dates": lambda frame: frame.assign(day=frame.day.dt.date),
    "padded text": lambda frame: frame.assign(city=(" " + frame.city).fillna(""), member=frame.member.astype(str)),
    "polars": pl.from_pandas,
    "polars categorical": lambda frame: pl.from_pandas(frame).cast(
        {"city": pl.Categorical, "day": pl.Date, "rooms": pl.Int32, "age": pl.Decimal(6, 2)}
    ),
    "polars enum": lambda frame: pl.from_pandas(frame).cast({"city": pl.Enum(["Bern", "Lima", "Oslo"])}),
    "arrow": pa.Table.from_pandas,
    "arrow dictionary": lambda frame: pa.Table.from_pandas(frame.astype({"city": "category"})),
    "numpy records": lambda frame: frame.to_records(index=False),
    "dict": lambda frame: frame.to_dict("list"),
    "list of rows": lambda frame: frame.to_dict("records"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_table_gives_the_plain_frames_result(fit, form):
    frame = mixed_frame()
    expected, other = values(trained(fit), frame), FORMS[form](frame)
    assert_array_equal(values(trained(fit), other), expected)
    assert_array_equal(values(fit(other), frame), expected)


def test_a_numpy_array_equals_its_frame(fit):
    frame = mixed_frame()[["age", "visits", "y"]]
    array = frame.to_numpy()[:, :2].copy()
    task = getattr(tp, f"as_task_{fit.task_type}")(array, frame.y.to_numpy())
    expected = values(fit(frame), frame)
    assert_array_equal(values(fit.learner().train(task), array), expected)
    assert_array_equal(values(fit(frame), array), expected)


NEW_DATA = {
    "reordered": lambda frame: frame[frame.columns[::-1]],
    "no target": lambda frame: frame.drop(columns="y"),
    "missing target": lambda frame: frame.assign(y=np.nan),
    "extra": lambda frame: frame.assign(notes=[[1]] * len(frame), price="$1,200"),
    "extra polars array": lambda frame: pl.from_pandas(frame).with_columns(pl.Series("v", np.ones((len(frame), 2)))),
    "levels reordered": lambda frame: frame.assign(city=pd.Categorical(frame.city, ["Oslo", "Rome", "Lima", "Bern"])),
    "levels in capitals": lambda frame: frame.assign(city=frame.city.str.upper()),
    "numbers as text": lambda frame: frame.astype({"age": "str"}),
    "booleans as numbers": lambda frame: frame.astype({"member": float}),
}


@pytest.mark.parametrize("change", NEW_DATA)
def test_new_data_are_matched_by_name_and_value(fit, change):
    frame = mixed_frame()
    assert_array_equal(values(trained(fit), NEW_DATA[change](frame)), values(trained(fit), frame))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="age"), "feature 'age' is not in the data"),
        (lambda frame: frame.rename(columns={"age": " Age"}), "'age' is not in the data.*Did you mean ' Age'"),
        (lambda frame: frame.assign(age="1,5"), "'age' should hold numbers.*'1,5'"),
        (lambda frame: frame.assign(member="maybe"), "'member' should hold True and False.*'maybe'"),
        (lambda frame: frame.assign(day="01/02/2024"), "'day' held dates.*'01/02/2024'.*to_datetime"),
        (lambda frame: frame.rename(columns={"visits": "age"}), "'age' occur more than once"),
        (lambda frame: frame.iloc[:0], "no rows"),
        (lambda frame: frame.iloc[0], r"iloc\[\[i\]\]"),
    ],
)
def test_faulty_new_data_are_refused_by_name(fit, change, message):
    with pytest.raises(tp.DataError, match=message):
        trained(fit).predict_newdata(change(mixed_frame()))


def test_new_and_missing_levels_share_the_neutral_encoding(fit):
    rows = mixed_frame().iloc[[0] * 4].assign(city=["Rome", "Kyiv", None, "Bern"])
    rome, kyiv, missing, bern = values(trained(fit), rows)
    assert np.isfinite(rome).all()
    assert_allclose([kyiv, missing], [rome, rome], rtol=1e-6)
    assert not np.allclose(bern, rome)


@pytest.mark.parametrize("nothing", [None, np.nan, pd.NA])
def test_a_row_without_any_value_gets_a_finite_prediction(fit, nothing):
    assert np.isfinite(values(trained(fit), dict.fromkeys(mixed_frame().columns, nothing))).all()


def test_declared_levels_keep_their_spaces_at_prediction(fit):
    frame = pd.DataFrame({"code": pd.Categorical(["a", " a", ""] * 4), "y": [0, 1, 2] * 4})
    learner = fit(frame)
    expected = learner.predict(fit.task(frame)).values
    assert len(np.unique(expected[:3, 0])) == 3
    assert_array_equal(values(learner, frame), expected)
    assert_array_equal(values(learner, frame.astype({"code": "str"})), expected)


def test_a_boolean_that_was_always_false_takes_both_values(fit):
    frame = mixed_frame().assign(member=False)
    learner = fit(frame)
    assert np.isfinite(values(learner, frame)).all()
    assert_array_equal(values(learner, frame.assign(member=True)), values(learner, frame.assign(member=None)))


@pytest.mark.parametrize(
    "columns",
    [
        {"constant": 3.5, "text": "same"},
        {"gaps": np.nan, "none": None, "dates": pd.NaT, "levels": pd.Categorical([None] * 12)},
        {"only": ["a", "b"] * 6},
        {"constant in the fold": [0.0] * 9 + [1, 2, 3], "missing in the fold": [None] * 9 + ["a", "b", "b"]},
    ],
)
def test_degenerate_features_train_without_nan(fit, columns):
    task = fit.task(pd.DataFrame({**columns, "y": [0, 1, 2] * 4}))
    learner = fit.learner().train(task, range(9))
    assert np.isfinite(learner.history["train.loss"]).all()
    assert np.isfinite(learner.predict(task).values).all()


@pytest.mark.parametrize("in_training", [np.nan, 7.0])
def test_a_feature_that_never_varied_cannot_move_predictions(fit, in_training):
    frame = mixed_frame().assign(income=in_training)
    learner = fit(frame)
    assert_array_equal(values(learner, frame.assign(income=50_000.0)), values(learner, frame.assign(income=7.0)))


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "'b' have missing.*imputemedian"), (np.inf, "'b'.*infinite"), (1e300, "too large")]
)
def test_a_graph_without_imputation_names_the_unusable_columns(value, message):
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [1.0, 2, 3], "y": [1, 2, 3]})
    faulty = frame.assign(b=[1, value, 3])
    with pytest.raises(tp.DataError, match=message):
        linear().train(tp.as_task_regr(faulty, "y"))
    with pytest.raises(tp.DataError, match=message):
        linear().train(tp.as_task_regr(frame, "y")).predict_newdata(faulty)


@pytest.mark.parametrize(("column", "fix"), [("city", "encode"), ("day", "robustify")])
def test_a_feature_that_no_ingress_op_takes_is_named(column, fix):
    with pytest.raises(tp.DataError, match=f"{column}.*{fix}"):
        linear().train(tp.as_task_regr(mixed_frame()[["visits", column, "y"]], "y"))


def with_ids(n_rows):
    return mixed_frame(n_rows).assign(id=[f"customer-{row}" for row in range(n_rows)])


def test_an_id_column_does_no_harm(fit):
    frame = with_ids(300)
    learner = fit(frame)
    assert_array_equal(values(learner, frame.assign(id="someone new")), values(learner, frame))


def test_a_pickled_learner_holds_no_rows_and_predicts_the_same(fit):
    small, large = (fit(with_ids(n_rows), batch_size=8192) for n_rows in (1_000, 50_000))
    stored = pickle.dumps(large)
    assert len(stored) == pytest.approx(len(pickle.dumps(small)), rel=0.01)
    assert b"customer-" not in stored
    assert_array_equal(values(pickle.loads(stored), with_ids(20)), values(large, with_ids(20)))


@pytest.mark.parametrize("imputer", ["imputesample", "imputehist"])
def test_sampling_imputers_store_no_rows(imputer):
    tasks = [tp.as_task_regr(mixed_frame(n_rows)[["age", "y"]], "y") for n_rows in (1_000, 50_000)]
    small, large = (len(pickle.dumps(linear(po(imputer), batch_size=8192).train(task))) for task in tasks)
    assert large == pytest.approx(small, rel=0.01)


@pytest.mark.parametrize(
    "index",
    [
        [7] * 48,
        [f"r{-row}" for row in range(48)],
        range(48, 0, -1),
        pd.MultiIndex.from_product([range(8), list("abcdef")]),
    ],
)
def test_any_index_is_carried_and_never_aligned(fit, index):
    frame = mixed_frame().set_axis(index)
    prediction = fit(frame).predict(fit.task(frame), [5, 0, 9])
    assert_allclose(prediction.values, values(trained(fit), mixed_frame())[[5, 0, 9]], rtol=1e-5)
    assert prediction.row_ids.tolist() == [5, 0, 9]
    assert prediction.truth.tolist() == [2, 0, 0]
    assert prediction.response.index.equals(frame.index[[5, 0, 9]])
    assert prediction.to_frame().index.equals(frame.index[[5, 0, 9]])


def test_one_row_at_a_time_equals_all_at_once(fit):
    frame, learner = mixed_frame().head(6), trained(fit)
    singles = [learner.predict_newdata(frame.iloc[[row]]) for row in range(6)]
    assert singles[0].response.shape == (1,)
    assert_allclose(np.vstack([one.values for one in singles]), values(learner, frame), rtol=1e-5)
    assert_array_equal(values(learner, frame.to_dict("records")[4]), singles[4].values)


def test_timestamps_are_scaled_before_the_cast(fit):
    near_zero = pd.DataFrame({"time": np.arange(48), "y": np.arange(48) // 16})
    stamps = near_zero.assign(time=near_zero.time + 1_700_000_000)
    assert_allclose(values(fit(stamps), stamps), values(fit(near_zero), near_zero), rtol=1e-5)


def test_validation_rows_do_not_reach_the_preprocessing(fit):
    frame = mixed_frame()
    learner = fit.learner(validate=0.25)
    job = learner.prepare(fit.task(frame)).job
    extreme = frame.copy()
    extreme.loc[job.valid.task.row_ids, ["age", "rooms"]] = 1e6
    other = learner.prepare(fit.task(extreme)).job
    for ours, theirs in zip(job.train.inputs, other.train.inputs, strict=True):
        assert_array_equal(ours, theirs)
    assert other.valid.inputs[0].max() > 2 * job.valid.inputs[0].max()


def test_a_frame_sorted_by_class_trains_well():
    task = tp.tsk("penguins")
    split = tp.partition(task, seed=1)
    settings = {"epochs": 15, "seed": 1, "opt.lr": 0.02}
    for fit in (FITS["classif.mlp"], FITS["classif.graph"]):
        learner = fit.learner(**settings).train(task, split.train)
        assert learner.predict(task, split.test).score("classif.acc") > 0.95


def test_training_and_prediction_leave_the_frame_unchanged(fit):
    frame = mixed_frame()
    fit(frame).predict_newdata(frame)
    pd.testing.assert_frame_equal(frame, mixed_frame())


def test_an_int8_frame_is_never_copied_whole(fit):
    n_rows, n_columns = 150_000, 100
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (n_rows, n_columns), dtype=np.int8))
    frame["y"] = frame[0]
    learner = fit(frame.head(50), epochs=0)
    tracemalloc.start()
    try:
        task = fit.task(frame)
        learner.train(task, np.arange(0, n_rows, 2))
        prediction = learner.predict_newdata(frame)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(prediction) == n_rows
    assert peak < 1.5 * n_rows * n_columns  # numpy's memory alone; a float64 copy takes 8 bytes a cell
    assert np.shares_memory(task.filter([3, 4]).columns["5"].data, frame[5].to_numpy())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b;y\n1;2;0\n", "columns are 'a;b;y'.*sep=';'"),
        ("a\tb\ty\n1\t2\t0\n", r"sep='\\t'"),
        ("Report,,\na,b,y\n1,2,0\n", "'Report'.*title row"),
        ("sep=,\na,y\n1,0\n", "skiprows=1"),
        ("a, Y\n1,0\n", "Did you mean ' Y'"),
        ("a,y\n", "no rows"),
        ("a,y\n1,0\n2,\n", "target 'y' is missing in 1 of 2 rows.*dropna"),
        (",a,y\n0,5,0\n1,5,1\n", "'Unnamed: 0' is a saved index.*index_col=0"),
    ],
)
def test_a_misread_file_is_explained(fit, text, message):
    with pytest.raises(tp.DataError, match=message):
        fit.task(pd.read_csv(io.StringIO(text)))


def test_a_separator_at_the_end_of_each_line_adds_no_feature():
    assert tp.as_task_regr(pd.read_csv(io.StringIO("a,y,\n1,0,\n2,1,\n")), "y").feature_names == ["a"]


def test_ingress_ops_share_the_features_and_give_unseen_levels_one_code():
    frame = pd.DataFrame({"n": [1, 2, 3, 4], "c": ["b", "a", None, "c"], "flag": [False, False, None, True], "y": 0})
    task = tp.as_task_regr(frame, "y")
    job = tp.as_learner(two_inputs() >> po("torch_model_regr"), validate=task.filter([3])).prepare(task, [0, 1, 2]).job
    assert [tensor.tolist() for tensor in job.train.inputs] == [[[1], [2], [3]], [[1, 0], [0, 0], [3, 2]]]
    assert [tensor.tolist() for tensor in job.valid.inputs] == [[[4]], [[3, 2]]]
