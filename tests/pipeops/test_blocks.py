import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchpipes as tp
from tests.graph.support import classifier, linear, n_weights, residual
from torchpipes import nn, po, tsk


def widths(op):
    return [layer.out_features for layer in op.to_module([(None, 3)]).modules() if isinstance(layer, torch.nn.Linear)]


def test_a_residual_block_equals_a_loop():
    net, x = nn("block", residual(3), n_blocks=3).to_module([(None, 3)]), torch.randn(2, 3)
    assert list(net.state_dict()) == [f"block.{i}.linear.{name}" for i in range(3) for name in ("weight", "bias")]
    assert n_weights(net) == 3 * 12
    expected = x
    for copy in net.block:
        expected = expected + copy.linear(expected).relu()
    assert_close(net(x), expected)


def test_nested_blocks_and_their_parameters():
    inner = linear(2)
    graph = tp.as_graph(nn("block", nn("block", inner, n_blocks=1), id="outer", n_blocks=2))
    graph.param_set.set_values(outer__block__n_blocks=2, outer__block__linear__out_features=5)
    assert widths(graph) == [5] * 4
    assert "outer.1.block.1.linear.weight" in graph.to_module([(None, 3)]).state_dict()
    assert inner.param_vals.out_features == 2


def test_a_block_of_two_lanes():
    op = nn("block", [linear(2), linear(5)], n_blocks=2)
    assert op.shapes_out([(None, 1), (None, 3)]) == {"linear.output": (None, 2), "linear_1.output": (None, 5)}


@pytest.mark.parametrize("inner", [lambda: linear(9), lambda: residual(9)])
def test_no_copies_pass_the_input_through(inner):
    graph = po("torch_ingress_num") >> nn("block", inner(), n_blocks=0)
    net, x = tp.model_descriptor_to_module(graph.train(tsk("iris"))), torch.randn(2, 4)
    assert graph.is_trained
    assert net(x) is x


KEY = "linear.out_features"


@pytest.mark.parametrize(
    "trafo",
    [
        lambda i, param_vals, param_set: {KEY: param_vals[KEY] + i},
        lambda number, values, _: {**values, KEY: values[KEY] + number},
        lambda i: {"linear__out_features": 4 + i},
        lambda i, start=4: {KEY: start + i},
        lambda i, param_set: {KEY: param_set.get_values()[KEY] + i},
        lambda i, /, *, param_vals: {KEY: param_vals[KEY] + i},
        lambda *arguments: {KEY: arguments[1][KEY] + arguments[0]},
    ],
)
def test_trafo_sets_each_copys_values(trafo):
    op = nn("block", linear(4), n_blocks=3, trafo=trafo)
    assert widths(op) == [4, 5, 6]
    assert op.param_set[KEY] == 4


def test_trafo_can_choose_a_path_for_each_copy():
    choice = tp.ppl("branch", {"skip": None, "dense": linear(2)})
    op = nn("block", choice, n_blocks=3, trafo=lambda i: {"branch.selection": "dense" if i == 1 else "skip"})
    assert list(op.to_module([(None, 3)]).state_dict()) == ["block.1.linear.weight", "block.1.linear.bias"]


def test_an_error_names_the_copy():
    op = nn("block", residual(3), n_blocks=3, trafo=lambda i: {KEY: 3 + i})
    with pytest.raises(tp.ShapeError, match=r"^block\.1\.merge_sum: .*3 and 4"):
        op.shapes_out([(None, 3)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn("block"), "block must be set"),
        (lambda: nn("block", torch.nn.ReLU()), "made of ops"),
        (lambda: nn("block", tp.Graph()), "one op at least"),
        (lambda: nn("block", linear(1), n_blocks=-1), "greater than or equal to 0"),
        (lambda: widths(nn("block", linear(1))), "n_blocks must be set"),
        (lambda: widths(nn("block", linear(1), n_blocks=1, trafo=lambda i: None)), "must return a dict"),
        (lambda: widths(nn("block", linear(1), n_blocks=1, trafo=lambda i: {"bias": False})), "'linear.bias'"),
        (lambda: widths(nn("block", nn("block", linear(1), n_blocks=10**4), n_blocks=10**4)), "the limit is"),
        (lambda: nn("block", residual(1), n_blocks=0).shapes_out([(None, 1)] * 2), "2 different inputs"),
        (lambda: widths(nn("block", linear(1) >> [None, None], n_blocks=2)), "2 outputs of one copy"),
        (lambda: po("branch", ["a", "b"], selection="c"), "'a' or 'b'"),
        (lambda: po("branch", 2, selection=2), "0 or 1"),
        (lambda: po("branch", ["a", "a"]), "distinct names"),
        (lambda: widths(po("branch", 2) >> [linear(1), linear(1)] >> nn("merge_sum")), "unbranch"),
        (lambda: widths([linear(1), linear(1)] >> po("unbranch")), "2 inputs are active"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tp.Error, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "selection", "expected"),
    [(["a", "b"], "a", [2]), (["a", "b"], "b", [5, 6]), (2, 0, [2]), (2, np.int64(1), [5, 6])],
)
def test_only_the_chosen_path_is_built(options, selection, expected):
    graph = po("branch", options) >> [linear(2), linear(5) >> linear(6)] >> po("unbranch", options)
    assert widths(graph) == [2]
    graph.param_set["branch.selection"] = selection
    assert widths(graph) == expected


def test_a_path_that_is_not_chosen_may_be_incomplete_or_branch_again():
    graph = tp.ppl("branch", [linear(2), tp.ppl("branch", [nn("linear"), residual(7)])])
    assert widths(graph) == [2]


def test_prediction_follows_the_path_that_was_trained():
    graph = po("branch", 2) >> [po("nop"), po("nop")]
    graph.train("x")
    graph.param_set["branch.selection"] = 1
    assert graph.predict("y") == ["y", tp.NO_OP]


def test_a_learner_trains_the_architecture_that_a_parameter_chooses():
    learner, task = classifier(tp.ppl("branch", {"plain": None, "deep": residual(4)})), tsk("iris")
    assert n_weights(learner.train(task).network) == 15
    learner.param_set["branch.selection"] = "deep"
    assert n_weights(learner.train(task).network) == 35
    assert learner.predict(task).prob.shape == (150, 3)
