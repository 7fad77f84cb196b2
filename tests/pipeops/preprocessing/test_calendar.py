import numpy as np
import pandas as pd

import torchpipes as tp


def test_date_parts_equal_pandas_on_every_day_of_a_whole_cycle_of_leap_years():
    dates = pd.Series(np.arange("1790-01-01", "2210-01-01", dtype="datetime64[D]")) + pd.Timedelta("23:59:59")
    dates[5] = pd.NaT
    parts = {
        "year": dates.dt.year,
        "month": dates.dt.month,
        "day_of_year": dates.dt.day_of_year,
        "day_of_month": dates.dt.day,
    }
    op = tp.po("datefeatures", parts=list(parts), cyclic=False, extrapolate=True)
    [task] = tp.as_graph(op).train(tp.as_task_regr({"date": dates, "y": np.zeros(len(dates))}, "y"))
    for part, expected in parts.items():
        np.testing.assert_array_equal(task.columns[f"date.{part}"].read(), expected)
