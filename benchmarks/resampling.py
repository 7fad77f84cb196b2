"""Whole cross-validations and searches on one core: stacked, one by one, and skorch under scikit-learn."""

import argparse
import logging
from functools import partial

import torch
from scipy.stats import loguniform
from sklearn.model_selection import RandomizedSearchCV, StratifiedKFold, cross_val_score
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from timing import medians, print_table
from trainers import our_learner
from workloads import WORKLOADS

import torchpipes as tp

N_CANDIDATES = 32


class Fresh(torch.nn.Module):
    """skorch needs a class in order to make new weights for each fit."""

    def __init__(self, name):
        super().__init__()
        self.network = WORKLOADS[name].module()

    def forward(self, x):
        return self.network(x)


def skorch_estimator(name, epochs):
    workload = WORKLOADS[name]
    is_binary = workload.classes == 2
    kind = NeuralNetBinaryClassifier if is_binary else partial(NeuralNetClassifier, criterion=torch.nn.CrossEntropyLoss)
    settings = {"max_epochs": epochs, "batch_size": workload.batch_size, "iterator_train__shuffle": True}
    x, _, y = workload.arrays()
    estimator = kind(
        Fresh, module__name=name, optimizer=torch.optim.Adam, lr=1e-3, train_split=None, verbose=0, **settings
    )
    return estimator, x, y.astype("float32") if is_binary else y


def cross_validations(name, epochs):
    task, learner = WORKLOADS[name].task(), our_learner(WORKLOADS[name]).configure(epochs=epochs)
    ours = partial(tp.resample, task, learner, tp.rsmp("cv", folds=10), seed=1)
    return {
        "stacked": lambda: ours().aggregate("classif.acc"),
        "one by one": lambda: ours(stack=False).aggregate("classif.acc"),
        "skorch": lambda: cross_val_score(*skorch_estimator(name, epochs), cv=StratifiedKFold(10, shuffle=True)).mean(),
    }


def searches(name, epochs):
    task, learner = WORKLOADS[name].task(), our_learner(WORKLOADS[name]).configure(epochs=epochs)
    learner.configure(opt__lr=tp.to_tune(1e-4, 1e-1, logscale=True))
    ours = partial(tp.tune, task, learner, tp.rsmp("cv", folds=3), "classif.acc", n_evals=N_CANDIDATES, seed=1)
    estimator, x, y = skorch_estimator(name, epochs)
    search = RandomizedSearchCV(estimator, {"lr": loguniform(1e-4, 1e-1)}, n_iter=N_CANDIDATES, cv=3, refit=False)
    return {
        "stacked": lambda: ours().best_score,
        "one by one": lambda: ours(stack=False).best_score,
        "skorch": lambda: search.fit(x, y).best_score_,
    }


def beside_pytabkit(name, epochs):
    """Its folds are vectorised too. It validates each epoch on the left-out fold, so here both do."""
    from pytabkit import RealMLP_TD_S_Classifier

    workload = WORKLOADS[name]
    (x, _, y), held_out = workload.arrays(), workload.task(seed=1)
    task, learner = workload.task(), our_learner(workload).configure(epochs=epochs, validate="test")
    network = {
        "hidden_sizes": list(workload.hidden),
        "act": "relu",
        "p_drop": workload.dropout,
        "add_front_scale": False,
    }
    theirs = RealMLP_TD_S_Classifier(
        device="cpu", n_threads=1, n_cv=10, n_epochs=epochs, batch_size=workload.batch_size, random_state=1, **network
    )
    x_test, _, y_test = workload.arrays(seed=1)
    return {
        "stacked": lambda: tp.bagging(learner, folds=10).train(task).predict(held_out).score("classif.acc"),
        "pytabkit": lambda: theirs.fit(x, y).score(x_test, y_test),
    }


def row(what, make, name, epochs, repeats):
    scores = {}
    rivals = {who: lambda who=who, run=run: scores.update({who: run()}) for who, run in make(name, epochs).items()}
    seconds = medians(rivals, repeats)
    cells = [f"{time:.2f} s ({scores[who]:.2f})" for who, time in seconds.items()]
    gains = [f"{seconds[who] / seconds['stacked']:.1f}" for who in list(seconds)[1:]]
    return [what, f"{name}, {epochs} epochs", *cells, *gains]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    for run in (*cross_validations("tiny", 1).values(), *beside_pytabkit("tiny", 1).values()):
        run()
    cases = [
        *(("10 folds", cross_validations, *case) for case in (("tiny", 100), ("small", 10), ("medium", 2))),
        *((f"{N_CANDIDATES} candidates x 3 folds", searches, *case) for case in (("tiny", 100), ("small", 5))),
    ]
    header = ["Job", "Workload", "torchpipes (accuracy)", "`stack=False`", "skorch", "x `stack=False`", "x skorch"]
    print_table(header, (row(*case, repeats) for case in cases))
    bags = (row("A bag of 10 folds", beside_pytabkit, *case, repeats) for case in (("tiny", 100), ("small", 10)))
    print_table([*header[:3], "pytabkit", "x pytabkit"], bags)


if __name__ == "__main__":
    main()
