"""Short graphs, and custom ops in both forms."""

import pydantic
import torch

import torchpipes as tp
from torchpipes import nn, po


def linear(width, **kwargs):
    return nn("linear", out_features=width, **kwargs)


def residual(width):
    return [po("nop"), linear(width) >> nn("relu")] >> nn("merge_sum")


def classifier(body, **settings):
    model = po("torch_model_classif", **{"epochs": 1, "batch_size": 50, "seed": 1, **settings})
    return tp.as_learner(po("torch_ingress_num") >> body >> nn("head") >> model)


def n_weights(module):
    return sum(weight.numel() for weight in module.parameters())


def same_shape(shapes_in):
    return [shapes_in[0]]


class MyLinear(torch.nn.Module):
    """A linear map."""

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


MadeLinear = tp.pipeop_torch("nn_my_linear", MyLinear, shapes_out=my_linear_shapes)


class WrittenLinear(tp.PipeOpTorch):
    default_id = "nn_my_linear"

    class Params(tp.Params):
        out_features: pydantic.PositiveInt

    def _shapes_out(self, shapes_in, param_vals, task):
        return my_linear_shapes(shapes_in, param_vals)

    def _make_module(self, shapes_in, param_vals, task):
        return MyLinear(shapes_in, param_vals.out_features)


class ParallelLinear(torch.nn.Module):
    def __init__(self, d_in1, d_in2, d_out1, d_out2, bias):
        super().__init__()
        self.first = torch.nn.Linear(d_in1, d_out1, bias)
        self.second = torch.nn.Linear(d_in2, d_out2, bias)

    def forward(self, input1, input2):
        return self.first(input1), self.second(input2)


class ParallelByName(ParallelLinear):
    def __init__(self, shapes_in, d_out1: pydantic.PositiveInt, d_out2: pydantic.PositiveInt, bias: bool = True):
        super().__init__(shapes_in["input1"][-1], shapes_in["input2"][-1], d_out1, d_out2, bias)

    def forward(self, input1, input2):
        return {"output2": self.second(input2), "output1": self.first(input1)}


MadeParallel = tp.pipeop_torch(
    "nn_parallel_linear",
    ParallelByName,
    shapes_out=lambda shapes_in, param_vals: {
        "output2": (*shapes_in["input2"][:-1], param_vals.d_out2),
        "output1": (*shapes_in["input1"][:-1], param_vals["d_out1"]),
    },
    out_channels=2,
)


class WrittenParallel(tp.PipeOpTorch):
    default_id = "nn_parallel_linear"
    module_generator = ParallelLinear
    inname = ("input1", "input2")
    outname = ("output1", "output2")

    class Params(tp.Params):
        d_out1: pydantic.PositiveInt
        d_out2: pydantic.PositiveInt
        bias: bool = True

    def _shapes_out(self, shapes_in, param_vals, task):
        first, second = shapes_in
        return [(*first[:-1], param_vals.d_out1), (*second[:-1], param_vals.d_out2)]

    def _shape_dependent_params(self, shapes_in, param_vals, task):
        return dict(param_vals, d_in1=shapes_in["input1"][-1], d_in2=shapes_in["input2"][-1])
