"""Each setting of a fit changes the result in the right way."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

import torchpipes as tp
from tests.training.support import (
    as_task,
    assert_close,
    by_hand,
    each_kind,
    fit,
    fit_in_order,
    flat,
    frame_of,
    learner_of,
    sgd,
    task_of,
    tensors_of,
    watch,
)
from torchpipes import nn, po, t_loss, t_opt


def batches_of(kind="graph", n=24, **arguments):
    seen, callback = watch("on_batch_begin", lambda ctx: ctx.batch.rows.tolist())
    learner_of(kind, callbacks=callback, **{"epochs": 1, **arguments}).train(task_of(n=n))
    return seen


@pytest.mark.parametrize(
    ("name", "clip"), [("clip_norm", torch.nn.utils.clip_grad_norm_), ("clip_value", torch.nn.utils.clip_grad_value_)]
)
def test_clipping_equals_torch(name, clip):
    learner = fit_in_order(**{name: 0.05})
    expected = by_hand("multi", F.cross_entropy, sgd, before_step=lambda net: clip(net.parameters(), 0.05))
    assert_close(learner, expected)
    assert not torch.allclose(flat(learner), flat(fit_in_order()), atol=0.01)


@each_kind
def test_clip_norm_bounds_each_step(kind):
    moved = flat(fit(kind=kind, optimizer=t_opt("sgd", lr=1), clip_norm=0.001)) - flat(fit(kind=kind, epochs=0))
    assert 0 < moved.norm() <= 9 * 0.001


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        *[(kind, None) for kind in ("graph", "mlp", "module")],
        ("graph", t_loss("cross_entropy", reduction="sum")),
        ("graph", t_loss("cross_entropy", class_weight="balanced")),
        ("graph", t_loss("cross_entropy", ignore_index=0)),
        ("graph", torch.nn.CrossEntropyLoss(reduction="sum")),
    ],
)
def test_accumulation_equals_one_large_batch(kind, loss):
    shared = {"kind": kind, "loss": loss, "optimizer": t_opt("sgd", lr=0.05)}
    accumulated, large = fit(batch_size=5, accumulate=3, **shared), fit(batch_size=15, **shared)
    assert_close(accumulated, large)
    np.testing.assert_allclose(accumulated.history, large.history, rtol=1e-5)


def test_each_epoch_has_every_row_once_in_a_new_order():
    first, second = batches_of(epochs=2, batch_size=24)
    assert sorted(first) == sorted(second) == list(range(24))
    assert len({tuple(first), tuple(second), tuple(range(24))}) == 3


@each_kind
@pytest.mark.parametrize(
    ("n", "arguments", "sizes"),
    [
        (20, {}, [8, 8, 4]),
        (20, {"drop_last": True}, [8, 8]),
        (10, {"batch_size": 64, "drop_last": True}, [10]),
        (33, {"batch_size": 32}, [32, 1]),
        (33, {"batch_size": 32, "norm": True}, [33]),
    ],
)
def test_batch_sizes(kind, n, arguments, sizes):
    assert [len(rows) for rows in batches_of(kind, n, **arguments)] == sizes


def test_a_sampler_picks_the_rows():
    learner = fit_in_order(sampler=lambda examples: [5, 5, 1, 20, 7], batch_size=2, shuffle=True)
    assert_close(learner, by_hand("multi", F.cross_entropy, sgd, batches=[[5, 5], [1, 20], [7]]))


def test_a_batch_sampler_overrides_the_batch_size():
    seen = batches_of(batch_sampler=lambda examples: BatchSampler(SequentialSampler(examples), 20, False))
    assert seen == [list(range(20)), [20, 21, 22, 23]]


def test_the_seed_covers_torch_samplers():
    assert batches_of(sampler=RandomSampler) == batches_of(sampler=RandomSampler)
    assert batches_of(sampler=RandomSampler) != batches_of(sampler=RandomSampler, seed=2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sampler": lambda examples: []}, tp.TrainingError, "no steps"),
        ({"batch_sampler": lambda examples: []}, tp.TrainingError, "no steps"),
        ({"sampler": lambda examples: [0, 24]}, tp.TrainingError, "among the 24 training rows, got 0 to 24"),
        ({"sampler": lambda examples: iter([0])}, tp.TrainingError, "must have a length"),
        ({"sampler": RandomSampler, "batch_sampler": RandomSampler}, tp.ParamError, "not both"),
        ({"batch_size": 1, "norm": True}, tp.TrainingError, "batch_norm1d fails on .*more than 1 value"),
        ({"threshold": 0.3}, tp.ParamError, "threshold needs two classes"),
        ({"device": "abacus"}, tp.ParamError, "a device such as"),
        ({"device": "meta"}, tp.ParamError, "not available here"),
        ({"epoch": 3}, tp.ParamError, "Did you mean 'epochs'"),
        ({"measures_train": "regr.mse"}, tp.Error, "regr.mse"),
    ],
)
def test_bad_settings_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**arguments)


@each_kind
def test_the_threshold_moves_the_response_and_not_the_probabilities(kind):
    task = task_of("binary")
    plain = fit("binary", kind).predict(task)
    threshold = plain.prob["yes"].quantile(0.9)
    moved = fit("binary", kind, threshold=threshold).predict(task)
    assert moved.prob.equals(plain.prob)
    assert (moved.response == "yes").tolist() == (plain.prob["yes"] >= threshold).tolist()
    assert not moved.response.equals(plain.response)


@each_kind
def test_a_scaled_target_makes_its_units_irrelevant(kind):
    frame = frame_of("regr")
    small = fit("regr", kind)
    large = learner_of(kind, "regr").train(as_task(frame.assign(y=1.7e9 + 100 * frame.y)))
    assert_close(large, small)
    expected = 100 * small.predict_newdata(frame).response
    np.testing.assert_allclose(large.predict_newdata(frame).response - 1.7e9, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("last", "arguments", "is_scaled"),
    [
        (po("nop"), {}, True),
        (nn("flatten"), {}, True),
        (po("nop"), {"scale_target": False}, False),
        (po("nop"), {"loss": F.mse_loss}, True),
        (po("nop"), {"loss": F.huber_loss}, False),
        (po("nop"), {"loss": F.huber_loss, "scale_target": True}, True),
        (nn("softplus"), {}, False),
    ],
)
def test_when_the_target_is_scaled(last, arguments, is_scaled):
    frame = frame_of("regr")
    graph = po("torch_ingress_num") >> nn("head") >> last >> po("torch_model_regr", epochs=1, device="cpu")
    learner = tp.as_learner(graph, **arguments).train(as_task(frame))
    bare = learner.network(tensors_of(frame)[0]).detach().numpy()[:, 0]
    expected = bare * frame.y.std(ddof=0) + frame.y.mean() if is_scaled else bare
    np.testing.assert_allclose(learner.predict_newdata(frame).response, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("value", [0.0, 0.1, 1e9 + 0.1])
def test_a_constant_target_is_predicted(value):
    frame = frame_of("regr").assign(y=value)
    learner = learner_of(target="regr").train(as_task(frame))
    np.testing.assert_allclose(learner.predict_newdata(frame).response, value, atol=2)


def test_batch_size_predict_sets_the_validation_batches():
    sizes, callback = watch("on_batch_valid_begin", lambda ctx: len(ctx.batch.y))
    train = partial(fit, validate=task_of(n=10, seed=1), epochs=1)
    small = train(batch_size_predict=4, callbacks=callback)
    assert sizes == [4, 4, 2]
    assert small.internal_valid_scores == pytest.approx(train().internal_valid_scores)


@pytest.mark.parametrize("found", [None, "cuda", "mps"])
def test_the_automatic_device_is_the_accelerator_or_the_cpu(monkeypatch, found):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found and torch.device(found))
    assert tp.auto_device().type == (found or "cpu")
    assert tp.auto_device("cpu").type == "cpu"
