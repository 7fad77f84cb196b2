"""Summaries and pictures."""

import itertools
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg

import torchpipes as tp
from torchpipes import nn, po


def residual_network():
    unit = [po("nop"), nn("linear", out_features=8) >> nn("relu")] >> nn("merge_sum")
    return nn("linear", id="stem", out_features=8) >> nn("block", unit, n_blocks=2) >> nn("batch_norm1d")


def two_inputs():
    text = nn("embedding", num_embeddings=9, embedding_dim=4) >> nn("gru", hidden_size=5, return_sequences=False)
    return [text, nn("linear", out_features=3)] >> nn("merge_cat") >> nn("split", (2, 6))


def whole_pipeline():
    return po("scale") >> po("torch_ingress_num") >> residual_network() >> nn("head") >> po("torch_model_classif")


TWO_SHAPES = [("batch", "seq"), ("batch", 7)]


def test_the_summary_counts_weights_and_memory():
    summary = residual_network().summary([(None, 4)])
    table = summary.to_frame()
    assert (summary.n_params, summary.weight_bytes) == (200, 4 * (200 + 16) + 8)
    assert table.loc["stem", ["shape", "params", "output_bytes"]].tolist() == [(None, 8), 40, 32]
    assert table.loc["block.1.merge_sum", "inputs"] == ["block.0.merge_sum", "block.1.relu"]


TABLE = """\
op         from       shape          dtype    params  weights  per row  memory  contiguous  strides        offset
---------  ---------  -------------  -------  ------  -------  -------  ------  ----------  -------------  ------
input                 ('n', 4)       float32       0      0 B     16 B  input   yes         (4, 1)         0
linear     input      ('n', 300)     float32   1,500   6.0 kB   1.2 kB  copy    yes         (300, 1)       0
unsqueeze  linear     ('n', 1, 300)  float32       0      0 B      0 B  view    yes         (300, 300, 1)  0
expand     unsqueeze  ('n', 2, 300)  float32       0      0 B      0 B  view    no          (300, 0, 1)    0
1,500 parameters, 6.0 kB"""


def test_the_summary_in_a_terminal():
    graph = nn("linear", out_features=300) >> nn("unsqueeze", dim=1) >> nn("expand", size=(-1, 2, -1))
    assert str(graph.summary([tp.Shape(("n", 4), torch.float32)])) == TABLE


def test_the_summary_in_a_notebook():
    page = ElementTree.fromstring(f"<div>{two_inputs().summary(TWO_SHAPES)._repr_html_()}</div>")
    assert {"split.output2", "('batch', 'seq', 4)", "(?, 4, 1)"} <= {cell.text for cell in page.iter("td")}


def test_the_summary_leaves_open_what_depends_on_an_unknown_size():
    graph = nn("select", dim=1, index=-1) >> nn("repeat", repeats=(1, 2))
    table = graph.summary([(None, "seq", 4)]).to_frame()
    assert table.loc["input", "output_bytes"] is None
    assert table.loc["select", ["memory", "strides", "offset"]].tolist() == ["view", (None, 1), None]
    assert table.loc["repeat", ["memory", "strides", "offset"]].tolist() == ["copy", (8, 1), 0]


def test_the_summary_of_a_task_with_an_ingress_op_that_has_no_columns():
    paths = [po("torch_ingress_num"), po("torch_ingress_categ") >> nn("cast") >> nn("linear", out_features=2)]
    assert (paths >> nn("merge_cat")).summary(task=tp.tsk("iris")).n_params == 2


def test_the_summary_allocates_no_weights():
    assert nn("linear", out_features=10**7, bias=False).summary([(None, 10**7)]).n_params == 10**14


def texts(figure):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        picture = ElementTree.fromstring(figure._repr_svg_())
    return ["".join(text.itertext()) for text in picture.iter("{http://www.w3.org/2000/svg}text")]


PICTURES = {
    "two inputs": (lambda: two_inputs().plot(TWO_SHAPES), {"gru", "('batch', 'seq', 4)", "output2 ('batch', 6)"}),
    "no shapes": (lambda: two_inputs().plot(), {"merge_cat", "output1"}),
    "unrolled": (lambda: residual_network().plot([(None, 4)], unroll=True), {"block.1.linear", "(None, 8)"}),
    "task": (lambda: whole_pipeline().plot(task=tp.tsk("iris")), {"scale", "4 features", "(None, 3)"}),
    "one source twice": (lambda: (nn("relu") >> nn("matmul")).plot([(None, 3, 3)]), {"matmul"}),
    "parts rejoined": (lambda: (nn("split", (1, 2, 3)) >> nn("merge_cat")).plot([(None, 6)]), {"output2 (None, 2)"}),
    "many inputs": (lambda: (nn("merge_cat") >> nn("relu")).plot([(None, 1), (None, 2)]), {"(None, 1)", "(None, 2)"}),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_shows_ops_and_shapes_with_no_text_cut_or_covered(name):
    plot, expected = PICTURES[name]
    figure = plot()
    assert expected <= set(texts(figure))
    renderer = FigureCanvasAgg(figure).get_renderer()
    areas = [(text.get_text(), text.get_window_extent(renderer)) for text in figure.axes[0].texts if text.get_text()]
    assert all(figure.bbox.contains(*corner) for _, area in areas for corner in area.corners())
    assert [(a, b) for (a, one), (b, other) in itertools.combinations(areas, 2) if one.overlaps(other)] == []


@pytest.mark.parametrize(("name", "start"), [("graph.png", b"\x89PNG"), ("graph.svg", b"<?xml")])
def test_a_picture_is_saved_by_its_ending(name, start, tmp_path):
    residual_network().plot([(None, 4)], path=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_text_of_the_user_stays_text():
    graph = nn("fn", lambda x, note: x, note="$^$ <b>&") >> nn("relu")
    assert any("note='$^$ <b>&'" in text for text in texts(graph.plot([(None, 4)])))


def test_a_picture_of_too_many_ops_is_refused():
    with pytest.raises(tp.GraphError, match=r"500 ops at most.*summary"):
        tp.chain_graphs([nn("relu")] * 501).plot()
