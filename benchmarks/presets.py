"""The tabular presets beside their authors' packages, on equal work: fitting time and test error.

Both sides get the same rows, network size, batch size and number of epochs. They validate on a fifth of the training
rows after each epoch, and keep the best one. `tabm` and `rtdl_revisiting_models` have only networks, so they get
a hand-written loop. The folder is that of real_tables.py. Times are CPU seconds on one thread.
"""

import argparse
import copy
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytabkit
import rtdl_revisiting_models as rtdl
import tabm
import torch
import torch.nn.functional as F
from real_tables import read, task_of
from sklearn.preprocessing import QuantileTransformer
from timing import print_table

import torchpipes as tp

BATCH_SIZE = 256
EPOCHS = {"tab_resnet": 30, "ft_transformer": 8, "tabm": 4, "realmlp": 256}


def ours(name, table, train, epochs, seed):
    task = task_of(train, table)
    values = {"epochs": epochs, "batch_size": BATCH_SIZE, "validate": 0.2, "patience": 0, "seed": seed}
    learner = tp.lrn(f"{task.task_type}.{name}", device="cpu", progress=False, **values).train(task)
    return lambda test: learner.predict_newdata(test).response.to_numpy()


class Columns:
    """Quantile-normal numbers, and category codes."""

    def __init__(self, features):
        numbers = features.select_dtypes("number")
        self.medians = numbers.median()
        self.levels = {name: features[name].unique() for name in features.columns.difference(numbers.columns)}
        self.sizes = [len(levels) for levels in self.levels.values()]
        self.scaler = QuantileTransformer(n_quantiles=min(256, len(numbers)), output_distribution="normal")
        self.scaler.fit(numbers.fillna(self.medians))

    def __call__(self, frame):
        numbers = self.scaler.transform(frame[self.medians.index].fillna(self.medians))
        codes = [pd.Index(levels).get_indexer(frame[name]).clip(0) for name, levels in self.levels.items()]
        return torch.tensor(numbers).float(), torch.tensor(np.array(codes).reshape(len(codes), len(frame)).T).long()


def authors_network(name, n_numbers, sizes, d_out):
    """The network, a function of numbers and codes that gives `(batch, members, d_out)`, and the optimizer."""
    if name == "tabm":
        network = tabm.TabM.make(n_num_features=n_numbers, cat_cardinalities=sizes, d_out=d_out)
        optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3, weight_decay=3e-4)
        return network, lambda x, codes: network(x, codes if sizes else None), optimizer
    if name == "ft_transformer":
        defaults = rtdl.FTTransformer.get_default_kwargs()
        network = rtdl.FTTransformer(n_cont_features=n_numbers, cat_cardinalities=sizes, d_out=d_out, **defaults)
        return network, lambda x, codes: network(x, codes if sizes else None)[:, None], network.make_default_optimizer()
    blocks = {"n_blocks": 2, "d_block": 192, "d_hidden_multiplier": 2, "dropout1": 0.15, "dropout2": 0.0}
    network = rtdl.ResNet(d_in=n_numbers + sum(sizes), d_out=d_out, **blocks)

    def forward(x, codes):
        return network(torch.hstack([x, *map(F.one_hot, codes.T, sizes)]))[:, None]

    return network, forward, torch.optim.AdamW(network.parameters(), lr=1e-3, weight_decay=1e-5)


def in_a_loop(name, table, train, epochs, seed):
    torch.manual_seed(seed)
    truth, is_regression = train[table["target"]], table["task"] == "regression"
    valid, rows = torch.randperm(len(train)).tensor_split([len(train) // 5])
    columns = Columns(train.drop(columns=table["target"]).iloc[rows.numpy()])
    x, codes = columns(train)
    labels, classes = pd.factorize(truth)
    y = torch.tensor(((truth - truth.mean()) / truth.std()).to_numpy("float32") if is_regression else labels)
    network, forward, optimizer = authors_network(name, x.shape[1], columns.sizes, 1 if is_regression else len(classes))

    @torch.no_grad()
    def predicted(*inputs):
        network.eval()
        output = torch.cat([*map(forward, *(one.split(BATCH_SIZE) for one in inputs))])
        return output.mean(1)[:, 0] if is_regression else output.softmax(2).mean(1)

    scores = []
    for _ in range(epochs):
        network.train()
        for batch in rows[torch.randperm(len(rows))].split(BATCH_SIZE):
            output = forward(x[batch], codes[batch])
            each, target = output.flatten(0, 1), y[batch].repeat_interleave(output.shape[1])
            optimizer.zero_grad()
            (F.mse_loss(each[:, 0], target) if is_regression else F.cross_entropy(each, target)).backward()
            if name == "tabm":
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        values = predicted(x[valid], codes[valid])
        scores.append(F.mse_loss(values, y[valid]) if is_regression else F.nll_loss(values.log(), y[valid]))
        if scores[-1] == min(scores):
            best = copy.deepcopy(network.state_dict())
    network.load_state_dict(best)

    def predict(test):
        values = predicted(*columns(test)).numpy()
        return values * truth.std() + truth.mean() if is_regression else np.asarray(classes)[values.argmax(1)]

    return predict


def with_pytabkit(name, table, train, epochs, seed):
    medians = train.select_dtypes("number").median()

    def features(frame):
        filled = frame.drop(columns=table["target"]).fillna(medians)
        return filled.astype(dict.fromkeys(filled.columns.difference(medians.index), "category"))

    kind = pytabkit.RealMLP_TD_Regressor if table["task"] == "regression" else pytabkit.RealMLP_TD_Classifier
    model = kind(n_epochs=epochs, random_state=seed, n_threads=1, device="cpu", verbosity=0)
    model.fit(features(train), train[table["target"]].to_numpy())
    return lambda test: model.predict(features(test))


def measured(fit, table, frame, seed):
    """The seconds of one fit on three quarters of the rows, and the error rate or RMSE on the others."""
    shuffled, cut = frame.sample(frac=1, random_state=seed), len(frame) * 3 // 4
    start = time.process_time()
    predict = fit(table, shuffled[:cut], seed=seed)
    seconds = time.process_time() - start
    found, truth = predict(shuffled[cut:]), shuffled[cut:][table["target"]].to_numpy()
    return seconds, np.sqrt(np.mean((found - truth) ** 2)) if table["task"] == "regression" else np.mean(found != truth)


def compared(name, table, frame, epochs, n_seeds):
    sides = [partial(side, name) for side in (ours, with_pytabkit if name == "realmlp" else in_a_loop)]
    for side in sides:  # imports and first calls are not what is compared
        measured(partial(side, epochs=1), table, frame[:100], 0)
    runs = np.array(
        [[measured(partial(side, epochs=epochs), table, frame, n) for side in sides] for n in range(n_seeds)]
    )
    (seconds, errors), spreads = runs.mean(0).T, runs[..., 1].std(0)
    shown = [
        f"{error:.4g}" + (f" ± {sd:.1g}" if n_seeds > 1 else "") for error, sd in zip(errors, spreads, strict=True)
    ]
    return [name, table["name"], epochs, *(f"{one:.1f}" for one in seconds), f"{seconds[0] / seconds[1]:.2f}", *shown]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=["phoneme", "abalone"])
    parser.add_argument("--presets", nargs="+", default=list(EPOCHS), choices=list(EPOCHS))
    parser.add_argument("--rows", type=int, default=2132, help="by default, five full batches are left to train on")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tables = {table["name"]: table for table in json.loads((options.folder / "index.json").read_text())}
    results = []
    for table in map(tables.__getitem__, options.tables):
        frame, order = read(options.folder, table)
        for name in options.presets:
            rows = frame.iloc[order[: options.rows]]
            results.append(compared(name, table, rows, options.epochs or EPOCHS[name], options.seeds))
    header = ["Preset", "Table", "Epochs", "Our seconds", "Authors'", "Ratio", "Our error", "Authors'"]
    print_table(header, results)


if __name__ == "__main__":
    main()
