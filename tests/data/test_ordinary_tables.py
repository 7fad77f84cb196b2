"""Names, column types and row labels that real tables have."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.preprocessing import OneHotEncoder

import torchpipes as tp
from tests.data.cases import Fit, features, regr_task
from torchpipes import po

DAYS = pd.to_datetime([0, 1], unit="s")


@pytest.mark.parametrize(
    ("graph", "columns", "expected"),
    [
        (po("encode"), {"x": ["a", "a"], "x.a": [5, 6]}, {"_x.a": [1, 1], "x.a": [5, 6]}),
        (po("encode"), {"x": ["a.b"], "x.a": ["b"], "_x.a.b": [5]}, {"x.a.b": [1], "__x.a.b": [1], "_x.a.b": [5]}),
        (po("encode"), {"x": pd.Categorical([1, "1"])}, {"x.1": [1, 0], "_x.1": [0, 1]}),
        (po("datefeatures", parts=["time"]), {"t": DAYS, "t.time": [5, 6]}, {"_t.time": [0, 1], "t.time": [5, 6]}),
        (po("pca"), {"x": [1, 3], "PC1": ["a", "b"]}, {"_PC1": [-1, 1], "PC1": ["a", "b"]}),
        (po("sklearn", OneHotEncoder()), {"a": ["b_c"], "a_b": ["c"]}, {"a_b_c": [1], "_a_b_c": [1]}),
        (po("imputeoor"), {"x": [".MISSING", None]}, {"x": [".MISSING", "_.MISSING"]}),
        (
            po("collapsefactors"),
            {"x": [".OTHER", ".OTHER", ".UNUSED2", ".UNUSED2", "z"]},
            {"x": [".OTHER", ".OTHER", ".UNUSED2", ".UNUSED2", "_.OTHER"]},
        ),
        (
            [po("nop"), po("scale", scale=False), po("scale", scale=False)] >> po("featureunion"),
            {"x": [1, 3]},
            {"x": [1, 3], "_x": [-1, 1]},
        ),
    ],
)
def test_a_generated_name_gives_way(graph, columns, expected):
    task, graph = regr_task(**columns), tp.as_graph(graph)
    assert features(graph.train(task)[0]) == features(graph.predict(task)[0]) == expected


def test_generated_names_avoid_the_target_and_survive_saving(tmp_path):
    frame = pd.DataFrame({"x": [1, None, 3, 4], "missing_x": [7, 8, 9, 5], "c": list("aabb"), "c.a": [1.0, 2, 3, 4]})
    task = tp.as_task_regr(frame, "c.a")
    assert {"_c.a", "missing_x", "_missing_x"} <= set(tp.ppl("robustify").train(task)[0].feature_names)
    learner = Fit("regr.mlp").learner().train(task)
    tp.save(learner, tmp_path / "model.zip")
    assert_array_equal(tp.load(tmp_path / "model.zip").predict(task).values, learner.predict(task).values)
    assert tp.as_task_regr({"target": [1, 2]}, np.array([3, 4])).target_names == ["_target"]


def pivoted():
    names = [("sales", 2023), ("sales", 2024), ("size", 1), ("shop", 1), ("profit", "")]
    return pd.DataFrame(np.arange(40).reshape(8, 5) ** 2 % 11, columns=pd.MultiIndex.from_tuples(names))


def test_a_tuple_names_a_column_in_every_role(tmp_path):
    frame = pivoted()
    before, after, size, shop, profit = frame.columns
    task = tp.as_task_regr(frame, after, weights=size, group=shop)
    assert task.feature_names == ["('sales', 2023)", "('profit', '')"]
    assert_array_equal(task.truth(), frame[after])
    assert_array_equal(task.weights, frame[size])
    for chosen in (before, [before], ("sales", np.int64(2023))):
        found = [
            tp.as_task_regr(frame, "profit", features=chosen).feature_names,
            task.select(chosen).feature_names,
            tp.selector_name(chosen)(task),
            list(task.data(cols=chosen)),
        ]
        assert found == [["('sales', 2023)"]] * 4
    assert tp.as_task_regr(frame, frame[after]).target_names == task.target_names
    assert tp.as_task_regr(frame, (after, profit)).output_dim == 2
    learner = tp.as_learner(po("scale", affect_columns=before) >> Fit("regr.mlp").learner().graph).train(task)
    tp.save(learner, tmp_path / "model.zip")
    new = frame[[profit, before]].to_dict("records")
    assert_array_equal(tp.load(tmp_path / "model.zip").predict_newdata(new).values, learner.predict(task).values)


def test_an_estimator_notices_reordered_tuples():
    frame = pivoted()
    estimator = tp.as_sklearn(Ridge()).fit(frame, np.arange(8))
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame.iloc[:, ::-1])


@pytest.mark.parametrize("convert", [lambda table: table, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)])
@pytest.mark.parametrize(("levels", "ordered"), [(["low", "mid", "high"], True), ([30, 10, 20], False)])
def test_an_arrow_dictionary_keeps_its_order_and_type(convert, levels, ordered):
    chunks = [pa.DictionaryArray.from_arrays(codes, levels, ordered=ordered) for codes in ([2, 0], [None, 1])]
    data = convert(pa.table({"x": pa.chunked_array(chunks), "y": pa.chunked_array([chunks[0]] * 2)}))
    task = tp.as_task_classif(data, "y")
    assert task.feature_types == {"x": "ordered" if ordered else "factor"}
    assert task.levels()["x"] == task.class_names == levels
    assert tp.as_task_classif(data, data["y"], features=["x"]).class_names == levels
    assert features(task) == features(task.schema().conform(data)) == {"x": [levels[2], levels[0], None, levels[1]]}
    assert task.schema().conform(data).class_codes().tolist() == [2, 0, 2, 0]


def test_an_arrow_dictionary_may_have_nulls_and_repeats():
    column = pa.DictionaryArray.from_arrays([0, 1, 2, 3], ["b", None, "a", "b"])
    assert features(tp.as_task_regr(pa.table({"x": column, "y": range(4)}), "y")) == {"x": ["b", None, "a", "b"]}


@pytest.mark.parametrize(
    "data",
    [
        {"x": [1, 2], "y": [3, 4], "unused": np.zeros((5, 2))},
        pd.DataFrame([[1, 3, 0, 0], [2, 4, 0, 0]], columns=["x", "y", "unused", "unused"]),
        pa.table({"x": [1, 2], "y": [3, 4], "unused": pa.array([0, 1], pa.timestamp("s", "Nowhere/Land"))}),
        pl.DataFrame({"x": pl.Series([1, 2], dtype=pl.Int128), "y": [3, 4], "unused": [object(), object()]}),
    ],
)
def test_only_the_columns_in_use_are_read(data):
    task = tp.as_task_regr(data, "y", features=["x"])
    assert features(task) == features(task.schema().conform(data)) == {"x": [1, 2]}
    with pytest.raises(tp.DataError, match="columns are 'x', 'y', 'unused'"):
        tp.as_task_regr(data, "z", features=["x"])


@pytest.mark.parametrize("other", [0, 0.0, np.int8(0)])
def test_decimals_among_other_numbers_are_numbers(other):
    task = regr_task(x=pd.Series([Decimal(2), other, None], dtype=object))
    assert (task.feature_types, features(task)) == ({"x": "numeric"}, {"x": [2, 0, None]})


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([2, 0, 3, 1]),
        pd.Index(list("dcba")),
        pd.date_range("2024", periods=4, tz="UTC"),
        pd.MultiIndex.from_product([["a", "b"], [1, 0]]),
        pd.Index([7, 5, 6, 7]),
    ],
)
def test_a_pandas_index_chooses_rows_by_label(index):
    task = tp.as_task_regr(pd.DataFrame({"x": range(4), "y": range(4)}, index), "y")
    chosen, others = index[[0, 2, 3]], index[[1]]
    assert task.filter(chosen).row_ids.tolist() == [0, 2, 3]
    assert task.filter([3, 1, 1]).filter(others).row_ids.tolist() == [1]
    assert task.filter(index[:0]).nrow == 0
    custom = tp.rsmp("custom", train_sets=[chosen], test_sets=[others])
    assert [part.tolist() for part in custom.clone().split(task)[0]] == [[0, 2, 3], [1]]


@pytest.mark.parametrize(("labels", "message"), [([0], "no rows with the index labels 0"), ([7, 5], "label 7, so")])
def test_labels_that_choose_no_definite_rows_are_refused(labels, message):
    task = tp.as_task_regr(pd.DataFrame({"x": range(3), "y": range(3)}, [7, 5, 7]), "y")
    with pytest.raises(tp.DataError, match=message):
        task.filter(pd.Index(labels))


def test_advice_fits_the_op_that_gives_it():
    task = regr_task(x=list("aabbcc"))
    with pytest.raises(tp.DataError, match=r"Leave it out\.($|\n)"):
        po("scale", affect_columns=["x"]).train([task])
    with pytest.raises(tp.DataError, match=r'"collapsefactors", max_levels=2\)'):
        po("encode", max_levels=2).train([task])
