import torch

from torchpipes.tape.masks import Masks
from torchpipes.tape.program import Program, SplitNetwork


def assert_replays_autograd(network, x):
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3).grad = torch.zeros_like(weight)
    split = SplitNetwork(network)
    assert not split.has_front
    program = Program([split], [x], [Masks()])
    expected = network(x)
    torch.testing.assert_close(program.run_forward([x]), expected, atol=1e-4, rtol=1e-4)
    program.output_grad.normal_()
    for call in program.backward:
        call()
    found = [*program.input_grads.values(), *(weight.grad for weight in network.parameters())]
    leaves = [*[x] * x.requires_grad, *network.parameters()]
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, program.output_grad), atol=1e-3, rtol=1e-4)
