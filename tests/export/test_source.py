import functools
import math
import types
from collections import OrderedDict
from math import sqrt

import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from tests.graph.support import residual
from tests.pipeops.layers.cases import CASES, example_inputs, tensors_of
from tests.support import run_code
from torchpipes import nn

SCALE = 1.5


def squashed(x, floor=-SCALE):
    return F.softsign(x).clamp(min=floor) * math.pi / sqrt(SCALE)


def flipped_if_negative(x):
    return -x if x.sum() < 0 else x


class Helped(torch.nn.Module):
    offset = 2

    def __init__(self, shapes_in):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(shapes_in[0][-1]))
        self.frozen = torch.nn.Parameter(torch.randn(()), requires_grad=False)
        self.register_buffer("saved", torch.randn(4))
        self.register_buffer("unsaved", torch.arange(4), persistent=False)
        self.absent, self.unused = None, object()

    @property
    def doubled(self):
        return 2 * self.weight

    @staticmethod
    def halved(x):
        return x / 2

    def forward(self, x):
        return self.halved(squashed(x * self.doubled)) + self.saved + self.unsaved + self.frozen + self.offset


class Moody(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x[..., :4]


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        self.gains = torch.nn.ParameterList(torch.randn(4) for _ in range(2))
        self.named = torch.nn.Sequential(OrderedDict(first=torch.nn.Linear(4, 4), second=torch.nn.Tanh()))
        self.again = self.steps[0]

    def forward(self, x):
        for step, gain in zip(self.steps, self.gains, strict=True):
            x = gain * step(x) if x.sum() > 0 else step(-x)
        return self.again(self.named(x))


class Named(torch.nn.Module):
    def forward(self, x):
        return {"high": x.amax(1), "low": x.amin(1)}


class Derived(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return super().forward(x).tanh()


class Grandchild(Derived):
    def forward(self, x):
        return super().forward(x) + 1


class WithSettings(torch.nn.Module):
    """Holds an object that has no literal, so it is traced."""

    def __init__(self):
        super().__init__()
        self.settings = types.SimpleNamespace(gain=3.0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())

    def forward(self, x):
        return self.layers[0](x)[:, 1:] * self.settings.gain * torch.tensor([1.0, 2.0, 3.0])


def with_local_default(gain):
    class Local(torch.nn.Module):
        def forward(self, x, gain=gain):
            return x * gain

    return Local


def without_source(body):
    scope = {"torch": torch}
    exec(f"class Typed(torch.nn.Module):\n    def forward(self, x):\n        return {body}", scope)
    return scope["Typed"]


def custom_graphs():
    modules = (Helped, Moody, Branching, Derived, Grandchild, WithSettings, with_local_default(2.0))
    constant = torch.arange(4.0)
    return {
        **{module.__name__: tp.pipeop_torch("custom", module)() for module in modules},
        "dict outputs": tp.pipeop_torch("custom", Named, out_channels=["low", "high"])(),
        "no source": nn("module", without_source("x + torch.randn_like(x) if self.training else x.clamp(max=1e999)")),
        "lambda": nn("fn", lambda x: x[:, ::2].exp()),
        "partial": nn("fn", functools.partial(torch.clamp, min=0.5)),
        "function with a tensor": nn("fn", lambda x: x * constant),
        "function with a branch": nn("fn", flipped_if_negative),
        "lambda as an activation": nn("unsqueeze", dim=1)
        >> nn("transformer_encoder_layer", nhead=2, dim_feedforward=3, activation=lambda x: x.sin()),
        "nested blocks": nn("block", nn("block", residual(4), id="inner", n_blocks=2), n_blocks=2),
        "ids of a dict's methods": nn("block", nn("linear", id="keys", out_features=4), n_blocks=1),
        "ids of fx's globals": nn("linear", id="torch", out_features=4) >> nn("fn", torch.exp, id="input"),
        "parametrized": nn("module", torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 2))),
        "two widths of one class": nn("tokenizer_num", d_token=2) >> nn("flatten") >> nn("tokenizer_num", d_token=3),
    }


CUSTOM = custom_graphs()
NAMES = [*(f"{case.key} {number}" for number, case in enumerate(CASES)), *CUSTOM, "double"]

RUNNER = """
import pathlib, sys, traceback
sys.modules["torchpipes"] = None
import torch

folder, results = pathlib.Path(sys.argv[1]), {}
for name, (text, weights, inputs) in torch.load(folder / "jobs.pt").items():
    try:
        exec(text, scope := {"__name__": "network"})
        network, results[name] = scope["Network"](), []
        network.load_state_dict(weights)
        for training in (False, True):
            torch.manual_seed(1)
            results[name].append(network.train(training)(*inputs))
    except Exception:
        results[name] = text + traceback.format_exc()
torch.save(results, folder / "results.pt")
"""


@pytest.fixture(scope="module")
def networks():
    made = [(case.network(), example_inputs(case.shapes)) for case in CASES]
    made += [(graph.to_module([(None, 4)]), example_inputs([(None, 4)])) for graph in CUSTOM.values()]
    made += [(residual(4).to_module([(None, 4)]).double(), [torch.ones(2, 4).double()])]
    return dict(zip(NAMES, made, strict=True))


@pytest.fixture(scope="module")
def results_without_torchpipes(networks, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("source"), {}
    for name, (network, inputs) in networks.items():
        try:
            text = tp.to_source(network)
        except tp.GraphError as error:  # fails this network's test alone
            text = f"raise Exception({str(error)!r})"
        jobs[name] = (text, network.state_dict(), inputs)
    torch.save(jobs, folder / "jobs.pt")
    run_code(RUNNER, folder, cwd=folder)
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("name", NAMES)
def test_source_gives_the_same_outputs_in_both_modes(name, networks, results_without_torchpipes):
    (network, inputs), results = networks[name], results_without_torchpipes[name]
    assert not isinstance(results, str), results
    for training, result in zip((False, True), results, strict=True):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            expected = network.train(training)(*inputs)
        torch.testing.assert_close(tensors_of(result), tensors_of(expected))
        assert not isinstance(expected, dict) or list(result) == list(expected)


def test_source_reads_as_if_written_by_hand():
    graph = nn("block", residual(4), n_blocks=1) >> nn("fn", lambda x: x[..., 1:]) >> nn("split", (1, 2))
    text = tp.to_source(graph.to_module([(None, 4)]))
    assert "'linear': torch.nn.Linear(in_features=4, out_features=4)," in text
    assert "self.block[0].linear(input)" in text
    assert "[..., 1:]" in text
    assert "split[1]" in text
    assert not any(noise in text for noise in ("torchpipes", "= None", "getattr", "slice(", "output_of"))


def test_a_class_without_state_has_no_constructor():
    text = tp.to_source(nn("module", Moody).to_module([(None, 4)]))
    assert "class Moody(torch.nn.Module):\n    def forward(self, x):" in text


def test_writing_changes_neither_the_network_nor_the_random_state():
    network = (nn("module", WithSettings) >> nn("dropout")).to_module([(None, 4)]).eval()
    before = [(set(vars(module)), module.training) for module in network.modules()], torch.get_rng_state().tolist()
    tp.to_source(network)
    after = [(set(vars(module)), module.training) for module in network.modules()], torch.get_rng_state().tolist()
    assert after == before


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (without_source("x if x.sum() > 0 else -x"), "Typed: the source of forward is not available.*cannot be traced"),
        (without_source("x + torch.randn(4)"), "random numbers into constants"),
        (lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(4, 2)), "module has a forward hook"),
        (lambda: torch.nn.LazyLinear(2), "run the network once"),
    ],
)
def test_what_cannot_be_written_is_refused(module, cause):
    network = nn("module", module).to_module([(None, 4)])
    with pytest.raises(tp.GraphError, match=cause):
        tp.to_source(network)


def test_a_graph_is_not_a_network():
    with pytest.raises(tp.GraphError, match=r"graph\.to_module"):
        tp.to_source(nn("relu"))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -SCALE * grad


class Reversed(torch.nn.Module):
    def forward(self, x):
        return Reversal.apply(x)


def written_copy(network):
    namespace = {}
    exec(tp.to_source(network), namespace)
    return namespace["Network"]()


def reverse(x):
    return Reversal.apply(x)


@pytest.mark.parametrize("op", [nn("module", Reversed), nn("fn", reverse), nn("fn", Reversal.apply)])
def test_an_autograd_function_keeps_its_backward(op):
    x = torch.ones(2, 4, requires_grad=True)
    written_copy(op.to_module([(None, 4)]))(x).sum().backward()
    assert torch.equal(x.grad, torch.full((2, 4), -SCALE))


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda x: Reversal.apply(x), "backward of Reversal"), (lambda x: x * torch.no_grad()(torch.exp)(x), "no_grad")],
)
def test_tracing_drops_no_rule_for_gradients(function, cause):
    with pytest.raises(tp.GraphError, match=f"{cause} would be lost"):
        tp.to_source(nn("fn", function).to_module([(None, 4)]))


def test_custom_weights_are_zeros_until_they_are_loaded():
    network = nn("module", Helped).to_module([(None, 4)])
    source = tp.to_source(network)
    assert "call load_state_dict" in source
    assert "empty" not in source
    assert not any(tensor.any() for tensor in written_copy(network).state_dict().values())
