"""Saving and loading, small and large, against pickle."""

import argparse
import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import medians, print_table

import torchpipes as tp
from torchpipes import lrn, nn, po


def task_with(n_numbers: int, n_categories: int) -> tp.Task:
    rng = np.random.default_rng(0)
    numbers = {f"x{number}": rng.random(256) for number in range(n_numbers)}
    categories = {f"c{number}": pd.Categorical(rng.integers(0, 20, 256)) for number in range(n_categories)}
    return tp.as_task_classif(pd.DataFrame({**numbers, **categories, "y": np.arange(256) % 3}), "y")


def deep(n_blocks: int) -> tp.Learner:
    body = nn("block", nn("linear", out_features=8) >> nn("relu"), n_blocks=n_blocks) >> nn("head")
    return tp.as_learner(po("torch_ingress_num") >> body >> po("torch_model_classif"))


def pickled(learner: tp.Learner, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(learner, file)
        file.flush()
        os.fsync(file.fileno())


def unpickled(path: Path) -> object:
    with path.open("rb") as file:
        return pickle.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096, help="of the large network's seven layers")
    options = parser.parse_args()
    small = task_with(20, 5)
    cases = {
        "mlp": (lrn("classif.mlp"), small),
        "bag of 8 tabm": (tp.bagging(lrn("classif.tabm")), small),
        "mlp on 2,200 columns": (lrn("classif.mlp"), task_with(2000, 200)),
        "1,000 blocks": (deep(1000), task_with(20, 0)),
        "large mlp": (lrn("classif.mlp", neurons=options.width, n_layers=7), small),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "model.zip"), Path(folder, "model.pkl")
        for name, (learner, task) in cases.items():
            learner.configure(epochs=0, seed=1).train(task)
            rivals = {
                "save": partial(tp.save, learner, ours),
                "load": partial(tp.load, ours),
                "pickle": partial(pickled, learner, theirs),
                "unpickle": partial(unpickled, theirs),
            }
            times = [f"{1000 * seconds:,.0f}" for seconds in medians(rivals, 3).values()]
            rows.append([name, f"{ours.stat().st_size / 1e6:.2f}", *times])
    print_table(["Learner", "File, MB", *(f"{name}, ms" for name in rivals)], rows)


if __name__ == "__main__":
    main()
