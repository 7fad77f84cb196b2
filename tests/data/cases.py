"""A small mixed frame, and learners that take it as it is."""

import numpy as np
import pandas as pd

import torchpipes as tp
from torchpipes import nn, po


def mixed_frame(n_rows=48):
    """Features of each plain type, some with gaps, and the target `y`. The floats are exact in float32."""
    rng = np.random.default_rng(0)
    row = np.arange(n_rows)
    return pd.DataFrame(
        {
            "age": np.where(row % 7 == 3, np.nan, rng.integers(80, 320, n_rows) / 4),
            "visits": rng.integers(0, 9, n_rows),
            "rooms": np.where(row % 5 == 1, np.nan, 1 + row % 2),
            "city": pd.array(np.where(row % 9 == 4, None, rng.choice(["Bern", "Lima", "Oslo"], n_rows)), dtype="str"),
            "member": rng.random(n_rows) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 400, n_rows), "D"),
            "y": row % 3,
        }
    )


def two_inputs():
    """Numbers and embedded categories side by side, up to the head."""
    categories = po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=2) >> nn("flatten")
    return [po("torch_ingress_num"), categories] >> nn("merge_cat") >> nn("head")


def graph_learner(task_type, **values):
    preprocessing = po("datefeatures") >> po("imputemedian") >> po("scale") >> po("collapsefactors")
    return tp.as_learner(preprocessing >> two_inputs() >> po(f"torch_model_{task_type}"), **values)


class Fit:
    """Trains one kind of learner on frames whose target is `y`."""

    def __init__(self, name):
        self.task_type, self.kind = name.split(".")

    def task(self, frame, **roles):
        return getattr(tp, f"as_task_{self.task_type}")(frame, "y", **roles)

    def learner(self, **values):
        values = {"epochs": 1, "seed": 1, **values}
        if self.kind == "mlp":
            return tp.lrn(f"{self.task_type}.mlp", neurons=8, **values)
        return graph_learner(self.task_type, **values)

    def __call__(self, frame, **values):
        return self.learner(**values).train(self.task(frame))


def regr_task(**columns):
    """A task with these features and a target of no interest."""
    frame = pd.DataFrame(columns)
    return tp.as_task_regr(frame.assign(y=np.arange(len(frame))), "y")


def features(task):
    """The features as lists, with None for what is missing."""
    frame = task.data(cols=task.feature_names).astype(object)
    return frame.where(frame.notna(), None).to_dict("list")
