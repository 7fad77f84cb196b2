import itertools

import numpy as np
import pandas as pd
import pytest

import torchpipes as tp
from tests.learners.cases import FRAME, TASKS, X
from tests.learners.support import quick, raw_frame, task_for
from torchpipes import lrn, nn, po, t_clbk, tsk
from torchpipes.learners import auto, runner
from torchpipes.training.callbacks import triangle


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
    assert [member.model.step for member in learner.members] == ["stacked: 8 fits"] * 8
    assert len(learner.oof_prediction) == 30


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
    [
        (3000, {}, ["classif.ce"]),
        (300, {}, ["classif.brier"]),
        (3000, {"threshold": 0.1}, ["classif.brier"]),
        (3000, {"loss__class_weight": "balanced"}, []),
    ],
)
def test_what_picks_the_epoch(n_rows, values, measures):
    member = lrn("classif.auto", **values)._member_for(TASKS["binary"][0].filter(range(n_rows)))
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


def test_a_class_with_one_row_may_be_the_only_other_class():
    learner = quick(n_members=8, epochs=1).train(tp.as_task_classif(FRAME[:20].assign(y=np.arange(20) == 3), "y"))
    assert len(learner.members) == 7 and 3 not in learner.oof_prediction.row_ids


def test_rows_of_weight_zero_change_nothing():
    frame = FRAME[:30].assign(y=X[:30, 0], w=[1.0] * 6 + [0.0] * 24)
    padded, plain = (quick("regr").train(tp.as_task_regr(rows, "y", weights="w")) for rows in (frame, frame[:6]))
    assert np.array_equal(padded.predict_newdata(frame).values, plain.predict_newdata(frame).values)


def test_a_constant_target_is_predicted_exactly():
    task = tp.as_task_regr(FRAME[:20].assign(y=1e-6, z=X[:20, 0]), ["y", "z"])
    values = quick("regr").train(task).predict(task).values
    assert values[:, 0] == pytest.approx(1e-6, rel=1e-6) and values[:, 1].std() > 0.01


def test_parameters_and_printing_show_what_is_used():
    learner = lrn("classif.auto", epochs=1, n_members=2, seed=1)
    assert [learner.param_set[name] for name in ("neurons", "batch_size", "validate")] == [None, None, "test"]
    twin = lrn("classif.auto").configure(learner.param_set.get_values())
    assert twin._member_for(tsk("iris")).param_set["neurons"] == 64
    assert "members: 2, with neurons=64," in repr(learner.train(tsk("iris")))


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"callbacks": [], "time_limit": 5}, "schedule lr_triangle"), ({"time_limit": np.inf}, "finite")],
)
def test_a_time_limit_that_cannot_be_followed_is_refused(values, cause):
    with pytest.raises(tp.ParamError, match=cause):
        quick(**values).train(tsk("iris"))


def test_after_an_unhurried_member_the_stack_has_all_the_time_that_is_left(clock):
    members = quick(n_members=3, time_limit=1000).train(tsk("iris")).members
    first, *others = (member.param_set["cb.lr_triangle.seconds"] for member in members)
    assert first == 300 and 900 < min(others) <= max(others) < 1000


def test_ctrl_c_does_not_promise_a_model():
    def interrupt(ctx):
        raise KeyboardInterrupt

    learner = quick(callbacks=tp.torch_callback("interrupt", on_epoch_end=interrupt))
    with pytest.raises(KeyboardInterrupt, match=r"^$"):
        learner.train(tsk("iris"))
    assert not learner.is_trained


def test_a_stack_shows_one_bar(capsys):
    learner = quick(progress=True).train(tsk("iris"))
    assert capsys.readouterr().err.count("epoch 2/2 100%") == 1
    assert learner.members[1].model.step == "stacked: 2 fits"


def test_one_stack_starts_no_workers(monkeypatch):
    monkeypatch.delattr(runner, "on_workers")
    assert len(quick(n_jobs=2).train(tsk("iris")).members) == 2


def test_the_held_out_prediction_for_noise_is_no_better_than_chance():
    def auc(seed):
        rng = np.random.default_rng(seed)
        task = tp.as_task_classif(pd.DataFrame(rng.normal(size=(160, 5))).assign(y=np.arange(160) % 2), "y")
        learner = quick(n_members=8, epochs=24, eval_freq=1, seed=seed, batch_size=160, opt__lr=0.3).train(task)
        return learner.oof_prediction.score("classif.auc")

    assert np.mean([auc(seed) for seed in range(4)]) < 0.55  # the epochs that those rows choose give 0.65


def test_there_are_no_more_folds_than_the_rarest_class_can_score():
    task = tp.as_task_classif(FRAME[:100].assign(y=np.arange(100) < 3), "y")
    learner = quick(n_members=6, epochs=1, measures_valid="classif.auc").train(task)
    assert len(learner.members) == 6 and len(learner.oof_prediction) == 100


def test_many_categories_are_embedded_and_a_few_are_one_hot():
    def max_one_hot(n_columns):
        codes = np.random.default_rng(0).integers(0, 50, (500, n_columns))
        frame = pd.DataFrame(codes).astype("category").assign(y=X[:500, 0])
        return lrn("regr.auto")._member_for(tp.as_task_regr(frame, "y")).param_set["max_one_hot"]

    assert max_one_hot(40) <= 50 < max_one_hot(5)
