"""`auto` beside RealMLP-TD and three kinds of boosted trees: all with their defaults, on one thread, in one run.

The folder is that of real_tables.py. The rows are shuffled with the seed, and at most `--rows` are used: the first
three quarters train and the rest test. A score is the geometric mean over the tables of our figure over the peer's,
with 0.01 added to both error rates. Times include preprocessing, and no imports.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytabkit
import threadpoolctl
import torch
from real_tables import MAX_ROWS, read, task_of
from scipy.stats import gmean
from sklearn import ensemble, metrics
from timing import print_table

import torchpipes as tp

PEERS = {  # the classifier, the regressor, and their arguments
    "RealMLP": (pytabkit.RealMLP_TD_Classifier, pytabkit.RealMLP_TD_Regressor, {"n_threads": 1, "device": "cpu"}),
    "HistGB": (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor, {}),
    "LightGBM": (lightgbm.LGBMClassifier, lightgbm.LGBMRegressor, {"n_jobs": 1, "verbose": -1}),
    "CatBoost": (
        catboost.CatBoostClassifier,
        catboost.CatBoostRegressor,
        {"thread_count": 1, "verbose": False, "allow_writing_files": False},
    ),
}


def ours(table, frame, train, seed):
    task = task_of(frame.iloc[train], table)
    learner = tp.lrn(f"{task.task_type}.auto", seed=seed, device="cpu", progress=False).train(task)
    return lambda rows: learner.predict_newdata(frame.iloc[rows]).values.squeeze()


def peer(name, table, frame, train, seed):
    classifier, regressor, arguments = PEERS[name]
    features = frame.drop(columns=table["target"])
    texts = list(features.select_dtypes(exclude="number"))
    features[texts] = features[texts].fillna("missing").astype(str).astype("category")
    if name == "RealMLP":  # it refuses missing numbers
        features = features.fillna(features.iloc[train].median(numeric_only=True))
    if name == "CatBoost":
        arguments = {**arguments, "cat_features": texts}
    model = (regressor if table["task"] == "regression" else classifier)(random_state=seed, **arguments)
    target = frame[table["target"]].to_numpy()
    model.fit(features.iloc[train], target[train])
    return lambda rows: (model.predict if table["task"] == "regression" else model.predict_proba)(features.iloc[rows])


def measure(fit, table, frame, order, seed):
    train, test = np.split(order, [len(order) * 3 // 4])
    start = time.perf_counter()
    predict = fit(table, frame, train, seed)
    seconds = time.perf_counter() - start
    predicted, target = predict(test), frame[table["target"]].to_numpy()
    if table["task"] == "regression":
        return metrics.root_mean_squared_error(target[test], predicted), np.nan, seconds
    # A class that is absent from the training rows is an error for all, and has no log loss.
    classes = np.unique(target[train])
    known = np.isin(target[test], classes)
    log_loss = metrics.log_loss(target[test][known], predicted[known], labels=classes)
    return np.mean(classes[predicted.argmax(1)] != target[test]), log_loss, seconds


def cell(error, log_loss, seconds):
    figures = [f"{error:,.4g}" if error < 1000 else f"{error:,.0f}", *([f"{log_loss:.3f}"] if log_loss >= 0 else [])]
    return " / ".join([*figures, f"{seconds:.1f} s"])


def scores(results, name):
    own, other = (
        pd.DataFrame([one[who] for one in results], columns=["error", "log", "time"]) for who in ("auto", name)
    )
    floor = 0.01 * own.log.notna()
    errors = (own.error + floor) / (other.error + floor)
    means = [gmean(errors), gmean((own.log / other.log).dropna()), gmean(other.time / own.time)]
    totals = f"{other.time.sum():.0f} / {own.time.sum():.0f} s"
    return [name, f"{(errors < 1).sum()} : {(errors > 1).sum()}", *(f"{mean:.3f}" for mean in means), totals]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=MAX_ROWS)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    tables = json.loads((arguments.folder / "index.json").read_text(encoding="utf-8"))
    fits = {"auto": ours, **{name: partial(peer, name) for name in arguments.peers}}
    results = []
    for fit in fits.values():  # their first calls import more
        warm_up = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0)})
        fit({"task": "regression", "target": "y"}, warm_up, np.arange(40), 0)

    def rows():
        for table in tables:
            if table["name"] in (arguments.tables or [table["name"]]):
                frame, order = read(arguments.folder, table, arguments.seed, arguments.rows)
                results.append({name: measure(fit, table, frame, order, arguments.seed) for name, fit in fits.items()})
                yield [table["name"], f"{len(order):,}", *(cell(*result) for result in results[-1].values())]

    print_table(["Table", "Rows", *fits], rows())
    header = ["Peer", "Wins : losses", "Error score", "Log loss score", "Its time / ours", "In all"]
    print_table(header, (scores(results, name) for name in arguments.peers))


if __name__ == "__main__":
    main()
