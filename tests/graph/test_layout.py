"""What the graph knows of memory layouts and dtypes before any data flows."""

import math
import random

import pytest
import torch

import torchpipes as tp
from tests.pipeops.layers.cases import codes, example_inputs
from torchpipes import nn, po
from torchpipes.graph import weightless

SWAP, FLAT = nn("transpose", dim0=1, dim1=2), nn("view", shape=(-1, 24))
EMBEDDING = nn("embedding", num_embeddings=5, embedding_dim=2)


def floats(*sizes):
    return tp.Shape(sizes, torch.float32)


@pytest.mark.parametrize("ask", ["shapes_out", "to_module"])
@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        (SWAP >> FLAT, (None, 4, 6)),
        (SWAP >> FLAT, (2, 4, 6)),
        (SWAP >> nn("view", shape=lambda shape: (shape[0], -1)), (None, "seq", 6)),
        (nn("linear", out_features=6) >> nn("relu") >> SWAP >> nn("identity") >> FLAT, (None, 4, 3)),
        (nn("expand", size=(-1, 4, -1)) >> FLAT, (None, 1, 6)),
        (nn("narrow", dim=2, start=1, length=6) >> FLAT, (None, 4, 8)),
        (nn("lstm", hidden_size=6) >> FLAT, (None, 4, 3)),
        (nn("block", SWAP, n_blocks=3) >> FLAT, (None, 4, 6)),
        (SWAP >> nn("batch_norm1d") >> nn("contiguous") >> SWAP >> FLAT, (None, 4, 6)),
    ],
)
def test_a_view_that_cannot_work_is_refused(graph, shape, ask):
    with pytest.raises(tp.ShapeError, match=r'^view: .*not contiguous.*nn\("contiguous"\).*nn\("reshape"\)'):
        getattr(graph, ask)([shape])


@pytest.mark.parametrize(
    "graph",
    [
        SWAP >> nn("contiguous") >> FLAT,
        SWAP >> SWAP >> FLAT,
        SWAP >> nn("reshape", shape=(-1, 24)),
        SWAP >> nn("view", shape=(-1, 2, 3, 4)),
        SWAP >> nn("batch_norm1d") >> FLAT,
        SWAP >> nn("conv1d", out_channels=6, kernel_size=1) >> FLAT,
        SWAP >> nn("linear", out_features=4) >> FLAT,
    ],
)
def test_a_view_that_works_is_accepted(graph):
    assert graph.to_module([(None, 4, 6)])(torch.ones(2, 4, 6)).numel() == 48


@pytest.mark.parametrize("op", [nn("batch_norm1d"), nn("conv1d", out_channels=6, kernel_size=1)])
def test_the_layout_is_unknown_after_computing_on_a_strided_input(op):
    row = (SWAP >> op).summary([(None, 4, 6)]).to_frame().loc[op.id]
    assert (row.memory, row.contiguous, row.strides, row.offset) == ("copy", None, None, None)


@pytest.mark.parametrize(
    ("op", "is_contiguous"),
    [(nn("contiguous"), True), (nn("repeat", repeats=(1, 2, 1)), True), (nn("flatten"), None), (nn("identity"), None)],
)
def test_only_an_op_that_copies_any_strided_input_ends_an_unknown_layout(op, is_contiguous):
    table = (SWAP >> nn("batch_norm1d") >> op).summary([(None, 4, 6)]).to_frame()
    assert table.loc[op.id, "contiguous"] is is_contiguous


def test_no_weightless_pass_runs_unless_an_op_needs_it(monkeypatch):
    probed, probe = [], weightless._probe
    monkeypatch.setattr(weightless, "_probe", lambda layer, size: probed.append(layer.label) or probe(layer, size))
    (nn("linear", out_features=6) >> SWAP >> nn("relu")).to_module([(None, 4, 6)])
    assert probed == []
    (nn("relu") >> [FLAT >> nn("tanh"), nn("sigmoid")]).to_module([(None, 4, 6)])
    assert probed == ["input", "relu"]


@pytest.mark.parametrize(
    ("graph", "shapes", "cause"),
    [
        (EMBEDDING, [floats(None, 4)], "embedding: .*takes integers.*got torch.float32"),
        (nn("linear", out_features=2) >> SWAP >> EMBEDDING, [(None, 4, 3)], "embedding: .*takes integers"),
        (EMBEDDING >> EMBEDDING, [(None, 4)], "embedding_1: .*takes integers"),
        (nn("sigmoid") >> EMBEDDING, [codes(None, 4)], "embedding: .*takes integers"),
        (nn("gather", dim=1), [(None, 4), floats(None, 2)], "gather: The channel 'index' takes integers"),
        ([nn("relu"), nn("linear", out_features=2)] >> nn("gather", dim=1), [(None, 4)], "'index' takes integers"),
        (nn("scatter", dim=1), [floats(None, 4), codes(None, 2), codes(None, 2)], "input and src need one dtype"),
        (nn("one_hot", num_classes=3) >> nn("linear", out_features=2), [(None, 4)], r'takes floats.*nn\("cast"'),
        (nn("matmul"), [floats(None, 2, 4), codes(4, 2)], "factors need one dtype"),
        (nn("relu"), [tp.Shape((None, 4), torch.bool)], "got torch.bool"),
    ],
)
def test_a_wrong_dtype_is_refused(graph, shapes, cause):
    with pytest.raises(tp.ShapeError, match=cause):
        graph.to_module(shapes)


def test_numeric_features_are_not_codes():
    with pytest.raises(tp.ShapeError, match="takes integers"):
        (po("torch_ingress_num") >> EMBEDDING).shapes_out(task=tp.tsk("iris"))


@pytest.mark.parametrize(
    ("graph", "shape", "real"),
    [
        (EMBEDDING, (None, 4), codes(2, 4)),
        (EMBEDDING, tp.Shape((None, 4), torch.int32), tp.Shape((2, 4), torch.int32)),
        (nn("relu") >> nn("flatten") >> EMBEDDING, (None, 4), codes(2, 4)),
        (nn("fn", lambda x: x.long()) >> EMBEDDING, (None, 4), codes(2, 4)),
        (nn("linear", out_features=3) >> nn("fn", lambda x: x.argmax(1)) >> EMBEDDING, floats(None, 4), (2, 4)),
        (nn("sigmoid") >> nn("cast", dtype=torch.int64) >> EMBEDDING, floats(None, 4), (2, 4)),
        (nn("one_hot", num_classes=2) >> nn("cast") >> nn("linear", out_features=2), (None, 4), codes(2, 4)),
    ],
)
def test_a_dtype_that_is_right_or_not_stated_is_accepted(graph, shape, real):
    assert graph.to_module([shape])(*example_inputs([real])).dtype == torch.float32


def random_step(r, shape):
    """A tensor method that fits the shape and leaves the batch axis in place, with its arguments by name."""
    rank = len(shape)
    axis, other = r.randrange(1, rank), r.randrange(1, rank)
    start = r.randrange(shape[axis])
    merged = (-1, *shape[1:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
    steps = [
        *[("transpose", {"dim0": axis, "dim1": other}), ("view", {"shape": merged})] * 2,
        ("permute", {"dims": (0, *r.sample(range(1, rank), rank - 1))}),
        ("reshape", {"shape": merged}),
        ("flatten", {"start_dim": axis}),
        ("contiguous", {}),
        ("unsqueeze", {"dim": axis}),
        ("expand", {"size": (-1, *(2 if size == 1 else -1 for size in shape[1:]))}),
        ("repeat", {"repeats": (1, *r.choices([1, 2], k=rank - 1))}),
        ("narrow", {"dim": axis, "start": start, "length": r.randint(1, shape[axis] - start)}),
    ]
    return r.choice(steps + [("select", {"dim": axis, "index": start}), ("squeeze", {"dim": axis})] * (rank > 2))


@pytest.mark.parametrize("batch", [5, None])
def test_random_chains_have_the_layouts_of_real_tensors(batch):
    r, n_refused = random.Random(batch or 0), 0
    for _ in range(60):
        tensor, graph, expected = torch.zeros(5, 2, 3, 4), nn("identity"), []
        for _ in range(6):
            name, values = random_step(r, tensor.shape)
            try:
                result = getattr(tensor, name)(*values.values())
            except RuntimeError:
                n_refused += 1
                with pytest.raises(tp.ShapeError, match="not contiguous"):
                    (graph >> nn(name, **values)).shapes_out([(batch, 2, 3, 4)])
                continue
            memory = "view" if result.untyped_storage() is tensor.untyped_storage() else "copy"
            expected.append([memory, result.is_contiguous(), result.stride(), result.storage_offset()])
            tensor, graph = result, graph >> nn(name, **values)
        table = graph.summary([(batch, 2, 3, 4)]).to_frame()[["memory", "contiguous", "strides", "offset"]]
        assert table.to_numpy().tolist()[2:] == expected, graph
    assert n_refused >= 5


def test_axes_of_size_one_can_hide_a_layout_from_weightless_tensors():
    graph = nn("permute", dims=(0, 3, 1, 2)) >> nn("conv2d", out_channels=2, kernel_size=1)
    graph >>= nn("permute", id="back", dims=(0, 2, 3, 1)) >> nn("view", shape=(-1, 24))
    contiguous = graph.summary([(None, 3, 4, 1)]).to_frame().contiguous
    assert (contiguous["permute"], contiguous["conv2d"]) == (True, None)
    assert graph.to_module([(None, 3, 4, 1)])(torch.ones(5, 3, 4, 1)).shape == (5, 24)
