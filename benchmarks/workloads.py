"""The networks and data that training is timed on. Each is written twice: as a graph, and by hand in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import nn as tnn

import torchpipes as tp
from torchpipes import nn, po


@dataclass(frozen=True)
class Workload:
    rows: int
    features: int
    classes: int | None  # None for a regression
    batch_size: int
    epochs: int
    graph: Callable[[], tp.Graph]
    module: Callable[[], tnn.Module]
    hidden: tuple[int, ...] = ()  # set for a plain MLP, which every peer can train
    dropout: float = 0.0
    categories: int = 0  # further features, of N_LEVELS levels each
    validates: bool = False  # on a further fifth of the rows, with cosine annealing

    def arrays(self, seed=0):
        """Numbers, category codes, and a target that depends on them with noise."""
        rng = np.random.default_rng(seed)
        rows = self.rows // 5 if seed else self.rows
        x = rng.standard_normal((rows, self.features), dtype=np.float32)
        codes = rng.integers(0, N_LEVELS, (rows, self.categories))
        weights = np.random.default_rng(99).standard_normal((self.features, self.classes or 1)) / self.features**0.5
        signal = np.tanh(x @ weights) + 0.3 * rng.standard_normal((rows, self.classes or 1))
        if self.classes is None:
            return x, codes, ((signal - signal.mean()) / signal.std()).astype(np.float32)[:, 0]
        return x, codes, signal.argmax(axis=1)

    def task(self, seed=0):
        x, codes, y = self.arrays(seed)
        frame = pd.DataFrame(x).add_prefix("x")
        frame = frame.join(pd.DataFrame(codes).add_prefix("kind").astype(pd.CategoricalDtype(range(N_LEVELS))))
        return (tp.as_task_regr if self.classes is None else tp.as_task_classif)(frame, y)

    @property
    def n_outputs(self):
        return outputs_for(self.classes)

    @property
    def steps(self):
        return self.epochs * -(-self.rows // self.batch_size)


N_LEVELS = 20


def outputs_for(classes):
    return 1 if classes in (None, 2) else classes


def hidden_graph(widths, dropout):
    drop = [nn("dropout", p=dropout)] if dropout else []
    return tp.chain_graphs(op for width in widths for op in (nn("linear", out_features=width), nn("relu"), *drop))


def hidden_layers(d_in, widths, dropout):
    sizes = zip((d_in, *widths), widths, strict=False)
    return [one for size in sizes for one in (tnn.Linear(*size), tnn.ReLU(), *[tnn.Dropout(dropout)] * bool(dropout))]


def mlp(rows, features, classes, hidden, dropout, batch_size, epochs, validates=False):
    return Workload(
        rows,
        features,
        classes,
        batch_size,
        epochs,
        lambda: po("torch_ingress_num") >> hidden_graph(hidden, dropout) >> nn("head"),
        lambda: tnn.Sequential(*hidden_layers(features, hidden, dropout), tnn.Linear(hidden[-1], outputs_for(classes))),
        () if validates else hidden,
        dropout,
        validates=validates,
    )


class Residual(tnn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def resnet_graph():
    unit = nn("batch_norm1d") >> hidden_graph([128], 0.1) >> nn("linear", out_features=64)
    block = nn("block", [po("nop"), unit] >> nn("merge_sum"), n_blocks=3)
    return po("torch_ingress_num") >> nn("linear", out_features=64) >> block >> nn("head")


def resnet_module():
    blocks = [Residual(tnn.BatchNorm1d(64), *hidden_layers(64, [128], 0.1), tnn.Linear(128, 64)) for _ in range(3)]
    return tnn.Sequential(tnn.Linear(30, 64), *blocks, tnn.Linear(64, 1))


def embeddings_graph():
    embedded = po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=8, bias=False) >> nn("flatten")
    return [po("torch_ingress_num"), embedded] >> nn("merge_cat") >> hidden_graph([128, 128], 0.1) >> nn("head")


class Embeddings(tnn.Module):
    def __init__(self):
        super().__init__()
        self.table = tnn.Embedding(8 * N_LEVELS, 8)
        tnn.init.uniform_(self.table.weight, -(8**-0.5), 8**-0.5)
        self.offsets = torch.arange(8) * N_LEVELS
        self.body = tnn.Sequential(*hidden_layers(10 + 64, [128, 128], 0.1), tnn.Linear(128, 3))

    def forward(self, x, codes):
        return self.body(torch.cat([x, self.table(codes + self.offsets).flatten(1)], dim=1))


def transformer_graph():
    layers = nn("block", nn("transformer_encoder_layer", nhead=4, dim_feedforward=64), n_blocks=2)
    return po("torch_ingress_num") >> nn("tokenizer_num", d_token=32) >> layers >> nn("mean", dim=1) >> nn("head")


class Transformer(tnn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (tnn.Parameter(torch.empty(12, 32).uniform_(-(32**-0.5), 32**-0.5)) for _ in range(2))
        self.layers = tnn.Sequential(*(tnn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)))
        self.head = tnn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.layers(x.unsqueeze(-1) * self.weight + self.bias).mean(dim=1))


def cnn_graph():
    stages = [
        nn("conv2d", out_channels=n, kernel_size=3, padding=1) >> nn("relu") >> nn("max_pool2d", kernel_size=2)
        for n in (16, 32)
    ]
    images = po("torch_ingress_num") >> nn("reshape", shape=(-1, 1, 16, 16))
    return images >> stages[0] >> stages[1] >> nn("flatten") >> hidden_graph([64], 0.1) >> nn("head")


def cnn_module():
    stages = [(tnn.Conv2d(*channels, 3, padding=1), tnn.ReLU(), tnn.MaxPool2d(2)) for channels in ((1, 16), (16, 32))]
    dense = (*hidden_layers(512, [64], 0.1), tnn.Linear(64, 10))
    return tnn.Sequential(tnn.Unflatten(1, (1, 16, 16)), *stages[0], *stages[1], tnn.Flatten(), *dense)


class Gate(tnn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.scores = tnn.Linear(in_features, in_features)

    def forward(self, x):
        return x * self.scores(x).sigmoid()


def custom_graph():
    gate = nn("module", Gate)
    return po("torch_ingress_num") >> hidden_graph([64], 0.1) >> gate >> hidden_graph([64], 0.1) >> nn("head")


def custom_module():
    return tnn.Sequential(*hidden_layers(20, [64], 0.1), Gate(64), *hidden_layers(64, [64], 0.1), tnn.Linear(64, 3))


WORKLOADS = {
    "tiny": mlp(150, 4, 3, (32, 32), 0.0, 16, epochs=100),
    "small": mlp(5000, 20, 2, (64, 64), 0.1, 32, epochs=10),
    "medium": mlp(20_000, 50, 5, (256, 256), 0.1, 256, epochs=5),
    "large": mlp(20_000, 100, 10, (512, 512, 512), 0.1, 512, epochs=3),
    "resnet": Workload(10_000, 30, None, 128, 5, resnet_graph, resnet_module),
    "embeddings": Workload(10_000, 10, 3, 128, 8, embeddings_graph, Embeddings, categories=8),
    "transformer": Workload(4000, 12, 3, 64, 2, transformer_graph, Transformer),
    "cnn": Workload(4000, 256, 10, 64, 3, cnn_graph, cnn_module),
    "custom op": Workload(5000, 20, 3, 32, 8, custom_graph, custom_module),
    "validation": mlp(5000, 20, 3, (64, 64), 0.1, 32, epochs=10, validates=True),
}
