import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.utils.checkpoint
from hypothesis import given, settings, strategies as st

import torchpipes as tp
from tests.graph.support import same_shape
from tests.training.steps.cases import ADAM, GRAPHS, LOSSES, REPLAYED, SGD
from tests.training.steps.support import assert_matches_plain, assert_same_fit, fit, hidden, make_task
from torchpipes import nn, t_clbk, t_loss, t_opt
from torchpipes.runtime.randomness import generators
from torchpipes.tape.masks import Masks


@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(GRAPHS, st.sampled_from(["multiclass", "binary", "regr"]), st.sampled_from([SGD, ADAM]), st.booleans())
def test_random_graphs_train_as_under_the_plain_step(graph, kind, optimizer, weights):
    step = assert_matches_plain(nn("linear", out_features=6) >> graph, make_task(kind, weights), optimizer=optimizer)
    assert "replayed" in step


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(GRAPHS)
def test_many_batches_are_predicted_as_the_network_itself_does(graph):
    task = make_task("multiclass")
    learner = fit(nn("linear", out_features=6) >> graph >> nn("dropout"), task, epochs=1, batch_size_predict=4)
    batches = torch.tensor(task.data(cols=task.feature_names).to_numpy("float32")).split(4)
    expected = torch.cat([learner.network(batch) for batch in batches]).softmax(1).detach()
    np.testing.assert_allclose(learner.predict(task).prob, expected, atol=1e-5)


@pytest.mark.parametrize("layer", REPLAYED, ids=lambda layer: layer.id)
@pytest.mark.parametrize("axes", [2, 3])
def test_each_rule(layer, axes):
    start = nn("linear", out_features=12) >> (nn("reshape", shape=(-1, 3, 4)) if axes == 3 else None)
    step = assert_matches_plain(start >> layer >> nn("flatten"), optimizer=SGD)
    assert ("3 of 5" if axes == 3 else "4 of 4") in step


@pytest.mark.parametrize(("kind", "loss"), LOSSES, ids=lambda value: getattr(value, "id", value))
@pytest.mark.parametrize("weights", [False, True])
def test_each_loss_has_the_right_derivative(kind, loss, weights):
    assert "3 of 3" in assert_matches_plain(hidden(), make_task(kind, weights), loss=loss, optimizer=SGD)


def by_layer(weights):
    return [{"params": [weights["head.weight"]], "lr": 0.1}]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "fast: 3 of 3 layers replayed without autograd, direct Adam"),
        ({"optimizer": t_opt("adamw", lr=0.02, weight_decay=0.5, amsgrad=True)}, "direct Adam"),
        ({"optimizer": t_opt("adam", weight_decay=0.5, param_groups=by_layer)}, "direct Adam"),
        ({"optimizer": "rmsprop"}, "3 of 3"),
        ({"clip_norm": 0.01, "optimizer": ADAM}, "direct Adam"),
        ({"clip_value": 0.001, "optimizer": SGD}, "3 of 3"),
        ({"callbacks": t_clbk("lr_one_cycle", max_lr=0.05)}, "3 of 3"),
        ({"validate": 0.3, "measures_train": "classif.logloss", "measures_valid": "classif.logloss"}, "3 of 3"),
        ({"batch_size": 1, "epochs": 1, "sampler": lambda examples: [*range(len(examples))] * 4}, "3 of 3"),
        ({"accumulate": 2}, "fast: autograd, direct Adam"),
        ({"loss": torch.nn.MultiMarginLoss}, "fast: autograd"),
        ({"loss": t_loss("cross_entropy", ignore_index=1)}, "3 of 3"),
        (
            {"optimizer": tp.as_torch_optimizer(torch.optim.LBFGS, max_iter=2)},
            "fast: autograd",
        ),
        ({"callbacks": tp.torch_callback("spy", on_after_backward=id)}, "3 of 3"),
        ({"callbacks": t_clbk("unfreeze", starting_weights="head")}, "3 of 3"),
    ],
)
def test_options_keep_their_effect_and_the_step_is_reported(values, expected):
    assert expected in assert_matches_plain(hidden(), **values)


def test_an_output_without_its_last_axis():
    layers = hidden() >> nn("linear", out_features=1) >> nn("flatten", start_dim=0)
    assert "4 of 4" in assert_matches_plain(layers, make_task("regr"), head=False)


@pytest.mark.parametrize(
    "window", [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}]
)
def test_max_pooling_with_ties_before_a_view(window):
    images = nn("linear", out_features=8 * 5 * 4) >> nn("hardtanh", max_val=0.1) >> nn("reshape", shape=(-1, 8, 5, 4))
    pooled = images >> nn("max_pool2d", **window) >> nn("view", shape=lambda shape: (shape[0], -1))
    assert_matches_plain(pooled, optimizer=SGD)


def _freeze(ctx):
    ctx.network.linear.requires_grad_(ctx.epoch != 1)


def _swap_weight(ctx):
    ctx.network.head.weight.data = ctx.network.head.weight.data * 0.5


def _hook_layer(ctx):
    if ctx.epoch == 2:
        ctx.network.tanh.register_forward_hook(lambda layer, inputs, output: output * 2)


def _hook_gradient(ctx):
    ctx.network.linear.weight.register_hook(lambda grad: -grad)


def _new_optimizer(ctx):
    ctx.optimizer = torch.optim.SGD(ctx.network.parameters(), lr=0.1) if ctx.epoch == 2 else ctx.optimizer


def _freeze_norm(ctx):
    ctx.network.batch_norm1d.train(ctx.epoch != 2)


def _steer_by_loss(ctx):
    ctx.optimizer.param_groups[0]["lr"] = 0.01 * (ctx.last_loss or 1)


def _replace_gradient(ctx):
    ctx.network.head.weight.grad = torch.ones(3, 8)
    ctx.network.linear.bias.grad = None


def _scale_gradient(ctx):
    ctx.network.head.weight.grad.mul_(0.01)


def _soften_targets(ctx):
    if ctx.step == 2:
        ctx.batch = ctx.batch._replace(y=torch.eye(3)[ctx.batch.y] * 0.4 + 0.2)


def _edit_batch(ctx):
    ctx.batch.x[0].mul_(2)


def _forget_moments(ctx):
    ctx.optimizer.state.clear()


def _change_setting(ctx):
    ctx.network.batch_norm1d.eps = 0.1 * ctx.global_step + 0.1


def _new_layer(ctx):
    ctx.network.tanh = torch.nn.Softsign()


def _new_loss(ctx):
    ctx.loss_fn = torch.nn.CrossEntropyLoss(label_smoothing=0.5) if ctx.epoch > 1 else ctx.loss_fn


def _extra_update(ctx):
    ctx.optimizer.step()


def _wrap_update(ctx):
    ctx.optimizer.step = lambda: [type(ctx.optimizer).step(ctx.optimizer) for _ in range(2)]


def _new_head(ctx):
    if ctx.global_step == 3:
        ctx.network.head = torch.nn.Linear(8, 3)
        ctx.optimizer.add_param_group({"params": ctx.network.head.parameters()})


def _ignore_a_row(ctx):
    ctx.batch.y[0] = -100


def _renormalise(ctx):
    ctx.optimizer.zero_grad()
    ctx.network.head.weight.data = ctx.network.head.weight.data.renorm(2, 0, 0.3)


ANY_TIME = [_freeze, _swap_weight, _hook_layer, _hook_gradient, _new_optimizer, _freeze_norm, _steer_by_loss]
ANY_TIME += [_forget_moments, _change_setting, _new_layer, _new_loss, _wrap_update, _new_head, _renormalise]
MEDDLING = [
    *((stage, meddle) for stage in ("on_epoch_begin", "on_batch_begin", "on_batch_end") for meddle in ANY_TIME),
    *(
        ("on_after_backward", meddle)
        for meddle in (_replace_gradient, _scale_gradient, _swap_weight, _new_optimizer, _extra_update)
    ),
    *(("on_batch_begin", meddle) for meddle in (_soften_targets, _edit_batch, _ignore_a_row, _extra_update)),
]


@pytest.fixture(scope="module")
def left_alone():
    return fit(hidden() >> nn("batch_norm1d"), optimizer=ADAM)


@pytest.mark.parametrize(("stage", "meddle"), MEDDLING)
def test_a_callback_may_change_anything(stage, meddle, left_alone):
    layers, callback = hidden() >> nn("batch_norm1d"), tp.torch_callback("meddle", **{stage: meddle})
    assert assert_matches_plain(layers, callbacks=callback, optimizer=ADAM).startswith("fast")
    with pytest.raises(AssertionError):
        assert_same_fit(fit(layers, callbacks=callback, optimizer=ADAM), left_alone)


def test_what_a_callback_keeps_behaves_as_under_the_plain_step(tmp_path):
    def kept(step):
        live, means, grads = {}, [], []
        stages = {
            "on_begin": lambda ctx: live.update(ctx.network.state_dict()),
            "on_after_backward": lambda ctx: grads.append(ctx.network.head.weight.grad.detach()),
            "on_batch_end": lambda ctx: means.append(live["head.weight"].mean()),
            "on_epoch_end": lambda ctx: safetensors.torch.save_model(ctx.network, tmp_path / "weights"),
        }
        fit(hidden(), step=step, callbacks=tp.torch_callback("keep", **stages))
        return means, grads

    torch.testing.assert_close(kept("auto"), kept("plain"), rtol=1e-3, atol=1e-5)


class Recomputed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(lambda x: self.dropout(x).tanh(), x, use_reentrant=False)


def test_dropout_inside_a_users_module_is_torchs_own():
    assert_matches_plain(hidden() >> nn("module", Recomputed, shapes_out=same_shape), optimizer=SGD)


def test_the_network_ends_as_ordinary_modules():
    network = fit(hidden() >> nn("dropout") >> nn("mish") >> nn("dropout")).network
    weights = list(network.parameters())
    assert all(weight.untyped_storage().nbytes() == weight.nbytes and weight.grad is None for weight in weights)
    assert not any("forward" in vars(layer) for layer in network.modules())
    x = torch.randn(3, 4)
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(network)))(x), network(x))


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.95])
@pytest.mark.parametrize("shape", [(7, 3), (300, 301)])
def test_masks_keep_the_right_share_at_the_right_scale(p, shape):
    masks = Masks()
    drawn = torch.stack([masks.next(p, torch.Size(shape)) for _ in range(400_000 // (shape[0] * shape[1]))])
    assert drawn.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (drawn == 0).float().mean() == pytest.approx(p, abs=4 * (p * (1 - p) / drawn.numel()) ** 0.5)
    assert abs(np.corrcoef(drawn[:-1].flatten(), drawn[1:].flatten())[0, 1]) < 0.01


@pytest.mark.parametrize("after", [None, nn("mish")], ids=["replayed", "under autograd"])
def test_dropout_matches_the_plain_step_given_the_same_masks(after, monkeypatch):
    def as_in_torch(self, p, shape):
        return torch.empty(shape).bernoulli_(1 - p, generator=generators().torch) / (1 - p)

    monkeypatch.setattr(Masks, "next", as_in_torch)
    assert_matches_plain(hidden() >> nn("dropout", p=0.3) >> after, optimizer=SGD, validate=0.2)


def test_a_callback_that_only_looks_changes_no_bit_and_can_copy_the_network():
    copies, layers = [], hidden() >> nn("dropout")
    spy = tp.torch_callback("spy", on_batch_end=lambda ctx: copies.append(copy.deepcopy(ctx.network)))
    watched = fit(layers, callbacks=spy)
    alone = fit(layers)
    assert watched.history.equals(alone.history)
    assert torch.equal(watched.network.linear.weight, alone.network.linear.weight)
    x = torch.randn(3, 4)
    assert torch.equal(pickle.loads(pickle.dumps(copies[-1])).eval()(x), watched.network(x))


def test_a_seed_repeats_dropout_and_another_does_not():
    first, again, other = (fit(hidden() >> nn("dropout"), seed=seed).network.head.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_threads_follow_the_size_and_all_modes_are_put_back():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert fit(hidden()).model.n_threads == 1
        assert fit(hidden(600) >> hidden(600), epochs=1).model.n_threads == 2
        assert torch.get_num_threads() == 2
        assert (torch.full((2**18,), 1e-30) * 1e-10).all()
    finally:
        torch.set_num_threads(before)


def test_bfloat16_is_near_float32_and_leaves_float32_weights():
    exact, rough = (fit(hidden(), precision=precision, optimizer=SGD) for precision in ("float32", "bfloat16"))
    assert_same_fit(exact, rough, tolerance=5e-3)
    assert not torch.equal(exact.network.head.weight, rough.network.head.weight)


def test_compile_trains_through_the_compiler(monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda net: compile(net, backend=lambda g, _: graphs.append(g) or g.forward))
    compiled = fit(hidden(), compile=True)
    assert graphs
    assert compiled.model.step == "plain: compile=True"
    assert_same_fit(compiled, fit(hidden()))


def test_cuda_graphs_are_refused_on_a_cpu():
    with pytest.raises(tp.ParamError, match="the device is cpu"):
        fit(hidden(), step="cuda_graph")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("callbacks", [[], t_clbk("lr_one_cycle", max_lr=0.05)])
def test_cuda_graphs_match_the_plain_step(callbacks):
    values = {"device": "cuda", "epochs": 6, "callbacks": callbacks, "optimizer": ADAM}
    layers = hidden() >> nn("batch_norm1d")
    assert_same_fit(fit(layers, step="cuda_graph", **values), fit(layers, step="plain", **values))
