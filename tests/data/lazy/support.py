"""Small lazy tasks, and datasets that tell what is read."""

import numpy as np
import pandas as pd
import torch

import torchpipes as tp
from torchpipes import nn, po


class Counting(torch.utils.data.Dataset):
    def __init__(self, values, broken=None):
        self.values, self.broken, self.reads = values, broken, []

    def __len__(self):
        return len(self.values)

    def __getitem__(self, number):
        self.reads.append(number)
        if number == self.broken:
            raise OSError("bad sector")
        return self.values[number], "a label"


def values_of(n=24, *shape):
    return np.random.default_rng(0).normal(size=(n, *(shape or (3,)))).astype(np.float32)


def task_of(column, **columns):
    labels = np.resize(["a", "b", "c"], len(column))
    frame = pd.DataFrame({"x": tp.as_lazy_tensor(column), **columns, "y": labels}, index=range(100, 100 + len(column)))
    return tp.as_task_classif(frame, "y")


def learner_of(*before, body=None, ingress=None, **values):
    body = body or nn("flatten") >> nn("linear", out_features=5) >> nn("dropout", p=0.2)
    ops = [*before, ingress or po("torch_ingress_ltnsr"), body, nn("head"), po("torch_model_classif")]
    return tp.as_learner(tp.chain_graphs(ops), **{"epochs": 2, "batch_size": 8, "seed": 1, "device": "cpu", **values})


def assert_same_weights(first, second, **tolerances):
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), **tolerances)
