import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from tests.training.support import (
    as_task,
    each_kind,
    fit,
    flat,
    frame_of,
    initial_network,
    learner_of,
    task_of,
    tensors_of,
    watch,
    weights_of,
)
from torchpipes import po


def scripted(scores, minimize=True):
    """A measure that gives these scores, one an evaluation."""
    remaining = iter(scores)

    class Scripted(tp.Measure):
        default_id = "scripted"

        def check_task(self, task):
            pass

        def score(self, prediction):
            return next(remaining)

    Scripted.minimize = minimize
    return Scripted()


@pytest.mark.parametrize(
    ("scores", "arguments", "n_epochs", "best"),
    [
        ([5, 4, 4, 6, 1], {"patience": 2}, 4, 2),
        ([5, 6, 4, 6, 3, 6, 6], {"patience": 2}, 7, 5),
        ([5, 4.5, 4, 1], {"patience": 2, "min_delta": 1}, 3, 1),
        ([5, 4.5, 3.9, 4, 4], {"patience": 2, "min_delta": 1}, 5, 3),
        ([5, math.nan, math.nan, 6, 6], {"patience": 2}, 5, 1),
        ([5, 4, 6, 6], {"patience": 2, "eval_freq": 2}, 8, 4),
        ([5, 1, 2, 3], {"epochs": 4}, 4, 2),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_when_training_stops_and_which_epoch_is_best(scores, arguments, n_epochs, best, sign):
    measure = scripted([sign * score for score in scores], minimize=sign == 1)
    learner = fit(**{"epochs": 20, "validate": 0.25, "measures_valid": measure, **arguments})
    assert (len(learner.history), learner.internal_tuned_values) == (n_epochs, {"epochs": best})


@each_kind
@pytest.mark.parametrize(("restore", "kept"), [(True, 2), (False, 4)])
def test_the_best_weights_and_buffers_are_restored_at_the_epoch_limit(kind, restore, kept):
    states, callback = watch("on_epoch_end", lambda ctx: copy.deepcopy(ctx.network.state_dict()))
    settings = {"epochs": 4, "patience": 9, "measures_valid": scripted([2, 1, 3, 4]), "restore_best_weights": restore}
    learner = fit(kind=kind, norm=True, callbacks=callback, **settings)
    torch.testing.assert_close(weights_of(learner), states[kept - 1], rtol=0, atol=0)
    assert learner.internal_valid_scores["loss"] == learner.history["valid.loss"][kept - 1]


@each_kind
def test_reported_scores_are_those_of_the_final_model(kind):
    valid = task_of(seed=5)
    measures = ["classif.logloss", "classif.acc"]
    learner = fit(kind=kind, p=0.3, epochs=12, opt__lr=0.5, validate=valid, measures_valid=measures)
    scores = learner.predict(valid).score(measures)
    assert learner.model.best_epoch < 12
    assert learner.internal_valid_scores == pytest.approx({"loss": scores["classif.logloss"], **scores}, rel=1e-5)


def test_weights_that_were_never_evaluated_have_no_scores():
    stop = tp.torch_callback("stop", on_epoch_end=lambda ctx: setattr(ctx, "terminate", ctx.epoch == 3))
    learner = fit(epochs=9, validate=0.25, eval_freq=2, restore_best_weights=False, callbacks=stop)
    assert (len(learner.history), learner.internal_valid_scores) == (3, {})


@each_kind
def test_patience_alone_validates_on_a_stratified_fifth(kind):
    tasks, callback = watch("on_begin", lambda ctx: (ctx.task_train, ctx.task_valid))
    learner = learner_of(kind, patience=2, callbacks=callback).train(task_of(n=50))
    [(train, valid)] = tasks
    assert sorted([*train.row_ids, *valid.row_ids]) == list(range(50))
    assert valid.truth().value_counts().to_dict() == {"p": 5, "q": 3, "r": 2}
    assert list(learner.history) == ["epoch", "train.loss", "valid.loss"]


def test_the_split_keeps_groups_together():
    groups, callback = watch(
        "on_begin", lambda ctx: set(ctx.task_valid.row_ids // 4) & set(ctx.task_train.row_ids // 4)
    )
    learner_of(validate=0.3, callbacks=callback).train(as_task(frame_of(n=40).assign(g=np.arange(40) // 4), group="g"))
    assert groups == [set()]


@each_kind
def test_extreme_validation_rows_do_not_reach_preprocessing_or_target_scaling(kind):
    rows, callback = watch("on_begin", lambda ctx: ctx.task_valid.row_ids)
    prepare = po("imputemean") >> po("scale")
    learner = learner_of(kind, "regr", prepare=prepare, validate=0.25, restore_best_weights=False, callbacks=callback)
    frame = frame_of("regr")
    frame.loc[::3, "b"] = np.nan
    plain = learner.clone().train(as_task(frame))
    frame.loc[rows[0]] *= 1e6
    extreme = learner.train(as_task(frame))
    assert torch.equal(flat(extreme), flat(plain))
    assert extreme.predict_newdata(frame).response.equals(plain.predict_newdata(frame).response)


def test_validation_leaves_training_alone():
    watched = fit(p=0.3, norm=True, validate=task_of(seed=1), restore_best_weights=False, measures_train="classif.ce")
    torch.testing.assert_close(weights_of(watched), weights_of(fit(p=0.3, norm=True)), rtol=0, atol=0)


def test_eval_freq_evaluates_its_multiples_and_the_last_epoch():
    history = fit(epochs=5, eval_freq=2, validate=0.25, measures_train="classif.ce").history.set_index("epoch")
    assert history["train.loss"].dropna().index.tolist() == [1, 2, 3, 4, 5]
    for name in ("valid.loss", "train.classif.ce"):
        assert history[name].dropna().index.tolist() == [2, 4, 5]


def test_training_scores_are_over_all_rows_whatever_their_batches():
    history = fit(opt__lr=0, batch_size=7, accumulate=2, measures_train="classif.logloss").history
    x, y = tensors_of(frame_of())
    expected = F.cross_entropy(initial_network()(x), y).item()
    np.testing.assert_allclose(history[["train.loss", "train.classif.logloss"]], expected, rtol=1e-5)


def test_validation_respects_row_weights_and_measures_are_in_the_targets_units():
    train, valid = (as_task(frame_of("regr", seed=seed).assign(w=np.arange(24)), weights="w") for seed in (0, 1))
    learner = learner_of(target="regr", validate=valid, measures_valid="regr.mse").train(train)
    error = np.average((learner.predict(valid).response - valid.truth()) ** 2, weights=np.arange(24))
    variance = np.cov(train.truth(), aweights=np.arange(24), ddof=0)
    assert learner.internal_valid_scores == pytest.approx({"regr.mse": error, "loss": error / variance}, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"measures_valid": "classif.ce"}, tp.ParamError, "needs validation data"),
        ({"validate": "test"}, tp.ParamError, "test rows of a resampling"),
        ({"validate": 1.0}, tp.ParamError, "less than 1"),
        ({"validate": 0.2, "measures_valid": scripted([], None)}, tp.ParamError, "needs a direction"),
        ({"validate": as_task(frame_of().drop(columns="b"))}, tp.DataError, "'b'"),
        ({"validate": as_task(frame_of().replace({"r": "z"}))}, tp.DataError, "'z'"),
    ],
)
def test_bad_validation_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**arguments)
