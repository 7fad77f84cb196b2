import math

import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from tests.training.steps.support import assert_same_fit, fit, hidden, make_task
from torchpipes import nn, po, t_clbk, t_opt


def watched(read):
    seen = []
    return seen, tp.torch_callback("watch", weight=1, on_batch_begin=lambda ctx: seen.append(read(ctx)))


def test_coslog_has_cycles_of_doubling_length():
    rates, watch = watched(lambda ctx: ctx.optimizer.param_groups[0]["lr"])
    fit(hidden(), epochs=10, opt__lr=0.1, callbacks=[t_clbk("lr_coslog", n_cycles=2), watch])
    times = (np.arange(30) + 0.5) / 30
    np.testing.assert_allclose(rates, 0.1 * np.sin(np.pi * np.log2(1 + 3 * times)) ** 2)


def test_regularization_fades_and_is_put_back():
    seen, watch = watched(lambda ctx: (ctx.network.dropout.p, ctx.optimizer.param_groups[0]["weight_decay"]))
    learner = fit(nn("dropout", p=0.05), epochs=4, opt__weight_decay=1, callbacks=["fade_regularization", watch])
    third, fourth = math.cos(math.pi / 8) ** 2, math.cos(3 * math.pi / 8) ** 2
    np.testing.assert_allclose(seen[::3], [(0.05, 1), (0.05, 1), (0.05 * third, third), (0, fourth)])
    assert learner.network.dropout.p == 0.05


@pytest.mark.parametrize("stack", [True, False])
def test_a_replayed_dropout_follows_the_fading(stack):
    graph = po("torch_ingress_num") >> nn("dropout", p=0.9) >> nn("head") >> po("torch_model_classif")
    learner = tp.as_learner(graph, callbacks="fade_regularization", epochs=20, opt__lr=0, batch_size=8)
    task, splits = make_task("multiclass"), tp.rsmp("cv", folds=2)
    member = tp.bagging(learner, folds=2, stack=stack, seed=1).train(task).members[0]
    assert member.model.step.startswith("stacked" if stack else "fast")
    undisturbed = member.predict(task, splits.split(task, 1)[0].train).score("classif.logloss")
    assert member.history["train.loss"].iloc[-1] == pytest.approx(undisturbed, rel=1e-5)
    assert member.history["train.loss"][:10].std() > 0.05


def test_initial_units_have_variance_one_and_their_zero_among_the_rows():
    task = make_task("multiclass")
    network = fit(hidden(), task, epochs=0, callbacks="init_from_data").network
    x = torch.tensor(task.data(cols=task.feature_names).to_numpy("float32"))
    for values in (network.linear(x), network(x)):
        np.testing.assert_allclose(values.detach().std(0, correction=0), 1, rtol=1e-4)
        assert (values.amin(0) * values.amax(0) < 0).all()


def test_scaled_adamw_equals_groups_written_by_hand():
    def groups(weights):
        return [
            {"params": [weights["linear.bias"], weights["head.bias"]], "lr": 0.01, "weight_decay": 0.0},
            {"params": weights["linear.weight"], "lr": 0.05, "weight_decay": 1.0},
        ]

    shared = {"lr": 0.1, "weight_decay": 0.5}
    scaled = t_opt(
        "adamw_scaled", lr_factors={"*.bias": 0.1}, decay_factors={"*.bias": 0}, by_fan_in=["linear.w*"], **shared
    )
    assert_same_fit(
        fit(hidden(), optimizer=scaled), fit(hidden(), optimizer=t_opt("adamw", param_groups=groups, **shared))
    )


def test_realmlp_resumes_as_if_never_stopped(tmp_path):
    learner = tp.lrn("classif.realmlp", neurons=8, n_layers=1, epochs=6, seed=1, restore_best_weights=False)
    saving = t_clbk("checkpoint", path=tmp_path, freq=5)
    whole = tp.lrn("classif.realmlp", callbacks=saving, param_vals=dict(learner.param_set.values)).train(
        make_task("binary")
    )
    assert_same_fit(learner.clone(resume=min(tmp_path.iterdir())).train(make_task("binary")), whole, tolerance=1e-7)


def test_realmlp_keeps_the_last_epoch_with_the_fewest_errors():
    learner = tp.lrn("classif.realmlp", neurons=8, n_layers=1, epochs=12, seed=1).train(make_task("binary"))
    errors = learner.history.set_index("epoch")["valid.classif.ce"]
    assert learner.model.best_epoch == errors[::-1].idxmin() != errors.idxmin()


@pytest.mark.parametrize(
    ("kind", "values"),
    [("multilabel", {}), ("binary", {"loss.class_weight": 3}), ("binary", {"loss": "cross_entropy"})],
)
def test_realmlp_follows_the_loss_where_errors_are_not_the_aim(kind, values):
    learner = tp.lrn("classif.realmlp", neurons=8, n_layers=1, epochs=1, **values).train(make_task(kind))
    assert list(learner.internal_valid_scores) == ["loss"]


def test_scaling_by_quartiles():
    frame = pd.DataFrame({"wide": [0, 1, 2, 3, 1e9], "rare": [5, 5, 5, 5, 9], "constant": 7, "y": range(5)})
    [scaled] = po("scaleiqr").train([tp.as_task_regr(frame, "y")])
    assert scaled.data(cols=scaled.feature_names).to_numpy()[[0, 4]].tolist() == [[-1, 0, 0], [5e8 - 1, 2, 0]]
