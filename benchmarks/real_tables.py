"""One graph for numbers and categories, trained on real tables as they are, beside the recorded errors of peers.

The folder holds CSV files and an index.json: a list of {"name", "file", "target", "task", "peers"}, where
"task" is "binary", "multiclass" or "regression", and "peers" has a "<peer>_error" for each peer. Errors are
error rates or RMSEs on the last quarter of at most 10,000 shuffled rows, after training on the others.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import medians, print_table

import torchpipes as tp
from torchpipes import nn, po

MAX_ROWS = 10_000


def mixed_learner(task_type, width=256, **values):
    """Numbers and embedded categories side by side, into one perceptron."""
    numbers = po("torch_ingress_num")
    categories = po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=8) >> nn("flatten")
    hidden = nn("linear", out_features=width) >> nn("silu") >> nn("dropout", p=0.1)
    graph = (
        po("datefeatures")
        >> po("imputemedian")
        >> po("scale")
        >> po("collapsefactors")
        >> [numbers, categories]
        >> nn("merge_cat")
        >> nn("block", hidden, n_blocks=3)
        >> nn("head")
        >> po(f"torch_model_{task_type}", seed=0, **values)
    )
    return tp.as_learner(graph)


def read(folder, table, seed=0, n_rows=MAX_ROWS):
    """The frame, and the rows to use in a shuffled order."""
    frame = pd.read_csv(folder / table["file"], keep_default_na=False, na_values=[""])
    return frame, np.random.RandomState(seed).permutation(len(frame))[:n_rows]


def task_of(frame, table):
    return (tp.as_task_regr if table["task"] == "regression" else tp.as_task_classif)(frame, table["target"])


def stacking_gain(folder, table):
    """For 10 folds of a network of width 32, over 5 epochs in batches of 64."""
    frame, order = read(folder, table)
    task = task_of(frame, table).filter(order)
    run = partial(tp.resample, task, mixed_learner(task.task_type, 32, epochs=5, batch_size=64), tp.rsmp("cv"), seed=1)
    steps = []
    seconds = medians({"stack": lambda: steps.extend(run().score()["step"]), "alone": partial(run, stack=False)}, 1)
    return f"{seconds['alone'] / seconds['stack']:.2f}" if all(one.startswith("stacked") for one in steps) else steps[0]


def evaluate(folder, table, peers, epochs):
    frame, order = read(folder, table)
    train, test = np.split(order, [len(order) * 3 // 4])
    is_regression = table["task"] == "regression"
    start = time.perf_counter()
    task = task_of(frame, table)
    learner = mixed_learner(task.task_type, epochs=epochs, patience=20).train(task, train)
    seconds = time.perf_counter() - start
    error = learner.predict_newdata(frame.iloc[test]).score("regr.rmse" if is_regression else "classif.ce")
    errors = [error, *(table["peers"].get(f"{peer}_error", np.nan) for peer in peers)]
    shown = [f"{one:,.2f}" if is_regression else f"{one:.4f}" for one in errors]
    measure = "RMSE" if is_regression else "error rate"
    return [table["name"], measure, *shown, learner.model.epochs, f"{seconds:.1f}", stacking_gain(folder, table)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=200, help="the most epochs; training stops early")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    tables = json.loads((arguments.folder / "index.json").read_text(encoding="utf-8"))
    keys = {key for table in tables for key in table["peers"] if key.endswith("_error")}
    peers = sorted(key.removesuffix("_error") for key in keys)
    header = ["Table", "Measure", "torchpipes", *peers, "Epochs", "Fit seconds", "Gain from stacking"]
    print_table(header, (evaluate(arguments.folder, table, peers, arguments.epochs) for table in tables))


if __name__ == "__main__":
    main()
