"""Worked examples of shapes, of refusals with their causes, and of whole networks."""

import pandas as pd
import pytest
import torch

import torchpipes as tp
from tests.pipeops.layers.cases import example_inputs
from torchpipes import nn, po

N = None


def classes(count):
    labels = [f"class{number % count}" for number in range(2 * count)]
    return tp.as_task_classif(pd.DataFrame({"x": range(2 * count), "y": pd.Categorical(labels)}), target="y")


def dense_block(count, **values):
    return nn("block", nn("linear", out_features=10) >> nn("relu"), n_blocks=count, **values)


HALVING = {"kernel_size": 2, "stride": 2, "padding": 1, "ceil_mode": True}
FT = {"attention_n_heads": 2, "ffn_d_hidden_multiplier": 2}
MASKS = {"src_mask": True, "src_key_padding_mask": True}
BY_HEAD = {"need_weights": True, "avg_weights": False}
KERNEL = {"out_channels": 4, "kernel_size": 3}

ACCEPTED = [
    (nn("linear", out_features=10), [(N, N, 1)], [(N, N, 10)]),
    (nn("head"), [(N, 4)], [(N, N)]),
    (nn("glu", dim=-2), [(N, 6, 8)], [(N, 3, 8)]),
    (nn("conv1d", **KERNEL), [("batch", 2, "seq")], [("batch", 4, "seq - 2")]),
    (nn("conv_transpose2d", **KERNEL, stride=2), [(2, 3, 8, 9)], [(2, 4, 17, 19)]),
    (nn("max_pool1d", **HALVING), [(2, 2, 5)], [(2, 2, 3)]),
    (nn("avg_pool2d", **HALVING), [(2, 2, 5, 5)], [(2, 2, 3, 3)]),
    (nn("layer_norm", dims=2), [(N, 7, 16)], [(N, 7, 16)]),
    (nn("flatten", start_dim=1, end_dim=2), [(2, 4, 6, 8)], [(2, 24, 8)]),
    (nn("unsqueeze", dim=1), [(2, 4, 6)], [(2, 1, 4, 6)]),
    (nn("squeeze", dim=[-1, -3]), [(N, 1, 5, 1)], [(N, 5)]),
    (nn("squeeze", dim=2), [(N, 5, N)], [(N, 5, N)]),
    (nn("squeeze"), [(1, 1, N)], [(1, N)]),
    (nn("reshape", shape=[-1, 2, 2]), [(N, 4)], [(N, 2, 2)]),
    (nn("reshape", shape=[2, -1]), [(32, 4, 6)], [(2, 384)]),
    (nn("reshape", shape=[-1, 24]), [("n", 4, 6)], [("n", 24)]),
    (nn("split", split_size_or_sections=[1, 3]), [(N, 4)], [(N, 1), (N, 3)]),
    (nn("merge_sum", innum=2), [(N, 1), (N, 6)], [(N, 6)]),
    (nn("merge_sum", innum=2), [(N, N, 4), (N, 3, 4)], [(N, 3, 4)]),
    (nn("merge_prod", innum=2), [(N, 6), (N, 1)], [(N, 6)]),
    (nn("merge_cat", dim=1), [(N, N, 6), (N, 4, 6)], [(N, N, 6)]),
    (nn("tokenizer_categ", d_token=5, cardinalities=[2, 3]), [(N, 2)], [(N, 2, 5)]),
    (nn("ft_transformer_block", **FT, is_first_layer=True, query_idx=[0, 1]), [(2, 5, 8)], [(2, 2, 8)]),
    (nn("multihead_attention", num_heads=2, **BY_HEAD), [(N, 5, 4)], [(N, 5, 4), (N, 2, 5, 5)]),
    (nn("transformer_encoder_layer", nhead=2), [(N, N, 4)], [(N, N, 4)]),
    (nn("transformer_encoder_layer", nhead=2, **MASKS), [(N, 5, 4), (5, 5), (N, 5)], [(N, 5, 4)]),
    (nn("transformer_encoder_layer", nhead=2, **MASKS), [(N, N, 4), (N, N), (N, N)], [(N, N, 4)]),
    (dense_block(2), [(2, 4)], [(2, 10)]),
    (dense_block(0), [(N, 4)], [(N, 4)]),
]  # fmt: skip

REFUSED = [
    (nn("head"), [(N, N)], "input features .* must be known"),
    (nn("head"), [(N, 3, 4)], r'Put nn\("flatten"\)'),
    (nn("reglu"), [(N, 11)], "must be even, got 11"),
    (nn("softmax", dim=8), [(2, 4)], "Axis 8 is out of range"),
    (nn("conv2d", **KERNEL), [(3, 17, 19)], "must have 4 axes"),
    (nn("conv2d", **KERNEL), [(N, N, 17, 19)], "input channels .* must be known"),
    (nn("conv1d", **KERNEL, groups=2), [(N, 3, N)], r"\(3\) must be a multiple of groups=2"),
    (nn("conv1d", **KERNEL, padding="same", stride=2), [(N, 3, N)], "needs stride=1"),
    (nn("conv1d", **KERNEL), [(N, 3, 2)], "too small"),
    (nn("max_pool2d", kernel_size=2), [(N, 28, 28)], "must have 4 axes"),
    (nn("batch_norm2d"), [(N, N, 17, 19)], "channels .* must be known"),
    (nn("lstm", hidden_size=2), [(N, 5, N)], "input features .* must be known"),
    (nn("reshape", shape=[-1, 25]), [(N, 4, 6)], "must divide evenly"),
    (nn("merge_sum", innum=2), [(N, 3), (N, 3, 4)], "same number of axes"),
    (nn("merge_cat", dim=1), [(N, 4, 1), (N, 4, 6)], "axis 2 must be equal"),
    (nn("tokenizer_categ", d_token=5), [(N, 9)], "Pass task=, or set cardinalities"),
    (nn("multihead_attention", num_heads=2), [(N, 5, 5)], "multiple of num_heads=2"),
    (nn("multihead_attention", num_heads=2, mode="cross"), [(N, 5, 4), (N, 7, N)], "features .* must be known"),
    (nn("transformer_encoder_layer", nhead=2, src_mask=True), [(3, 5, 4), (5, 3)], "sizes of src_mask"),
    (nn("einsum", equation="bi,bi"), [(N, 3)], "2 operands, but the op has 1"),
    (nn("einsum", equation="bii"), [(N, 3, 1)], "sizes of 'i' in 'bii'"),
]


@pytest.mark.parametrize(("op", "shapes", "expected"), ACCEPTED, ids=[op.id for op, *_ in ACCEPTED])
def test_accepted(op, shapes, expected):
    assert list(op.shapes_out(shapes).values()) == expected


@pytest.mark.parametrize(("op", "shapes", "cause"), REFUSED, ids=[op.id for op, *_ in REFUSED])
def test_refused(op, shapes, cause):
    with pytest.raises(tp.ShapeError, match=f"^{op.id}: .*{cause}"):
        op.shapes_out(shapes)


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        ("reshape", {"shape": [None, 6]}, "shape"),
        ("relu", {"inplace": True}, "inplace"),
        ("einsum", {"equation": "a1->a"}, "write letters"),
        ("einsum", {"equation": "ab->c"}, "the output's 'c'"),
        ("lstm", {"hidden_size": 2, "dropout": 0.1}, "between stacked layers"),
        ("hardtanh", {"min_val": 2}, "min_val must be below max_val"),
        ("rrelu", {"lower": 0.9}, "lower must not be above upper"),
        ("max_pool1d", {"kernel_size": (2, 2)}, "kernel_size takes one number or 1"),
        ("ft_transformer_block", {}, "exactly one of ffn_d_hidden"),
    ],
)
def test_invalid_values(key, values, cause):
    with pytest.raises(tp.ParamError, match=cause):
        nn(key, **values).shapes_out([(N, 4, 8)])


def networks():
    residual = [po("nop"), nn("linear", out_features=50) >> nn("dropout") >> nn("relu")] >> nn("merge_sum")
    pooled = nn("relu") >> nn("max_pool2d", kernel_size=3, stride=2)
    alexnet = (
        nn("conv2d", out_channels=64, kernel_size=11, stride=4, padding=2) >> pooled
        >> nn("conv2d", out_channels=192, kernel_size=5, padding=2) >> pooled >> nn("flatten")
        >> nn("block", nn("dropout") >> nn("linear", out_features=4096) >> nn("relu"), n_blocks=2)
    )  # fmt: skip
    return [
        (nn("identity"), (N, 4), 3, 3, 15),
        (nn("identity"), (N, 60), 2, 1, 61),
        (nn("linear", out_features=20) >> nn("relu"), (N, 60), 2, 1, 1241),
        (dense_block(3), (N, 4), 3, 3, 303),
        (dense_block(3, trafo=lambda i, values: {**values, "linear.bias": i < 2}), (N, 4), 3, 3, 293),
        (any_image_size(), (N, 3, N, N), 3, 3, 171),
        (nn("linear", out_features=50) >> nn("block", residual, n_blocks=5), (N, 784), 10, 10, 52_510),
        (alexnet, (N, 3, 64, 64), 200, 200, 25_013_384),
    ]


def any_image_size():
    return (
        nn("conv2d", **KERNEL) >> nn("batch_norm2d") >> nn("adaptive_avg_pool2d", output_size=[2, 2]) >> nn("flatten")
    )


@pytest.mark.parametrize(("body", "shape", "n_classes", "width", "n_params"), networks())
def test_whole_networks(body, shape, n_classes, width, n_params):
    graph, task = body >> nn("head"), classes(n_classes)
    assert graph.shapes_out([shape], task) == {"head.output": (N, width)}
    assert graph.summary([shape], task).n_params == n_params
    with torch.device("meta"):
        assert sum(weight.numel() for weight in graph.to_module([shape], task).parameters()) == n_params


def test_one_network_takes_images_of_any_size():
    network = any_image_size().to_module([(N, 3, N, N)])
    assert [network(torch.ones(2, 3, *size)).shape for size in [(11, 13), (32, 32)]] == [(2, 16)] * 2


def around(path):
    return [po("nop"), path] >> nn("merge_sum")


@pytest.mark.parametrize("length", [None, "seq"])
@pytest.mark.parametrize("values", [{}, {"padding": 1, "stride": 2}, {"padding": 1, "dilation": 2}, {"padding": 2}])
def test_a_residual_around_a_convolution_that_changes_an_unknown_length_is_refused(values, length):
    with pytest.raises(tp.ShapeError, match=r"(?s)merge_sum: .*axis 2 must be equal.*-> conv1d \(None, 4, "):
        around(nn("conv1d", **KERNEL, **values)).to_module([(N, 4, length)])


@pytest.mark.parametrize(
    "path",
    [
        nn("conv1d", **KERNEL, padding=1),
        nn("conv1d", **KERNEL, padding="same", dilation=3),
        nn("conv1d", **KERNEL) >> nn("conv_transpose1d", **KERNEL),
        nn("max_pool1d", kernel_size=2) >> nn("conv_transpose1d", out_channels=4, kernel_size=2, stride=2),
    ],
)
def test_a_residual_that_can_keep_an_unknown_length_is_accepted(path):
    assert around(path).shapes_out([(N, 4, "seq")]) == {"merge_sum.output": (N, 4, "seq")}
    assert around(path).to_module([(N, 4, N)])(*example_inputs([(2, 4, 10)])).shape == (2, 4, 10)


def test_the_numbers_of_levels_come_from_the_task():
    frame = pd.DataFrame({"a": list("xyzx"), "b": [True, False] * 2, "y": [1.0, 2.0, 3.0, 4.0]})
    graph = po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=4)
    assert graph.to_module(task=tp.as_task_regr(frame, target="y")).tokenizer_categ.weight.shape == (3 + 2, 4)


def test_a_code_that_is_no_level_gets_the_bias_alone():
    network = nn("tokenizer_categ", d_token=3, cardinalities=(2, 2)).to_module([(N, 2)])
    assert torch.equal(network(torch.tensor([[2, -1]]))[0], network.tokenizer_categ.bias)
