"""Your own ops in both forms, in one network that trains on iris."""

import pydantic
import torch

import torchpipes as tp
from torchpipes import nn, po, tsk


class MyLinear(torch.nn.Module):
    def __init__(self, shapes_in, out_features: pydantic.PositiveInt):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(out_features, shapes_in[0][-1]))
        self.bias = torch.nn.Parameter(torch.zeros(out_features))

    def forward(self, input):
        return torch.nn.functional.linear(input, self.weight, self.bias)


def my_linear_shapes(shapes_in, param_vals):
    shape = shapes_in[0]
    tp.assert_ndim(shape, min=2)
    tp.assert_known_dims(shape, -1)
    return [(*shape[:-1], param_vals.out_features)]


PipeOpMyLinear = tp.pipeop_torch("nn_my_linear", MyLinear, shapes_out=my_linear_shapes)
op = PipeOpMyLinear(out_features=2)
print(op.param_set.ids())
print(op.shapes_out([(None, 4)]))
tp.mlr_pipeops.add("nn_my_linear", PipeOpMyLinear)
print(nn("my_linear"))


class ParallelLinear(torch.nn.Module):
    def __init__(self, d_in1, d_in2, d_out1, d_out2, bias):
        super().__init__()
        self.first = torch.nn.Linear(d_in1, d_out1, bias)
        self.second = torch.nn.Linear(d_in2, d_out2, bias)

    def forward(self, input1, input2):
        return self.first(input1), self.second(input2)


class PipeOpParallelLinear(tp.PipeOpTorch):
    default_id = "nn_parallel_linear"
    module_generator = ParallelLinear
    inname = ("input1", "input2")
    outname = ("output1", "output2")

    class Params(tp.Params):
        d_out1: pydantic.PositiveInt
        d_out2: pydantic.PositiveInt
        bias: bool = True

    def _shapes_out(self, shapes_in, param_vals, task):
        for shape in shapes_in:
            tp.assert_known_dims(shape, -1)
        return [(*shapes_in["input1"][:-1], param_vals.d_out1), (*shapes_in["input2"][:-1], param_vals.d_out2)]

    def _shape_dependent_params(self, shapes_in, param_vals, task):
        return dict(param_vals, d_in1=shapes_in["input1"][-1], d_in2=shapes_in["input2"][-1])


parallel = PipeOpParallelLinear(d_out1=10, d_out2=20)
print(parallel.shapes_out([(None, 2), (None, 2)]))
tp.check_pipeop(parallel, [(None, 2), (None, 2)])

network = nn("my_linear", out_features=8) >> parallel >> nn("merge_cat") >> nn("relu") >> nn("head")
learner = tp.as_learner(po("scale") >> po("torch_ingress_num") >> network >> po("torch_model_classif", seed=1))
task = tsk("iris")
split = tp.partition(task, seed=1)
print(f"held-out accuracy: {learner.train(task, split.train).predict(task, split.test).score('classif.acc'):.3f}")
