import pytest
import torch

import torchpipes as tp
from tests.data.lazy.support import assert_same_weights, learner_of, task_of, values_of
from torchpipes import nn, po
from torchpipes.training.steps.convolutions import image_methods

CONV, POOL = nn("conv2d", out_channels=4, kernel_size=3, padding=1), nn("max_pool2d", kernel_size=2)
BODIES = {
    "pooled": (CONV >> nn("relu") >> POOL >> CONV >> nn("flatten"), {"conv2d", "relu", "max_pool2d", "conv2d_1"}),
    "pooled first": (
        CONV >> POOL >> nn("relu") >> POOL >> nn("flatten"),
        {"conv2d", "max_pool2d", "relu", "max_pool2d_1"},
    ),
    "residual": (
        CONV >> nn("relu") >> [po("nop"), CONV >> nn("tanh")] >> nn("merge_sum") >> POOL >> nn("flatten"),
        {"conv2d", "conv2d_1"},
    ),
    "two users": (
        CONV >> nn("relu") >> [POOL >> nn("flatten"), nn("flatten")] >> nn("merge_cat"),
        {"conv2d"},
    ),
    "viewed": (CONV >> nn("relu") >> POOL >> nn("view", shape=(-1, 24)), set()),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", BODIES)
def test_the_fast_step_on_images_equals_the_plain_one(name, channels):
    (body, changed), task = BODIES[name], task_of(values_of(24, channels, 4, 6))
    fast, plain = (
        learner_of(body=body, step=step, optimizer="sgd", opt__lr=0.1).train(task) for step in ("auto", "plain")
    )
    assert_same_weights(fast, plain)
    methods = image_methods(fast.network)
    assert {id for id, layer in fast.network.named_children() if layer in methods} == changed
    assert all(weight.is_contiguous() for weight in fast.network.parameters())


def test_a_hook_sees_the_values_of_the_plain_step():
    lowest = []

    def watch(ctx):
        if ctx.global_step == 2:
            ctx.network.relu.register_forward_hook(lambda layer, inputs, output: lowest.append(output.view(-1).min()))

    callback = tp.torch_callback("watch", on_batch_begin=watch)
    learner_of(body=BODIES["pooled"][0], callbacks=callback).train(task_of(values_of(24, 1, 4, 6)))
    assert torch.stack(lowest).tolist() == [0] * 5
