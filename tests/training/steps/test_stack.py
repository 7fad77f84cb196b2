import pytest
import torch
from hypothesis import given, settings, strategies as st

import torchpipes as tp
from tests.training.steps.cases import GRAPHS, REPLAYED
from tests.training.steps.support import assert_same_member, assert_stack_equals_single_fits, hidden, job, make_task
from torchpipes import nn, t_clbk
from torchpipes.training.loop import run_jobs
from torchpipes.training.stackable import stack_key, stack_limit


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    GRAPHS,
    st.sampled_from(["multiclass", "binary", "regr"]),
    st.booleans(),
    st.lists(st.sampled_from([32, 38, 46]), min_size=2, max_size=3),
)
def test_members_of_random_graphs_train_as_they_do_alone(graph, kind, weights, sizes):
    layers = nn("linear", out_features=6) >> graph
    assert_stack_equals_single_fits([job(layers, kind, rows, weights, seed=n) for n, rows in enumerate(sizes)])


@pytest.mark.parametrize("layer", REPLAYED, ids=lambda layer: layer.id)
def test_each_rule_on_three_axes(layer):
    layers = nn("linear", out_features=12) >> nn("reshape", shape=(-1, 3, 4)) >> layer >> nn("flatten")
    assert_stack_equals_single_fits([job(layers, seed=seed) for seed in (1, 2)])


def test_members_keep_their_own_numbers_schedules_and_stopping():
    shared = {"callbacks": t_clbk("lr_one_cycle", max_lr=0.05), "measures_train": "classif.logloss"}
    members = assert_stack_equals_single_fits(
        [
            job(hidden(), epochs=8, cb__lr_one_cycle__max_lr=0.01, **shared),
            job(hidden(), epochs=8, opt__weight_decay=0.5, clip_norm=0.05, **shared),
            job(hidden(), epochs=30, patience=1, min_delta=5, **shared),
            job(hidden(), epochs=5, rows=17, eval_freq=2, validate=make_task("multiclass"), **shared),
        ]
    )
    assert [member.epochs for member in members] == [8, 8, 2, 5]


def test_members_drop_at_their_own_rates_and_with_their_own_draws():
    def jobs(*rates):
        return [job(hidden() >> nn("dropout", p=p), rows=32, seed=n) for n, p in enumerate(rates)]

    assert_stack_equals_single_fits(jobs(0.0, 0.2, 0.7))


def test_a_member_that_diverges_harms_no_other():
    layers = nn("linear", out_features=8)
    jobs = [job(layers, "regr", opt__lr=lr) for lr in (0.01, 1e30, 0.02)]
    results = run_jobs(jobs)
    assert isinstance(results[1], tp.TrainingError)
    for position in (0, 2):
        assert results[position].step == "stacked: 3 fits"
        assert_same_member(results[position], *run_jobs([jobs[position]]))


def test_a_users_random_layer_draws_from_its_members_own_seed():
    def noisy(x):
        return x + torch.randn_like(x)

    noisy.random_in_eval = True
    noise = nn("fn", noisy, shapes_out=lambda shapes_in: shapes_in)
    assert_stack_equals_single_fits([job(hidden() >> noise, rows=38 + seed, seed=seed) for seed in (1, 2, 3)])


def test_a_bias_before_batch_norm_does_not_follow_rounding_noise():
    layers, values = nn("linear", out_features=8) >> nn("batch_norm1d") >> nn("tanh"), {"optimizer": "adam"}
    assert_stack_equals_single_fits([job(layers, seed=seed, epochs=15, opt__lr=0.01, **values) for seed in (1, 2)])


class Picky(torch.nn.Module):
    def forward(self, x):
        if len(x) == 7:
            raise RuntimeError("seven rows")
        return x


def test_after_an_error_in_a_shared_step_each_job_runs_alone():
    layers = nn("module", Picky, shapes_out=lambda shapes_in: shapes_in)
    good, *bad = run_jobs([job(layers, rows=23, epochs=0), job(layers, rows=23), job(layers, rows=23)])
    assert good.step.endswith("not stacked: seven rows")
    assert [str(error) for error in bad] == ["seven rows"] * 2


@pytest.mark.parametrize(
    "other",
    [
        lambda: job(hidden(9)),
        lambda: job(nn("linear", out_features=8) >> nn("relu", id="tanh")),
        lambda: job(hidden(), batch_size=8),
        lambda: job(hidden(), weights=True),
        lambda: job(hidden(), loss__label_smoothing=0.1),
        lambda: job(hidden(), optimizer="adamw"),
    ],
)
def test_jobs_of_another_structure_have_another_key(other):
    assert stack_key(other()) != stack_key(job(hidden()))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"layers": hidden(1100) >> hidden(1100)}, "fills a core"),
        ({"optimizer": "sgd"}, "only Adam"),
        ({"accumulate": 2}, "needs autograd"),
        ({"step": "plain"}, "only the fast step"),
        ({"callbacks": tp.torch_callback("spy", on_epoch_end=id)}, "the callback spy"),
    ],
)
def test_what_does_not_stack_says_why(values, reason):
    limit, why = stack_limit(job(**{"layers": hidden(), **values}))
    assert limit == 1
    assert reason in why
    assert stack_limit(job(hidden())) == (32, "")
