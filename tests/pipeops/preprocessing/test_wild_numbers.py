"""No scaling may erase what a tree would see, or blow it up."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.linear_model import LinearRegression

import torchpipes as tp
from torchpipes import lrn, po

N = 400
SHAPES = {
    "normal": lambda rng: rng.normal(size=N),
    "mostly idle": lambda rng: np.where(rng.random(N) < 0.2, rng.uniform(10, 100, N), 1e-3 * rng.random(N)),
    "mostly zero": lambda rng: np.where(rng.random(N) < 0.2, rng.random(N), 0),
    "thirty orders": lambda rng: 10 ** rng.uniform(-15, 15, N),
    "both signs": lambda rng: rng.choice([-1, 1], N) * 10 ** rng.uniform(-9, 9, N),
    "heavy tails": lambda rng: rng.standard_cauchy(N) ** 3,
    "two clusters": lambda rng: rng.normal(size=N) + 1e8 * (rng.random(N) < 0.5),
    "counts": lambda rng: rng.zipf(1.3, N).astype(float),
}
PRESETS = ["mlp", "ramp_mlp", "realmlp", "tab_resnet", "tabm", "ft_transformer"]


@st.composite
def columns(draw):
    values = SHAPES[draw(st.sampled_from(list(SHAPES)))](np.random.default_rng(draw(st.integers(0, 99))))
    values = values * 10.0 ** draw(st.sampled_from([-60, -8, 0, 8, 60]))
    values[: draw(st.sampled_from([0, 1, 40]))] = draw(st.sampled_from([-1e4, 1e10, 1e100])) * np.abs(values).max()
    return values


def as_the_network_gets_it(name, trained, new):
    learner = lrn(f"regr.{name}", validate=tp.as_task_regr({"x": new, "y": new * 0}, "y"))
    job = learner.prepare(tp.as_task_regr({"x": trained, "y": np.arange(len(trained))}, "y")).job
    [numbers] = (one for one in job.valid.inputs if one.is_floating_point() and one.shape[1])
    return numbers[:, 0].numpy()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(columns(), st.sampled_from(PRESETS))
def test_a_network_gets_numbers_of_modest_size_in_their_order_and_far_enough_apart(values, name):
    distinct = np.unique(values)
    seen = as_the_network_gets_it(name, values, np.array([-1.7e308, *distinct, 1.7e308]))
    assert np.abs(seen).max() < 1e3
    assert (np.diff(seen) >= 0).all()
    deciles = seen[1:-1][np.linspace(0, len(distinct) - 1, 11).astype(int)]
    assert np.diff(deciles).min() > 1e-3 * np.ptp(seen[1:-1])


def test_ordinary_numbers_stay_as_they_are():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=N), "b": rng.integers(0, 5, N), "c": rng.exponential(size=N), "y": 1})
    task = tp.as_task_regr(frame, "y")
    assert np.array_equal(po("respace").train([task])[0].data(), task.data())


@pytest.mark.parametrize("name", ["mlp", "ramp_mlp"])
def test_rounding_noise_on_a_constant_is_no_signal(name):
    noisy = np.array([0.1, float(np.float32(0.1))] * 50)
    learner = lrn(f"regr.{name}", epochs=1).train(tp.as_task_regr({"x": noisy, "z": range(100), "y": range(100)}, "y"))
    assert np.ptp(learner.predict_newdata({"x": [*noisy[:2], 0.2], "z": [5] * 3}).response) < 1e-3


@pytest.mark.parametrize("shape", ["mostly idle", "thirty orders"])
def test_the_rank_of_a_wild_number_is_learned(shape):
    frame = pd.DataFrame({"x": SHAPES[shape](np.random.default_rng(0))}).assign(y=lambda one: one.x.rank())
    frame.loc[0, "x"] = -9_999_999_999
    learner = lrn("regr.ramp_mlp", epochs=16, seed=1).train(tp.as_task_regr(frame[:300], "y"))
    assert learner.predict_newdata(frame[300:]).score("regr.rsq") > 0.95


def test_values_that_are_written_in_several_ways_are_not_pulled_apart():
    rng = np.random.default_rng(0)
    offsets, steps = rng.uniform(0, 100, N), rng.integers(1, 6, N) / 10
    for noisy in ((offsets + steps) - offsets, np.where(offsets < 50, steps, np.float32(steps))):
        [task] = po("respace").train([tp.as_task_regr({"x": noisy, "y": steps}, "y")])
        np.testing.assert_allclose(task.data()["x"], steps, atol=1e-7)


def test_a_linear_model_gets_skewed_numbers_as_they_are():
    x = np.random.default_rng(0).lognormal(0, 4, N)
    task = tp.as_task_regr({"x": x, "kind": ["a", "b"] * (N // 2), "y": 3 * x}, "y")
    assert tp.as_learner(LinearRegression()).train(task).predict(task).score("regr.rsq") > 0.9999
