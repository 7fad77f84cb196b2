"""The searches whose first 2 candidates are in search_v1*.db. Change neither: users have such files."""

import numpy as np
import pandas as pd

import torchpipes as tp
from torchpipes import nn, po


def scaling_by(factor):
    return lambda x: factor * x


def version_1_search(storage, n_evals, factor=2, width=3):
    rows = np.arange(16)
    task = tp.as_task_regr(pd.DataFrame({"a": rows / 8, "b": rows % 3 / 2, "y": rows / 4 - rows % 3}), "y")
    layers = nn("linear", out_features=width) >> nn("fn", scaling_by(factor)) >> nn("head")
    graph = po("torch_ingress_num") >> layers >> po("torch_model_regr")
    learner = tp.as_learner(graph, epochs=1, opt__lr=tp.to_tune(0.01, 0.1))
    return tp.tune(task, learner, "holdout", "regr.mae", n_evals=n_evals, storage=storage)


def version_1_search_of_a_table(storage, n_evals, epochs=1):
    graph = tp.ppl("robustify") >> po("torch_ingress_num") >> nn("head") >> po("torch_model_classif")
    learner, folds = tp.as_learner(graph, epochs=epochs, opt__lr=tp.to_tune(0.01, 0.1)), tp.rsmp("cv", folds=2)
    return tp.tune(tp.tsk("penguins"), learner, folds, "classif.logloss", n_evals=n_evals, seed=1, storage=storage)
