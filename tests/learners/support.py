"""A frame as raw as users have them, and learners that train at once."""

import numpy as np
import pandas as pd

import torchpipes as tp
from torchpipes import lrn


def raw_frame(n=30):
    rng = np.random.default_rng(0)
    number = rng.normal(size=n)
    return pd.DataFrame(
        {
            "number": number,
            "gaps": np.where(rng.random(n) < 0.3, np.nan, 1.7e9 + rng.random(n)),
            "constant": 1,
            "empty": np.nan,
            "kind": rng.choice(["a", "b", None], n),
            "flag": False,
            "id": [f"row {row}" for row in range(n)],
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 999, n), "D"),
            "y": 500 + 100 * number,
        }
    )


def task_for(kind, frame):
    return tp.as_task_regr(frame, "y") if kind == "regr" else tp.as_task_classif(frame.assign(y=frame.y > 500), "y")


def quick(kind="classif", **values):
    return lrn(f"{kind}.auto", **{"epochs": 2, "neurons": 8, "n_members": 2, "seed": 1, **values})


def with_known(learner, values):
    """The learner with those of the values for which it has a parameter."""
    return learner.configure({name: value for name, value in values.items() if name in learner.param_set})
