"""A fit among other threads, and under the caller's own settings of torch."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import networkx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from torchpipes import lrn, nn, po

IRIS = tp.tsk("iris")


class Noise(torch.nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x + self.draw(x) if self.training else x


DRAWS = {
    "torch": torch.randn_like,
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout at a tensor's rate": lambda x: F.dropout(x, torch.tensor(0.5)),
    "networkx": lambda x: networkx.gnp_random_graph(5, 0.5).number_of_edges(),
    "numpy": lambda x: np.random.rand(),
    "python": lambda x: random.random(),
}


def fitted(middle=None, seed=1, **values):
    graph = po("scale") >> po("torch_ingress_num") >> nn("linear", out_features=4) >> middle >> nn("head")
    learner = tp.as_learner(graph >> po("torch_model_classif"), epochs=2, seed=seed, device="cpu", **values)
    return learner.train(IRIS).predict(IRIS).values


def noisy(kind):
    return nn("module", lambda: Noise(DRAWS[kind]), shapes_out=lambda shapes_in: shapes_in)


@contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", DRAWS)
def test_seeds_hold_in_a_thread_pool(kind):
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: fitted(noisy(kind), seed), range(3)))
    for seed, values in enumerate(together):
        np.testing.assert_allclose(values, fitted(noisy(kind), seed), atol=1e-6)
    assert not np.allclose(together[0], fitted(seed=0), atol=1e-6)


@pytest.mark.parametrize("step", ["auto", "plain"])
def test_another_threads_draws_are_those_that_it_would_have_had(step):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed_all():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)

    seed_all()
    wanted, found = [draw() for _ in range(3)], []
    seed_all()
    in_epoch, has_drawn = threading.Semaphore(0), threading.Semaphore(0)

    def pause(ctx):
        in_epoch.release()
        has_drawn.acquire()

    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(fitted, nn("dropout"), step=step, callbacks=tp.torch_callback("pause", on_epoch_end=pause))
        for _ in range(2):
            assert in_epoch.acquire(timeout=60)
            found.append(draw())
            has_drawn.release()
    assert [*found, draw()] == wanted
    np.testing.assert_allclose(fit.result(), fitted(nn("dropout"), step=step), atol=1e-6)


@pytest.mark.parametrize(
    "around",
    [
        float64,
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
    ],
    ids=["float64", "autocast", "no_grad", "inference_mode", "meta"],
)
@pytest.mark.parametrize("key", ["classif.mlp", "classif.auto"])
def test_the_callers_settings_change_nothing(key, around):
    def values(context):
        with context():
            learner = lrn(key, epochs=1, neurons=4, seed=1, **({"n_members": 2} if "auto" in key else {}))
            return learner.train(IRIS).predict(IRIS).values

    assert np.array_equal(values(around), values(nullcontext))


def test_a_layer_that_stays_random_is_refused_unless_it_says_so():
    def rarely_drops(x):
        return F.dropout(x, 0.02)

    with pytest.raises(tp.GraphError, match=r"fn stays random.*random_in_eval"):
        fitted(nn("fn", rarely_drops))
    rarely_drops.random_in_eval = True
    assert np.isfinite(fitted(nn("fn", rarely_drops))).all()
