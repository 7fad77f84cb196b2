import pytest
import torch

import torchpipes as tp
from torchpipes import nn, po
from torchpipes.tape import rule, rule_for
from torchpipes.training.stackable import stack_key


class Times(torch.nn.Module):
    def __init__(self, factor: float):
        super().__init__()
        self._factor = factor

    def forward(self, input):
        return input * self._factor

    @rule(applies=lambda layer: layer._factor > 0)
    def record(self, tape, x):
        return tape.elementwise(torch.mul, x, self._factor), lambda dy, _: [
            tape.elementwise(torch.mul, dy, self._factor)
        ]


def job(factor):
    graph = po("torch_ingress_num") >> tp.pipeop_torch("times", Times)(factor=factor) >> nn("head")
    return tp.as_learner(graph >> po("torch_model_classif")).prepare(tp.tsk("iris")).job


def test_fits_stack_only_if_the_settings_that_a_rule_reads_are_equal():
    assert stack_key(job(2)) == stack_key(job(2)) != stack_key(job(3))


@pytest.mark.parametrize(
    ("layer", "has_rule"), [(Times(2), True), (Times(-2), False), (type("Other", (Times,), {})(2), False)]
)
def test_a_rule_holds_for_its_own_class_where_it_applies(layer, has_rule):
    assert (rule_for(layer) is not None) == has_rule


class Shift(torch.nn.Module):
    def __init__(self, fault: str = ""):
        super().__init__()
        self.fault, self.bias = fault, torch.nn.Parameter(torch.zeros(4))
        self.register_buffer("n_calls", torch.zeros(1))

    def forward(self, input):
        return input + self.bias

    @rule(stacked=True)
    def record(self, tape, x):
        def backward(dy, wanted):
            tape.sum_into(None if self.fault == "forgets" else self.bias.grad, 1, tape.rows(dy))
            return [tape.elementwise(torch.neg, dy) if self.fault == "negates" else dy]

        if self.fault == "counts":
            tape.call(self.n_calls.add_, 1)
        bias = self.bias[:1] if self.fault == "takes the first" else self.bias
        return tape.elementwise(torch.add, tape.rows(x), bias.unsqueeze(1)).view(x.shape), backward


SHIFT = tp.pipeop_torch("shift", Shift)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("forgets", "gradient of shift.bias"), ("negates", "gradient of input 1"), ("takes the first", "in a stack")],
)
def test_check_pipeop_compares_a_rule_with_autograd(fault, message):
    tp.check_pipeop(SHIFT(), [(None, 4)])
    with pytest.raises(tp.GraphError, match=message):
        tp.check_pipeop(SHIFT(fault=fault), [(None, 4)])


def test_a_rule_that_writes_to_a_buffer_trains_unstacked_and_loses_no_update():
    graph = po("torch_ingress_num") >> SHIFT(fault="counts") >> nn("head") >> po("torch_model_classif", epochs=1)
    bag = tp.bagging(graph, 2).train(tp.tsk("iris"))
    assert [member.network.shift.n_calls.item() for member in bag.members] == [3, 3]
