import itertools

import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from tests.training.test_tabular_presets import raw_frame, task_for
from torchpipes import lrn, nn, po, t_clbk, tsk
from torchpipes.evaluation import auto
from torchpipes.evaluation.calibration import best_factor, logits_of
from torchpipes.training.callbacks import triangle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
NOISY = X + RNG.gumbel(size=X.shape)  # its largest entry is drawn from softmax(X)
LOGISTIC = X + RNG.logistic(size=X.shape) > 0
SOFT = torch.tensor(X).softmax(1).numpy()
TASKS = {
    "classes": (tp.as_task_classif(FRAME.assign(y=NOISY.argmax(1)), "y"), X),
    "binary": (tp.as_task_classif(FRAME.assign(y=LOGISTIC[:, 0]), "y"), X[:, :1]),
    "first is positive": (tp.as_task_classif(FRAME.assign(y=~LOGISTIC[:, 0]), "y", positive=False), X[:, :1]),
    "labels": (tp.as_task_multilabel(FRAME.assign(y=LOGISTIC[:, 0], z=LOGISTIC[:, 1]), ["y", "z"]), X[:, :2]),
    "probabilities": (tp.as_task_classif(FRAME.assign(**dict(zip("uvw", SOFT.T, strict=True))), list("uvw")), X),
}


def quick(kind="classif", **values):
    return lrn(f"{kind}.auto", **{"epochs": 2, "neurons": 8, "n_members": 2, "seed": 1, **values})


@pytest.fixture
def clock(monkeypatch):
    """Each look at the time takes a second."""
    ticks = type("Clock", (), {"monotonic": itertools.count().__next__})
    for module in (auto, triangle):
        monkeypatch.setattr(module, "time", ticks)


@pytest.mark.parametrize("kind", ["classif", "regr"])
def test_thirty_raw_rows_suffice_with_no_argument(kind):
    learner = lrn(f"{kind}.auto", seed=1).train(task_for(kind, raw_frame(30)))
    new = task_for(kind, raw_frame(200)).data()[30:]
    assert learner.predict_newdata(new).score("regr.rsq" if kind == "regr" else "classif.acc") > 0.75
    assert [member.model.step for member in learner.members] == ["stacked: 8 members"] * 8
    assert len(learner.oof_prediction) == 30


@pytest.mark.parametrize("kind", TASKS)
def test_the_factor_undoes_overconfidence(kind):
    task, logits = TASKS[kind]
    prediction = task.prediction(torch.tensor(3 * logits))
    np.testing.assert_allclose(task.prediction(logits_of(prediction)).values, prediction.values, atol=1e-9)
    assert best_factor(prediction) == pytest.approx(1 / 3, rel=0.12)


def test_the_factor_follows_row_weights_and_stays_modest_on_a_few_rows_that_are_all_right():
    frame = pd.DataFrame({"x": X[:20, 0], "y": [False, True] * 10, "w": [0] * 4 + [1] * 16})
    logits = torch.tensor([[1.0], [-1.0]] * 2 + [[-1.0], [1.0]] * 8)
    weighted, plain = (tp.as_task_classif(frame, "y", weights=name).prediction(logits) for name in ("w", None))
    assert best_factor(plain) < 1.5 < best_factor(weighted) < 5


@pytest.mark.parametrize("kind", TASKS)
def test_the_members_are_calibrated_as_the_held_out_prediction_is(kind):
    task = TASKS[kind][0].filter(range(160))
    learner = quick(n_members=1).train(task)
    held_out = learner.oof_prediction
    assert len(held_out) == 20
    np.testing.assert_allclose(learner.predict(task, held_out.row_ids).values, held_out.values, atol=1e-5)


def test_calibration_raises_the_confidence_of_members_that_have_hardly_learned():
    learner = quick(n_members=8, opt__lr=0.004, epochs=4).train(tsk("iris"))
    before = np.mean([member.history["valid.loss"].min() for member in learner.members])
    assert learner.oof_prediction.score("classif.logloss") < 0.9 * before


def test_a_seed_fixes_the_result_and_generous_time_changes_nothing():
    first, second, other = (
        quick(stack=False, **values).train(tsk("iris")).predict(tsk("iris")).values
        for values in ({}, {"time_limit": 1e4}, {"seed": 2})
    )
    assert np.array_equal(first, second) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("n_rows", "sizes"), [(30, (64, 32, 48)), (5000, (128, 256, 48)), (80_000, (256, 512, 24)), (10**6, (256, 1024, 6))]
)
def test_sizes_follow_the_rows_unless_they_are_given(n_rows, sizes):
    task = tp.as_task_regr(pd.DataFrame({"x": np.arange(n_rows) % 5, "y": np.arange(n_rows)}), "y")
    member = lrn("regr.auto")._member_for(task)
    assert tuple(member.param_set[name] for name in ("neurons", "batch_size", "epochs")) == sizes
    assert member.param_set["n_ramps"] == 4
    assert lrn("regr.auto", epochs=3)._member_for(task).param_set["epochs"] == 3


@pytest.mark.parametrize(
    ("n_rows", "values", "measures"),
    [(3000, {}, ["classif.ce"]), (300, {}, ["classif.brier"]), (3000, {"loss__class_weight": "balanced"}, [])],
)
def test_what_picks_the_epoch(n_rows, values, measures):
    member = lrn("classif.auto", **values)._member_for(TASKS["classes"][0].filter(range(n_rows)))
    assert [tp.msr(measure).id for measure in member.param_set["measures_valid"]] == measures


def test_few_groups_stay_together_and_a_class_may_have_one_row():
    frame = FRAME[:30].assign(y=["rare"] + ["a", "b"] * 14 + ["a"], site=np.repeat([1, 2, 3], 10))
    learner = quick(n_members=1).train(tp.as_task_classif(frame, "y", group="site"))
    assert frame["site"][learner.oof_prediction.row_ids].nunique() == 1
    assert list(learner.predict_newdata(frame).prob) == ["a", "b", "rare"]


def test_a_short_time_limit_gives_fewer_members_that_end_within_an_epoch(clock):
    learner = quick(n_members=8, epochs=9, batch_size=16, time_limit=100).train(TASKS["classes"][0])
    assert [member.model.epochs for member in learner.members] == [1, 1, 1]
    assert learner.oof_prediction.score("classif.acc") > 0.4


@pytest.mark.parametrize(
    ("values", "rates"),
    [
        ({"warmup": 0.25}, [1 / 4, 3 / 4, 11 / 12, 9 / 12, 7 / 12, 5 / 12, 3 / 12, 1 / 12]),
        ({"warmup": 0.5, "seconds": 5}, [2 / 9, 6 / 9, 8 / 9, 4 / 9]),
    ],
)
def test_the_triangle_follows_the_steps_or_the_clock(values, rates, clock):
    seen = []
    note = tp.torch_callback("note", on_batch_begin=lambda ctx: seen.append(ctx.optimizer.param_groups[0]["lr"]))
    graph = po("torch_ingress_num") >> nn("head") >> po("torch_model_classif", measures_train="classif.acc")
    learner = tp.as_learner(graph, callbacks=[t_clbk("lr_triangle", **values), note], epochs=1, batch_size=20)
    learner.configure(opt__lr=1.0).train(tsk("iris"))
    assert seen == pytest.approx(rates)
    assert len(learner.history) == 1


def test_tuning_searches_the_members_space():
    tuned = tp.tune(tsk("iris"), quick(n_members=1), tp.rsmp("holdout"), "classif.ce", n_evals=1, seed=1)
    assert {"ramp_height", "opt.lr"} <= set(tuned.best_params)


def test_a_category_with_many_levels_is_learned_and_an_id_is_not():
    shop = np.arange(1000) % 200
    frame = pd.DataFrame({"shop": [f"s{n}" for n in shop], "id": [f"r{n}" for n in range(1000)], "y": X[shop, 0]})
    learner = quick("regr", n_members=1, epochs=12).train(tp.as_task_regr(frame, "y"))
    assert learner.predict_newdata(frame.assign(id="new")).score("regr.rsq") > 0.8


def test_a_time_limit_takes_no_more_rows_than_a_member_could_use(clock):
    task = tp.as_task_regr(pd.DataFrame({"x": np.arange(50_000), "y": np.arange(50_000)}), "y")
    held_out = quick("regr", time_limit=2).train(task).oof_prediction.row_ids
    assert len(held_out) == 20_000 // 8 and held_out.max() > 49_000
