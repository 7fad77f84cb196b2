"""Small tasks, one network as three kinds of learner, and a training loop written by hand."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from torchpipes import lrn, nn, po

WIDTH = 6
each_kind = pytest.mark.parametrize("kind", ["graph", "mlp", "module"])


class Net(torch.nn.Module):
    def __init__(self, shapes_in, task, p: float = 0.0, norm: bool = False):
        super().__init__()
        self.stem = torch.nn.Linear(shapes_in[0][-1], WIDTH)
        self.norm = torch.nn.BatchNorm1d(WIDTH) if norm else torch.nn.Identity()
        self.dropout = torch.nn.Dropout(p)
        self.head = torch.nn.Linear(WIDTH, task.output_dim)

    def forward(self, x):
        return self.head(self.dropout(self.norm(self.stem(x)).tanh()))


class NormedTanh(torch.nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return super().forward(x).tanh()


class LearnedScale(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.zeros(task.output_dim))

    def forward(self, output, target):
        return ((output - target).abs() / self.log_scale.exp() + self.log_scale).mean()


def frame_of(target="multi", n=24, seed=0):
    """Three features, and a target `y` that follows them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    signal = frame.a + 0.5 * frame.b + 0.3 * rng.normal(size=n)
    rank = signal.rank(pct=True)
    targets = {
        "multi": np.select([rank <= 0.5, rank <= 0.8], ["p", "q"], "r"),
        "binary": np.where(rank > 0.7, "yes", "no"),
        "regr": 3 + 2 * signal,
    }
    return frame.assign(y=targets[target])


def as_task(frame, **roles):
    return (tp.as_task_regr if frame.y.dtype == float else tp.as_task_classif)(frame, "y", **roles)


def task_of(target="multi", n=24, seed=0):
    return as_task(frame_of(target, n, seed))


def learner_of(kind="graph", target="multi", *, p=0.0, norm=False, prepare=None, **arguments):
    """Linear, tanh and a head. The presets prepare the features themselves; a graph gets `prepare`."""
    task_type = "regr" if target == "regr" else "classif"
    arguments = {"epochs": 3, "batch_size": 8, "seed": 1, "device": "cpu", "num_threads": 1, **arguments}
    if kind == "mlp":
        return lrn(f"{task_type}.mlp", neurons=WIDTH, p=p, activation=NormedTanh if norm else "tanh", **arguments)
    if kind == "module":
        return lrn(f"{task_type}.module", Net, p=p, norm=norm, **arguments)
    ops = [
        *([prepare] if prepare else []),
        po("torch_ingress_num"),
        nn("linear", id="stem", out_features=WIDTH),
        *([nn("batch_norm1d")] if norm else []),
        nn("tanh"),
        nn("dropout", p=p),
        nn("head"),
        po(f"torch_model_{task_type}"),
    ]
    return tp.as_learner(tp.chain_graphs(ops), **arguments)


def fit(target="multi", kind="graph", **arguments):
    return learner_of(kind, target, **arguments).train(task_of(target))


def weights_of(learner):
    return learner.network.state_dict()


def flat(learner):
    return torch.nn.utils.parameters_to_vector(learner.network.parameters()).detach()


def assert_close(learner, expected):
    expected = weights_of(expected) if isinstance(expected, tp.Learner) else expected.state_dict()
    torch.testing.assert_close(list(weights_of(learner).values()), list(expected.values()), rtol=1e-4, atol=1e-5)


def assert_identical(learner, expected):
    torch.testing.assert_close(weights_of(learner), weights_of(expected), rtol=0, atol=0)
    pd.testing.assert_frame_equal(learner.history, expected.history, check_exact=True)


def tensors_of(frame):
    """Features and target, converted without the package."""
    x = torch.tensor(frame[["a", "b", "c"]].to_numpy(), dtype=torch.float32)
    if frame.y.dtype == float:
        return x, torch.tensor(frame[["y"]].to_numpy(), dtype=torch.float32)
    codes = torch.tensor(pd.factorize(frame.y, sort=True)[0])
    return x, codes if codes.max() > 1 else codes.float()[:, None]


def initial_network(target="multi"):
    """A plain copy of the network that `fit` starts from."""
    start = fit(target, epochs=0).network
    return torch.nn.Sequential(start.stem, torch.nn.Tanh(), start.head)


def by_hand(target, loss, make_optimizer, *, batches=None, before_step=None):
    """Three epochs over the rows in order, in batches of 8."""
    network, (x, y) = initial_network(target), tensors_of(frame_of(target))
    optimizer = make_optimizer(network.parameters())
    for rows in 3 * list(batches or torch.arange(len(x)).split(8)):

        def closure(rows=rows):
            optimizer.zero_grad()
            value = loss(network(x[rows]), y[rows])
            value.backward()
            if before_step:
                before_step(network)
            return value

        optimizer.step(closure)
    return network


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def fit_in_order(target="multi", **arguments):
    """What `by_hand(target, loss, sgd)` does."""
    defaults = {"shuffle": False, "optimizer": tp.t_opt("sgd", lr=0.1)}
    return fit(target, **{**defaults, **({"scale_target": False} if target == "regr" else {}), **arguments})


def watch(stage, read):
    """A list, and a callback that adds `read(ctx)` to it at a stage."""
    seen = []
    return seen, tp.torch_callback(f"watch_{stage}", **{stage: lambda ctx: seen.append(read(ctx))})


def raising(error, step):
    """A callback that raises after a step."""

    def check(ctx):
        if ctx.global_step == step:
            raise error

    return tp.torch_callback("raising", on_batch_end=check)
