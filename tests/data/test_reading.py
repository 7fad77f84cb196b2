"""From a column as users have it to a feature."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import torchpipes as tp
from tests.data.cases import features, regr_task

DAY = pd.Timestamp("2024-03-01 12:30")


@pytest.mark.parametrize(
    ("values", "kind", "read"),
    [
        ([1, 2], "integer", [1, 2]),
        (pd.array([1, None], "Int64"), "integer", [1, None]),
        ([Decimal("1.5"), None], "numeric", [1.5, None]),
        ([None, None], "factor", [None, None]),
        (pd.to_timedelta(["1min", None]), "numeric", [60, None]),
        ([True, None], "logical", [True, None]),
        (["TRUE", " false"], "logical", [True, False]),
        (["b ", "", "a"], "factor", ["b", None, "a"]),
        ([1, "a"], "factor", ["1", "a"]),
        (["1", "2", "3+"], "factor", ["1", "2", "3+"]),
        (["1", "2", "3+", "?"], "factor", ["1", "2", "3+", "?"]),
        (["1", "2", "none"], "factor", ["1", "2", "none"]),
        (["36 months", "60 months"], "factor", ["36 months", "60 months"]),
        ([f"0{code}" for code in range(100, 150)], "factor", [f"0{code}" for code in range(100, 150)]),
        (pd.Categorical(["1,5", "2024-01-01", "a", "A"]), "factor", ["1,5", "2024-01-01", "a", "A"]),
        (pd.Categorical(["s", "l"], ["s", "l"], ordered=True), "ordered", ["s", "l"]),
        (pd.cut([1, 9], [0, 5, 10]), "ordered", [pd.Interval(0, 5), pd.Interval(5, 10)]),
        ([DAY, pd.NaT], "date", [DAY, None]),
        ([datetime.date(1492, 10, 12), None], "date", [pd.Timestamp("1492-10-12"), None]),
        ([DAY.tz_localize("Asia/Tokyo")], "date", [DAY.tz_localize("Asia/Tokyo")]),
    ],
)
def test_a_column_is_read_by_its_values(values, kind, read):
    task = regr_task(x=values)
    assert task.feature_types == {"x": kind}
    assert features(task) == {"x": read}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,25"], "numbers.*'1,5'.*decimal="),
        (["1.5", "2.5", "n/a"], "numbers.*'n/a'"),
        (["1", "2", "n/a"], "numbers.*'n/a'"),
        (["1", "2", "#DIV/0!"], "numbers.*'#DIV/0!'"),
        (["$1,200", "$900"], r"numbers.*'\$1,200'"),
        (["12%", "7.5%"], "numbers.*'12%'"),
        ([1.5, 2.5, "?"], r"numbers.*'\?'"),
        ([*map(str, range(50)), "about 7"], "numbers.*'about 7'"),
        ([f"{number}.5 kg" for number in range(50)], "numbers.*'0.5 kg'"),
        (["2024-01-31", "2024-02-01T10:00:00Z"], "dates as text.*'2024-01-31'"),
        (["31/01/2024", "n/a"], "dates as text.*'31/01/2024'"),
        (["1 Jan 2024", "Feb 2, 2024"], "dates as text"),
        (["yes", "YES", "no"], "several ways: 'YES', 'yes'"),
        ([[1], [2]], "nested values"),
        ([1j, 2j], "complex values"),
        ([b"a", b"b"], "bytes values"),
        ([DAY.tz_localize("UTC"), DAY], "do not form one column"),
    ],
)
def test_a_column_in_disguise_is_refused_with_a_cell(values, message):
    with pytest.raises(tp.DataError, match=message) as raised:
        regr_task(price=values)
    assert "'price'" in str(raised.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("table.csv", "got str. Read a file with pandas"),
        (pl.LazyFrame({"y": [1]}), r"collect\(\)"),
        (np.zeros((2, 2, 2)), "two axes"),
        ({"a": [1], "y": [1, 2]}, "do not form a table"),
        (pd.DataFrame([[1, 2, 3]], columns=[1, "1", "y"]), "'1' occur more than once"),
        (pa.table([[1], [2]], names=["y", "y"]), "more than once"),
    ],
)
def test_what_is_no_table_is_refused(data, message):
    with pytest.raises(tp.DataError, match=message):
        tp.as_task_regr(data, "y")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_new_dates_are_read_on_the_training_clock(convert):
    tokyo = DAY.tz_localize("Asia/Tokyo")
    task = regr_task(x=[tokyo])
    new = task.schema().conform(convert(pd.DataFrame({"x": [tokyo.tz_convert("America/Lima")]})))
    assert new.columns["x"].read().tolist() == task.columns["x"].read().tolist()


@pytest.mark.parametrize("convert", [pl.DataFrame, pa.table])
def test_other_libraries_missing_booleans_stay_booleans(convert):
    task = tp.as_task_regr(convert({"x": [True, None, False], "y": [1, 2, 3]}), "y")
    assert (task.feature_types, features(task)) == ({"x": "logical"}, {"x": [True, None, False]})


def test_levels_are_found_when_new_data_read_them_as_numbers():
    task, encode = regr_task(x=["1", "2", "3+"]), tp.po("encode")
    encode.train(task)
    [encoded] = encode.predict(task.schema().conform({"x": [2.0, np.nan]}))
    assert features(encoded) == {"x.1": [0, 0], "x.2": [1, 0], "x.3+": [0, 0]}
