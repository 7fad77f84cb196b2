import dataclasses

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchpipes as tp
from tests.graph.support import linear
from torchpipes import nn, po, tsk


def trained(graph):
    return (po("torch_ingress_num") >> graph).train(tsk("iris"))


def mixed_task():
    frame = pd.DataFrame({"x": [0.5, 1, 2, 3], "colour": pd.Categorical(list("abab")), "y": [1.0, 2, 3, 4]})
    return tp.as_task_regr(frame, target="y")


def test_a_descriptor_describes_and_is_immutable():
    [start] = po("torch_ingress_num").train([tsk("iris")])
    [md] = (linear(5) >> po("torch_optimizer", "sgd")).train(start)
    assert (md.pointer, md.pointer_shape, md.task.id) == (("linear", "output"), (None, 5), "iris")
    assert md.ingress == {"torch_ingress_num": (None, 4)}
    assert "pointer: linear.output (None, 5)\n  optimizer: sgd" in repr(md)
    assert (start.pointer_shape, len(start.layers), start.optimizer) == ((None, 4), 1, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        md.task = None


def test_each_module_has_fresh_weights_and_the_values_of_training_time():
    graph = po("torch_ingress_num") >> linear(5)
    [md] = graph.train(tsk("iris"))
    graph.param_set["linear.out_features"] = 6
    first, second = (tp.model_descriptor_to_module(md).linear for _ in range(2))
    assert (type(first), first.weight.shape) == (torch.nn.Linear, (5, 4))
    assert not torch.equal(first.weight, second.weight)


def test_shapes_build_no_module(monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "__init__", lambda *args, **kwargs: pytest.fail("a module was built"))
    assert nn("block", linear(10**5), n_blocks=3).shapes_out([(None, 10**5)]) == {"output": (None, 10**5)}


def test_several_outputs_share_their_trunk():
    descriptors = trained(linear(5, id="trunk") >> [linear(2, id="a"), linear(3, id="b")])
    assert tp.model_descriptor_union(*descriptors).pointer is None
    net, x = tp.model_descriptor_to_module(descriptors), torch.randn(2, 4)
    assert [name for name, _ in net.named_children()] == ["trunk", "a", "b"]
    assert_close(net(x), {"a.output": net.a(net.trunk(x)), "b.output": net.b(net.trunk(x))})


@pytest.mark.parametrize("pointers", [[("linear", "output")], ["linear.output"], ["linear"], "linear"])
def test_an_inner_output_leaves_later_layers_out(pointers):
    net = tp.model_descriptor_to_module(trained(linear(5) >> nn("head")), pointers, list_output=True)
    x = torch.randn(2, 4)
    assert list(net.state_dict()) == ["linear.weight", "linear.bias"]
    assert_close(net(x), {"linear.output": net.linear(x)})


def test_several_inputs_go_by_position_or_by_id():
    codes = po("torch_ingress_categ", id="codes") >> nn("cast", dtype=torch.float32)
    [md] = ([po("torch_ingress_num", id="numbers"), codes] >> nn("merge_cat")).train(mixed_task())
    assert list(md.ingress) == ["numbers", "codes"]
    net, x, k = tp.model_descriptor_to_module(md), torch.tensor([[0.5]]), torch.tensor([[1]])
    assert net(x, k).tolist() == net(codes=k, numbers=x).tolist() == [[0.5, 1]]


@pytest.mark.parametrize(
    "graph",
    [
        lambda: po("torch_loss", "cross_entropy") >> [nn("relu"), None] >> nn("merge_sum"),
        lambda: [po("torch_loss", "cross_entropy"), None] >> nn("merge_sum"),
        lambda: [None, po("torch_loss", "cross_entropy")] >> nn("merge_sum"),
    ],
)
def test_a_loss_that_is_set_once_survives_a_merge(graph):
    assert trained(graph())[0].loss.id == "cross_entropy"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trained([po("torch_optimizer"), po("torch_optimizer")] >> nn("merge_sum")), "each set .* optimizer"),
        (lambda: trained([po("torch_callbacks", "progress")] * 2 >> nn("merge_sum")), "callback 'progress'"),
        (lambda: tp.model_descriptor_union(*trained(None), *trained(None)), "Two ops have the id"),
        (lambda: nn("relu").train(tp.model_descriptor_union(*trained([linear(1), None]))), "several outputs"),
        (lambda: tp.model_descriptor_to_module(trained(linear(1)), ["lineer"]), "Did you mean 'linear'"),
        (lambda: tp.model_descriptor_to_module(tsk("iris")), "Expected a ModelDescriptor"),
        (lambda: tp.model_descriptor_to_module([]), "Expected a ModelDescriptor"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tp.GraphError, match=message):
        call()


def test_a_feature_that_no_ingress_op_takes_is_named():
    with pytest.raises(tp.DataError, match=r"colour.*encode"):
        (po("torch_ingress_num") >> nn("head")).train(mixed_task())
