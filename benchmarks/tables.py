"""From a mixed frame to predictions, beside scikit-learn's ColumnTransformer with skorch.

Both impute medians, scale, encode one-hot and hold the same network. No epoch is run, so the
times are those of the data's way alone. Memory is measured in a fresh process for each.
"""

import argparse
import multiprocessing
import threading
import time

import numpy as np
import pandas as pd
import psutil
import skorch
import torch
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from timing import medians, print_table

import torchpipes as tp
from torchpipes import nn, po

N_LEVELS = 5
WIDTH = 50 + 20 + 20 * N_LEVELS + 10 * 2


def mixed_frame(n_rows):
    """50 floats with gaps, 20 integers, 10 texts, 10 categories, 10 booleans, and a target."""
    rng = np.random.default_rng(0)
    labels = pd.array([f"level {number}" for number in range(N_LEVELS)], dtype="str")
    columns = {f"float{n}": np.where(rng.random(n_rows) < 0.02, np.nan, rng.normal(n, 1, n_rows)) for n in range(50)}
    columns |= {f"int{n}": rng.integers(0, 100, n_rows) for n in range(20)}
    columns |= {f"text{n}": labels.take(rng.integers(0, N_LEVELS, n_rows)) for n in range(10)}
    columns |= {f"kind{n}": pd.Categorical.from_codes(rng.integers(0, N_LEVELS, n_rows), labels) for n in range(10)}
    columns |= {f"flag{n}": rng.random(n_rows) < 0.3 for n in range(10)}
    return pd.DataFrame({**columns, "y": rng.integers(0, 3, n_rows)}, copy=False)


def fit_ours(task):
    preprocessing = po("imputemedian") >> po("scale") >> po("encode")
    network = po("torch_ingress_num") >> nn("linear", out_features=64) >> nn("relu") >> nn("head")
    return tp.as_learner(preprocessing >> network >> po("torch_model_classif", epochs=0)).train(task)


def fit_peer(frame):
    numbers = [name for name in frame if name.startswith(("float", "int"))]
    categories = [name for name in frame if name.startswith(("text", "kind", "flag"))]
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    network = torch.nn.Sequential(torch.nn.Linear(WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    return make_pipeline(
        ColumnTransformer([("numbers", scaler, numbers), ("categories", encoder, categories)]),
        FunctionTransformer(np.float32),
        skorch.NeuralNetClassifier(
            network, criterion=torch.nn.CrossEntropyLoss, max_epochs=0, train_split=None, batch_size=2048
        ),
    ).fit(frame, frame["y"].to_numpy())


def whole_job(who, frame):
    if who == "ours":
        return fit_ours(tp.as_task_classif(frame, "y")).predict_newdata(frame).prob
    return fit_peer(frame).predict_proba(frame)


def added_memory(who, n_rows):
    """The most that the process's memory rises above that with the frame loaded."""
    whole_job(who, mixed_frame(100))
    frame, process, samples = mixed_frame(n_rows), psutil.Process(), []
    before = process.memory_info().rss
    job = threading.Thread(target=whole_job, args=(who, frame))
    job.start()
    while job.is_alive():
        samples.append(process.memory_info().rss)
        time.sleep(0.002)
    return max(samples) - before


def compare(n_rows, repeats):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = [pool.apply(added_memory, (who, n_rows)) / (4 * WIDTH * n_rows) for who in ("ours", "peer")]
    frame, fitted = mixed_frame(n_rows), {}
    steps = {
        "task": lambda: fitted.update(task=tp.as_task_classif(frame, "y")),
        "our fit": lambda: fitted.update(ours=fit_ours(fitted["task"])),
        "their fit": lambda: fitted.update(peer=fit_peer(frame)),
        "our prediction": lambda: fitted["ours"].predict_newdata(frame).prob,
        "their prediction": lambda: fitted["peer"].predict_proba(frame),
    }
    seconds = medians(steps, repeats)
    row = frame.iloc[[7]].drop(columns="y")
    one_row = {
        "ours": lambda: [fitted["ours"].predict_newdata(row).prob for _ in range(20)],
        "peer": lambda: [fitted["peer"].predict_proba(row) for _ in range(20)],
    }
    ours, peer = (50 * time for time in medians(one_row, 7).values())
    fit, their_fit = seconds["task"] + seconds["our fit"], seconds["their fit"]
    prediction, theirs = seconds["our prediction"], seconds["their prediction"]
    return [
        f"{n_rows:,}",
        f"{seconds['task']:.2f} + {seconds['our fit']:.2f} / {their_fit:.2f} s ({fit / their_fit:.2f})",
        f"{prediction:.2f} / {theirs:.2f} s ({prediction / theirs:.2f})",
        f"{ours:.1f} / {peer:.1f} ms ({ours / peer:.2f})",
        f"{memory[0]:.2f} / {memory[1]:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for who in ("ours", "peer"):
        whole_job(who, mixed_frame(100))
    header = ["Rows", "Task + preprocessing, ours / peer", "Prediction", "One row", "Added memory over encoded size"]
    print_table(header, (compare(n_rows, arguments.repeats) for n_rows in arguments.rows))


if __name__ == "__main__":
    main()
