import pytest
import torch

import torchpipes as tp
from torchpipes import nn, po

ROWS = [(None, 4)]
LINEAR = nn("linear", out_features=4)
EMBEDDING = nn("embedding", num_embeddings=5, embedding_dim=2)


class Scaled(torch.nn.Module):
    def __init__(self, gain, inner):
        super().__init__()
        self.gain, self.inner = gain, inner

    def forward(self, x):
        return self.inner(x) * self.gain


def train(body):
    graph = po("torch_ingress_num") >> LINEAR >> body >> nn("head")
    graph >>= po("torch_loss", "cross_entropy") >> po("torch_optimizer", "adam")
    return tp.as_learner(graph >> po("torch_model_classif", epochs=1, batch_size=50)).train(tp.tsk("iris"))


def test_later_edits_to_a_tensor_or_module_do_not_reach_a_graph():
    gain, inner, x = torch.ones(4), torch.nn.Linear(4, 4), torch.randn(2, 4)
    expected, op = inner(x), nn("module", Scaled, gain=gain, inner=inner)
    graph = op >> nn("identity")
    for tensor in (gain, inner.weight.data, op.param_set["gain"]):
        tensor.zero_()
    assert torch.equal(graph.to_module(ROWS)(x), expected)


def test_a_weight_that_the_network_does_not_own_is_refused():
    outside, gain = torch.nn.Linear(4, 4), torch.ones(4, requires_grad=True)
    for function in (lambda x: outside(x), lambda x: x * gain):
        with pytest.raises(tp.GraphError, match=r"fn uses a trainable tensor.*nn\(\"module\""):
            train(nn("fn", function))


def test_frozen_and_passing_tensors_are_not_weights():
    frozen = torch.nn.Linear(4, 4).requires_grad_(False)
    learner = train(nn("fn", lambda x: frozen(x) + torch.ones(4, requires_grad=True)))
    assert len(list(learner.network.parameters())) == 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_weights_are_built_in_the_dtype_of_their_input(dtype):
    body, x = nn("conv1d", out_channels=2, kernel_size=1) >> nn("flatten") >> LINEAR, torch.ones(2, 3, 4)
    assert (nn("cast", dtype=dtype) >> body).to_module([(None, 3, 4)])(x).dtype == dtype
    assert body.to_module([tp.Shape((None, 3, 4), dtype)])(x.to(dtype)).dtype == dtype


def test_training_says_that_it_is_in_float32():
    with pytest.raises(tp.TrainingError, match=r"head fails on torch\.float64.*Training is in float32"):
        train(nn("cast", dtype=torch.float64))


@pytest.mark.parametrize(
    "graph",
    [nn("sigmoid") >> EMBEDDING, nn("fn", lambda x: x.float()) >> EMBEDDING, nn("fn", lambda x: x.long()) >> LINEAR],
)
def test_a_dtype_that_an_op_determines_is_checked(graph):
    with pytest.raises(tp.ShapeError, match=r"takes (integers|floats)"):
        graph.shapes_out(ROWS)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: nn("fn", lambda x, y: x + y).shapes_out(ROWS), r"y must be set.*for several, use nn\(\"module\""),
        (lambda: type("Mine", (tp.PipeOpTorch,), {"shapes_out": print}), "Mine overrides shapes_out.*_shapes_out"),
        (
            lambda: (LINEAR >> nn("fn", torch.exp, shapes_out=lambda: {}["width"])).shapes_out(ROWS),
            r"(?s)fn: KeyError in the shape rule.*-> linear \(None, 4\)",
        ),
        (lambda: tp.mlr_pipeops.add("nn_mine", Scaled), "pipeop_torch"),
        (lambda: nn("linear", in_features=3), "Input sizes are inferred"),
        (lambda: nn("conv1d", in_channels=3), "Input sizes are inferred"),
        (lambda: LINEAR.to_module(torch.ones(9, 4)), r"got a Tensor of the shape \(9, 4\)"),
        (lambda: LINEAR.to_module([torch.ones(9, 4)]), r"got a Tensor of the shape \(9, 4\)"),
        (lambda: po(tp.t_opt("adam")), "Expected a key of the pipeops"),
    ],
)
def test_messages_name_the_fix(mistake, cause):
    with pytest.raises(tp.Error, match=cause):
        mistake()


def test_any_op_has_shapes_and_a_picture(tmp_path):
    assert po("nop").shapes_out(ROWS) == {"output": (None, 4)}
    LINEAR.plot(ROWS, path=tmp_path / "op.svg")
    assert "<svg" in (tmp_path / "op.svg").read_text()
