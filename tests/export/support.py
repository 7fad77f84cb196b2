"""A table with every kind of column, and calling an ONNX model as its metadata say."""

import ast
import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from torch.onnx._internal._lazy_import import onnxscript_apis

from docs.generate import examples_in

# Each conversion lists the same functions of onnxscript anew, which takes half of its time.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)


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
    """By the calling code in the docs."""
    code = ast.parse(examples_in(Path(__file__).parents[2] / "docs/export.md")[1])
    code.body = [one for one in code.body if isinstance(one, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    exec(compile(code, "export.md", "exec"), scope := {"about": metadata_of(session)})
    return scope["inputs_for"](frame)
