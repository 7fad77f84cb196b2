"""Small fits and jobs, and comparisons between the kinds of step."""

import numpy as np
import torch

import torchpipes as tp
from tests.training.steps.cases import ADAM
from torchpipes import nn, po
from torchpipes.training.loop import run_jobs
from torchpipes.training.stackable import stack_key

N_ROWS = 46  # leaves a short last batch


def make_task(kind, weights=False):
    rng = np.random.default_rng(0)
    data = {f"x{number}": rng.normal(size=N_ROWS) for number in range(4)}
    roles = {"weights": "w"} if weights else {}
    data |= {"w": rng.uniform(0, 3, N_ROWS)} if weights else {}
    shares = rng.dirichlet([1, 1, 1], N_ROWS)
    three = {name: shares[:, column] for column, name in enumerate("abc")}
    return {
        "multiclass": lambda: tp.as_task_classif(data, shares.argmax(axis=1), **roles),
        "binary": lambda: tp.as_task_classif(data, shares[:, 0] > 0.3, **roles),
        "shares": lambda: tp.as_task_classif(data | three, list(three), **roles),
        "multilabel": lambda: tp.as_task_multilabel(
            data | {k: v > 0.3 for k, v in three.items()}, list(three), **roles
        ),
        "regr": lambda: tp.as_task_regr(data, shares[:, 0] * 100, **roles),
        "several": lambda: tp.as_task_regr(data | three, list(three), **roles),
    }[kind]()


def hidden(width=8):
    return nn("linear", out_features=width) >> nn("tanh")


def fit(layers, task=None, head=True, **values):
    task = task or make_task("multiclass")
    model = po("torch_model_regr" if task.task_type == "regr" else "torch_model_classif")
    graph = po("torch_ingress_num") >> layers >> (nn("head") if head else None) >> model
    return tp.as_learner(graph, **{"epochs": 3, "batch_size": 16, "seed": 1, "device": "cpu", **values}).train(task)


def assert_same_fit(first, second, tolerance=2e-5):
    np.testing.assert_allclose(first.history, second.history, rtol=10 * tolerance, atol=tolerance)
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=1e-3, atol=tolerance)


def assert_matches_plain(layers, task=None, **values):
    """Returns the description of the step that was compared with the plain one."""
    fast, plain = (fit(layers, task, step=step, **values) for step in ("auto", "plain"))
    assert plain.model.step == "plain"
    assert_same_fit(fast, plain)
    return fast.model.step


def job(layers, kind="multiclass", rows=N_ROWS, weights=False, **values):
    model = po("torch_model_regr" if kind == "regr" else "torch_model_classif")
    graph = po("torch_ingress_num") >> layers >> nn("head") >> model
    values = {"epochs": 3, "batch_size": 16, "seed": 1, "device": "cpu", "optimizer": ADAM, **values}
    return tp.as_learner(graph, **values).prepare(make_task(kind, weights), range(rows)).job


def assert_same_member(first, second):
    np.testing.assert_allclose(first.history, second.history, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=1e-3, atol=1e-4)


def assert_stack_equals_single_fits(jobs):
    assert len({stack_key(one) for one in jobs}) == 1
    for one, member in zip(jobs, stacked := run_jobs(jobs), strict=True):
        assert member.step == f"stacked: {len(jobs)} fits"
        assert_same_member(member, *run_jobs([one]))
    return stacked
