import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from tests.pipeops.layers.cases import codes, example_inputs
from torchpipes import nn, po

SEQUENCES = ("batch", "seq", 4)


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (torch.exp, SEQUENCES, SEQUENCES),
        (lambda x: x.sum(), SEQUENCES, ()),
        (lambda x: x.transpose(0, 1), SEQUENCES, ("seq", "batch", 4)),
        (lambda x: x[:, 2:], SEQUENCES, ("batch", "seq - 2", 4)),
        (lambda x: x[:, ::2], SEQUENCES, ("batch", "(seq + 1) // 2", 4)),
        (lambda x: x.flatten(1), SEQUENCES, ("batch", "4*seq")),
        (lambda x: x.flatten(0, 1), SEQUENCES, ("batch*seq", 4)),
        (lambda x: x @ x.mT, SEQUENCES, ("batch", "seq", "seq")),
        (lambda x: (x @ x.mT).flatten(1), SEQUENCES, ("batch", None)),
        (lambda x: x[:, :3], SEQUENCES, ("batch", 3, 4)),
        (lambda x: x[:, :100], SEQUENCES, ("batch", 100, 4)),
        (lambda x: x[:, 13:], SEQUENCES, ("batch", "seq - 13", 4)),
        (lambda x: x[:, 20:], SEQUENCES, ("batch", "seq - 20", 4)),
        (lambda x: x[:, -24:], SEQUENCES, ("batch", 24, 4)),
        (lambda x: x[:, :24], SEQUENCES, ("batch", 24, 4)),
        (lambda x: x[:, :1000], SEQUENCES, ("batch", None, 4)),
        (lambda x: x[:, -512:], SEQUENCES, ("batch", 512, 4)),
        (lambda x: x.unflatten(1, (-1, 4)), SEQUENCES, ("batch", "seq // 4", 4, 4)),
        (lambda x: x.unflatten(1, (-1, 7)), SEQUENCES, ("batch", "seq // 7", 7, 4)),
        (lambda x: x.unfold(1, 20, 1), SEQUENCES, ("batch", "seq - 19", 4, 20)),
        (lambda x: F.max_pool2d(x, 3, 2), (None, 3, "h", "w"), (None, 3, "(h + 1) // 2 - 1", "(w + 1) // 2 - 1")),
        (lambda x: F.one_hot(x, 5), (None, "seq"), (None, "seq", 5)),
        (lambda x: x if x.sum() > 0 else -x, SEQUENCES, SEQUENCES),
        (lambda x: x * x.max().item(), SEQUENCES, SEQUENCES),
        (lambda x: torch.from_numpy(x.numpy().copy()), SEQUENCES, SEQUENCES),
        (lambda x: x[x > 0], (None, 4), (None,)),
        (lambda x: x[x > 0], (30, 4), (None,)),
        (lambda x: x[:, :1] + torch.ones(3), (None, 4), (None, 3)),
    ],
)
def test_traced_shapes_keep_names_and_relations(function, shape, expected):
    assert nn("fn", function).shapes_out([shape]) == {"output": expected}


def test_a_traced_relation_decides_a_residual():
    def residual(function):
        return ([po("nop"), nn("fn", function)] >> nn("merge_sum")).shapes_out([(None, None, 4)])

    assert residual(lambda x: F.pad(x[:, 1:], (0, 0, 1, 0))) == {"merge_sum.output": (None, None, 4)}
    with pytest.raises(tp.ShapeError, match="axis 1 must be equal"):
        residual(lambda x: x[:, 1:])


class TwoWays(torch.nn.Module):
    def forward(self, left, right):
        return torch.cat([left, right], 1), left @ right.mT


class Added(torch.nn.Module):
    def forward(self, left, right):
        return left + right


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = torch.nn.Embedding(9, 4), torch.nn.LSTM(4, 3, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, 1:]


class PerPosition(torch.nn.Module):
    def __init__(self, shapes_in):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(shapes_in[0][1], 1))

    def forward(self, x):
        return x * self.weight


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = float(torch.rand(()))

    def forward(self, x):
        return x * self.gain + torch.randn_like(x)


def test_several_inputs_and_outputs():
    op = tp.pipeop_torch("two_ways", TwoWays, out_channels=["joined", "scores"])()
    shapes = op.shapes_out({"left": (None, "n", 4), "right": (None, "m", 4)})
    assert shapes == {"joined": (None, "m + n", 4), "scores": (None, "n", "m")}


def test_unknowns_that_must_be_equal_move_together():
    assert nn("module", Added).shapes_out([(None, "n"), (None, "m")]) == {"output": (None, "n")}


@pytest.mark.parametrize("shape", [(None, "seq"), codes(None, "seq")])
def test_codes_into_a_recurrent_layer(shape):
    assert nn("module", Reader).shapes_out([shape]) == {"output": (None, "seq - 1", 3)}


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda x: x.argmax(1), None, torch.int64),
        (lambda x: x.float(), None, torch.float32),
        (lambda x: x * 2, None, None),
        (torch.exp, None, None),
        (torch.exp, torch.float64, torch.float64),
    ],
)
def test_the_dtype_is_traced_where_it_is_determined(function, given, expected):
    assert nn("fn", function).shapes_out([tp.Shape((None, 4), given)])["output"].dtype == expected


class Positions(torch.nn.Module):
    def __init__(self, max_len):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(max_len, 4))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


@pytest.mark.parametrize("max_len", [512, 64, 16, 12, 8, 5])
def test_a_module_with_a_largest_size(max_len):
    assert nn("module", Positions, max_len=max_len).shapes_out([SEQUENCES]) == {"output": SEQUENCES}


def test_a_traced_view_has_its_layout_checked():
    swap, view = nn("transpose", dim0=1, dim1=2), nn("fn", lambda x: x.view(-1, 12))
    with pytest.raises(tp.ShapeError, match="fn: The input is not contiguous"):
        (swap >> view).shapes_out([(None, 3, 4)])
    assert (swap >> nn("contiguous") >> view).shapes_out([(None, 3, 4)]) == {"fn.output": (None, 12)}


@pytest.mark.parametrize("name", ["meta", "metadata"])
def test_a_typo_does_not_lead_to_real_tensors(name):
    devices = set()
    with pytest.raises(tp.ShapeError, match="AttributeError"):
        nn("fn", lambda x: devices.add(x.device.type) or getattr(x, name)).shapes_out([(None, 4)])
    assert devices == {"meta"}


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (nn("module", PerPosition), "needs a size that is unknown"),
        (nn("fn", lambda x: x.view(-1, 48)[:, :, 0]), "fails on this input: IndexError.*tried as 12, 48"),
        (nn("fn", lambda x: x.view(len(x), 48)), "fails when an unknown size changes: it runs at 12"),
        (nn("fn", lambda x: (x, x)), "must return one tensor.*got a tuple of 2. Pick one"),
        (nn("module", torch.nn.LazyConv1d, out_channels=2, kernel_size=1), "fails when an unknown size changes"),
    ],
)
def test_refusals(op, cause):
    with pytest.raises(tp.ShapeError, match=f"{op.id}: .*{cause}"):
        op.shapes_out([SEQUENCES])


def test_a_lazy_module_is_counted_and_built_with_its_weights():
    op = nn("module", torch.nn.LazyLinear, out_features=3)
    assert op.shapes_out([SEQUENCES]) == {"output": ("batch", "seq", 3)}
    assert op.summary([SEQUENCES]).n_params == 15
    assert op.to_module([SEQUENCES])(torch.ones(2, 5, 4)).shape == (2, 5, 3)


def test_a_lazy_module_may_be_given_as_an_object():
    given = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d(), torch.nn.Linear(3, 2))
    op = nn("module", given)
    assert op.shapes_out([(None, 4)]) == {"output": (None, 2)}
    for width in (4, 6):
        assert op.to_module([(None, width)])(torch.ones(5, width)).shape == (5, 2)
    assert given[0].has_uninitialized_params()


def test_looking_leaves_the_random_state_alone():
    graph = nn("module", Noisy) >> nn("linear", out_features=2) >> nn("fn", lambda x: x if x.sum() > 0 else -x)
    before = torch.get_rng_state()
    assert graph.shapes_out([SEQUENCES]) == {"fn.output": ("batch", "seq", 2)}
    assert graph.summary([SEQUENCES]).n_params == 10
    graph.plot([SEQUENCES])
    assert torch.equal(torch.get_rng_state(), before)


def test_tracing_allocates_no_weights():
    op = nn("module", torch.nn.Linear, out_features=10**7)
    assert op.shapes_out([(None, 10**7)]) == {"output": (None, 10**7)}


IMAGES = (None, 4, "h", "w")


@pytest.mark.parametrize(
    ("module", "values", "shapes", "expected"),
    [
        (torch.nn.Linear, {"out_features": 2}, [SEQUENCES], ("batch", "seq", 2)),
        (torch.nn.Bilinear, {"out_features": 2}, [(None, 3), (None, 5)], (None, 2)),
        (torch.nn.Conv2d, {"out_channels": 2, "kernel_size": 3}, [IMAGES], (None, 2, "h - 2", "w - 2")),
        (torch.nn.InstanceNorm2d, {"affine": True}, [IMAGES], IMAGES),
        (torch.nn.GroupNorm, {"num_groups": 2}, [IMAGES], IMAGES),
        (torch.nn.LayerNorm, {}, [SEQUENCES], SEQUENCES),
        (torch.nn.Dropout2d, {"p": 0.1}, [IMAGES], IMAGES),
        (torch.nn.Hardswish, {}, [IMAGES], IMAGES),
        (torch.nn.PixelShuffle, {"upscale_factor": 2}, [IMAGES], (None, 1, "2*h", "2*w")),
        (torch.nn.Upsample, {"scale_factor": 2}, [IMAGES], (None, 4, "2*h", "2*w")),
        (torch.nn.ReflectionPad2d, {"padding": 1}, [IMAGES], (None, 4, "h + 2", "w + 2")),
        (torch.nn.AdaptiveMaxPool2d, {"output_size": 2}, [IMAGES], (None, 4, 2, 2)),
        (torch.nn.Unflatten, {"dim": -1, "unflattened_size": (2, 2)}, [SEQUENCES], ("batch", "seq", 2, 2)),
        (torch.nn.CosineSimilarity, {}, [(None, 4), (None, 4)], (None,)),
        (torch.nn.EmbeddingBag, {"num_embeddings": 5, "embedding_dim": 3}, [codes(None, "seq")], (None, 3)),
        (torch.nn.GRUCell, {"hidden_size": 3}, [(None, 4)], (None, 3)),
        (torch.nn.RNN, {"hidden_size": 3, "nonlinearity": "relu"}, [SEQUENCES], ("batch", "seq", 3)),
        (torch.nn.LSTM, {"hidden_size": 3, "bidirectional": True}, [SEQUENCES], ("batch", "seq", 6)),
        (torch.nn.MultiheadAttention, {"num_heads": 2}, [SEQUENCES] * 3, SEQUENCES),
        (torch.nn.TransformerDecoderLayer, {"nhead": 2, "dim_feedforward": 3}, [SEQUENCES, ("batch", 5, 4)], SEQUENCES),
    ],
)
def test_torch_classes_in_one_line(module, values, shapes, expected):
    op = nn("module", module, **values)
    assert op.shapes_out(shapes) == {"output": expected}
    network, inputs = op.to_module(shapes).eval(), example_inputs(shapes)
    assert type(network.module) is module
    torch.testing.assert_close(network(*inputs)[:1], network(*(x[:1] for x in inputs)))  # rows do not mix


def test_each_network_gets_its_own_copy_of_a_module_that_exists():
    given = torch.nn.Linear(4, 2)
    weight, op = given.weight.detach().clone(), nn("module", given)
    for module in (given, op.to_module([(None, 4)]).module):
        torch.nn.init.zeros_(module.weight)
    assert torch.equal(op.to_module([(None, 4)]).module.weight, weight)


def test_a_function_has_parameters_and_may_have_a_rule():
    def first(x, count: int = 1):
        return x[:, :count]

    op = nn("fn", first, shapes_out=lambda shapes_in, param_vals: [(shapes_in[0][0], param_vals.count)], count=3)
    assert op.param_set.ids() == ["count"]
    assert op.shapes_out([(None, None)]) == {"output": (None, 3)}


def test_a_module_is_not_a_function():
    with pytest.raises(tp.ParamError, match=r'use nn\("module"'):
        nn("fn", torch.nn.ReLU).shapes_out([SEQUENCES])
