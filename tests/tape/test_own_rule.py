import pytest
import torch

import torchpipes as tp
from torchpipes import nn, po
from torchpipes.tape import rule, rule_for
from torchpipes.training.stackable import stack_key


class Times(torch.nn.Module):
    def __init__(self, factor: float):
        super().__init__()
        self.factor = factor

    def forward(self, input):
        return input * self.factor

    @rule(applies=lambda layer: layer.factor > 0)
    def record(self, tape, x):
        return tape.elementwise(torch.mul, x, self.factor), lambda dy, _: [tape.elementwise(torch.mul, dy, self.factor)]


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
