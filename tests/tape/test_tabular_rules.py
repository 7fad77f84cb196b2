import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from tests.tape.support import assert_replays_autograd
from tests.training.steps.cases import SGD
from tests.training.steps.support import (
    assert_matches_plain,
    assert_same_fit,
    assert_stack_equals_single_fits,
    job,
    make_task,
)
from torchpipes import nn, po
from torchpipes.tape.masks import Masks
from torchpipes.tape.program import Program, SplitNetwork
from torchpipes.training.stackable import stack_limit

BINNED = [nn("piecewise_linear_encoding", n_bins=5), nn("piecewise_linear_embedding", n_bins=5, d_embedding=3)]
LAYERS = [
    nn("smooth_clip", limit=0.5),
    nn("feature_scale"),
    nn("mish"),
    *(nn("parametric_activation", activation=name) for name in ("selu", "mish", "relu")),
    nn("tokenizer_num", d_token=3),
    nn("periodic_embedding", d_embedding=3, n_frequencies=2, frequency_init_scale=0.3),
    nn("periodic_embedding", d_embedding=3, n_frequencies=2, frequency_init_scale=0.3, lite=True),
    nn("pbld_embedding", n_frequencies=3),
    *BINNED,
    nn("ramp_linear", out_features=3, n_ramps=9),
]
every_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.id)


@every_layer
@pytest.mark.parametrize("n_features", [0, 1, 4])
def test_a_rule_gives_autograds_values_and_gradients(layer, n_features):
    torch.manual_seed(0)
    assert_replays_autograd(layer.to_module([(None, n_features)]), (2 * torch.randn(7, n_features)).requires_grad_())


def test_the_rule_for_a_large_selu():
    assert_replays_autograd(
        nn("selu").to_module([(None, 100)]), torch.linspace(-20, 20, 10_000).view(-1, 100).requires_grad_()
    )


@pytest.mark.parametrize("key", ["mish", "smooth_clip"])
def test_extreme_values_stay_finite(key):
    assert_replays_autograd(nn(key).to_module([(None, 5)]), torch.tensor([[-1e30, -90, 0, 90, 1e30]]).requires_grad_())


@pytest.mark.parametrize("bias", [True, False])
def test_the_rule_for_codes_gives_no_vector_to_those_that_are_no_level(bias):
    network = nn("tokenizer_categ", d_token=3, cardinalities=(2, 3), bias=bias).to_module([(None, 2)])
    assert_replays_autograd(network, torch.tensor([[0, 2], [2, 3], [1, -1], [0, 2]]))


@every_layer
def test_a_stack_equals_single_fits(layer):
    layers = layer >> nn("flatten")
    assert_stack_equals_single_fits([job(layers, rows=rows, seed=rows) for rows in (32, 38, 46)])


def test_codes_train_alike_plainly_fast_and_stacked():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.choice(["u", "v", None], 40), "b": rng.choice(list("xyz"), 40), "y": rng.random(40)})
    graph = po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=2) >> nn("flatten") >> nn("head")
    learner = tp.as_learner(graph >> po("torch_model_regr", epochs=3, batch_size=8, seed=1))
    task = tp.as_task_regr(frame, "y")
    assert_same_fit(learner.clone().train(task), learner.clone(step="plain").train(task))
    assert_stack_equals_single_fits([learner.clone(seed=seed).prepare(task).job for seed in (1, 2)])


@pytest.mark.parametrize(
    "values", [{}, {"is_first_layer": True, "query_idx": -1}, {"query_idx": (0, 2, 0), "attention_bias": False}]
)
def test_the_rule_for_a_transformer_block(values):
    torch.manual_seed(0)
    block = nn("ft_transformer_block", attention_n_heads=2, ffn_d_hidden=3, **values)
    assert_replays_autograd(
        (nn("ft_cls") >> block).to_module([(None, 4, 6)]).eval(), torch.randn(5, 4, 6).requires_grad_()
    )


def test_a_blocks_dropout_has_the_gradient_of_what_it_computed():
    torch.manual_seed(0)
    block = nn("ft_transformer_block", attention_n_heads=2, ffn_d_hidden=3, residual_dropout=0.2, attention_dropout=0.5)
    network, masks = block.to_module([(None, 4, 6)]).requires_grad_(False), Masks()
    x, direction = torch.randn(5, 4, 6), torch.randn(5, 4, 6)
    program = Program([SplitNetwork(network)], [x.clone().requires_grad_()], [masks])
    factors = program.output_grad.normal_()

    def total(given):
        masks.restart([1])
        return (program.run_forward([given]) * factors).sum().item()

    slope = (total(x + 1e-3 * direction) - total(x - 1e-3 * direction)) / 2e-3
    assert total(x) != pytest.approx((network.eval()(x) * factors).sum().item(), rel=0.01)
    for call in program.backward:
        call()
    assert (program.input_grads[0] * direction).sum().item() == pytest.approx(slope, rel=0.01)


def test_a_large_dropout_uses_one_fresh_mask_in_both_passes():
    x = torch.ones(3, 50_000, requires_grad=True)
    program = Program([SplitNetwork(nn("dropout", p=0.2).to_module([(None, 50_000)]))], [x], [Masks()])
    first, second = (program.run_forward([x]).clone() for _ in range(2))
    program.output_grad.fill_(1)
    for call in program.backward:
        call()
    assert torch.equal(program.input_grads[0], second)
    assert second.unique().tolist() == [0, 1.25]
    assert (first * second).mean(1).tolist() == pytest.approx([1] * 3, abs=0.02)


def test_an_embedding_counts_one_product_a_bin_towards_filling_a_core():
    assert stack_limit(job(nn("piecewise_linear_embedding", d_embedding=64) >> nn("flatten")))[0] > 1


def test_a_whole_front_is_replayed():
    layers = nn("smooth_clip") >> BINNED[1] >> nn("flatten") >> nn("feature_scale") >> nn("parametric_activation")
    assert "6 of 6" in assert_matches_plain(layers, make_task("regr"), optimizer=SGD)
