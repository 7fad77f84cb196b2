"""A table with every kind of column, and calling an ONNX model as its metadata say."""

import json

import numpy as np
import onnxruntime
import pandas as pd


def table(n_rows=80, seed=0):
    rng = np.random.default_rng(seed)

    def with_gaps(values):
        return pd.Series(values).mask(rng.random(n_rows) < 0.15)

    seconds = pd.to_timedelta(rng.integers(0, 10**8, n_rows), "s")
    frame = pd.DataFrame(
        {
            "skewed": with_gaps(rng.lognormal(size=n_rows)),
            'kind "a"': with_gaps(rng.choice(["x", "y", "z", "ü"], n_rows, p=[0.5, 0.3, 0.18, 0.02])),
            "stamp": 1.7e9 + rng.normal(size=n_rows),
            "count": rng.integers(0, 4, n_rows),
            "flag": with_gaps(pd.array(rng.random(n_rows) < 0.5, "boolean")),
            "grade": pd.Categorical(rng.choice([10, 30], n_rows), [30, 20, 10], ordered=True),
            "when": with_gaps(pd.Timestamp("2019-12-30", tz="Asia/Tokyo") + seconds),
            "constant": 2.5,
        }
    )
    return frame.assign(y=frame["stamp"] - 1.7e9 + frame["count"])


def new_rows():
    """Rows with what training did not have."""
    frame = table(40, seed=1).astype({"count": float, "grade": object})
    frame.loc[0, ["skewed", "count", "constant"]] = np.inf, np.nan, 7.0
    frame.loc[1, ['kind "a"', "grade", "skewed"]] = "new", 20, -5.0
    frame.loc[2, ["grade", "skewed", "when"]] = None, 50.0, pd.Timestamp("1968-02-29", tz="Asia/Tokyo")
    return frame


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def metadata_of(session):
    return {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


def inputs_for(session, frame):
    about, frame = metadata_of(session), frame.copy()
    for name, zone in about["dates"].items():
        frame[name] = (frame[name].dt.tz_convert(zone).dt.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds()
    codes = [
        [-1 if pd.isna(value) else [*column["levels"], value].index(value) for value in frame[column["name"]]]
        for column in about["codes"]
    ]
    inputs = {"numbers": frame[about["numbers"]].to_numpy(float), "codes": np.array(codes, np.int64).T}
    return {port.name: inputs[port.name] for port in session.get_inputs()}
