import gc

import pytest
import torch

import torchpipes as tp
from tests.graph.support import linear, residual
from torchpipes import nn, po, tsk


class Append(tp.PipeOp):
    """Adds its id to a text, and in prediction what it saw in training."""

    default_id = "append"
    input_types = output_types = (str, str)

    def _train(self, inputs):
        self.state = {"seen": inputs[0]}
        return [inputs[0] + self.id]

    def _predict(self, inputs):
        return [inputs[0] + self.state["seen"]]


def links(graph):
    return [f"{edge.src_id}>{edge.dst_id}" for edge in graph.edges]


def relu(id=None):
    return nn("relu", id=id)


a, b, c, d = map(relu, "abcd")
total = nn("merge_sum", id="total")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: a >> b >> c, "a>b b>c"),
        (lambda: a >> (b >> c), "a>b b>c"),
        (lambda: tp.chain_graphs([a, None, b]), "a>b"),
        (lambda: None >> a >> tp.Graph() >> b >> None, "a>b"),
        (lambda: a >> [b, c], "a>b a>c"),
        (lambda: [a, b, c] >> total, "a>total b>total c>total"),
        (lambda: (a, [b, c]) >> total, "a>total b>total c>total"),
        (lambda: tp.gunion([a, b]) >> [c, d], "a>c b>d"),
        (lambda: a >> [None, b] >> total, "a>nop a>b nop>total b>total"),
        (lambda: a >> nn("merge_sum", id="total", innum=2), "a>total a>total"),
        (lambda: a >> po("copy", 2) >> [b, c], "a>copy copy>b copy>c"),
        (lambda: {"left": a, "right": a} >> total, "left_a>total right_a>total"),
        (lambda: tp.gunion(a) >> b, "a>b"),
    ],
)
def test_forms_of_chaining(make, expected):
    assert sorted(links(make())) == sorted(expected.split())


def test_a_vararg_takes_its_inputs_from_left_to_right():
    net = ([b, a >> d, c] >> nn("merge_cat")).to_module([(None, 1)] * 3)
    assert net(*torch.tensor([[[1.0]], [[2.0]], [[3.0]]])).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("is_used_first", [False, True])
def test_chaining_and_its_operands_are_independent(is_used_first):
    op, left = linear(3), linear(2) >> relu()
    if is_used_first:
        left.ids()
    result, sibling = left >> op, left >> op
    op.param_set["out_features"] = 30
    left.param_set["linear.out_features"] = 20
    left.add_pipeop(relu())
    sibling.param_set["linear.out_features"] = 200
    assert result.param_set.values == {"linear.out_features": 2, "linear_1.out_features": 3}
    assert result.ids() == ["linear", "relu", "linear_1"]
    assert (op.id, links(left), left.param_set["linear.out_features"]) == ("linear", ["linear>relu"], 20)


def test_repeated_default_ids_are_numbered_and_appending_never_renames():
    graph = relu() >> relu("relu_1") >> relu()
    assert graph.ids() == ["relu", "relu_1", "relu_2"]
    assert (graph >> relu()).ids() == [*graph.ids(), "relu_3"]
    pair = relu() >> relu()
    assert pair.ids() == ["relu", "relu_1"]
    assert (pair >> pair).ids() == ["relu", "relu_1", "relu_2", "relu_3"]


def test_one_graph_with_explicit_ids_can_be_extended_twice():
    start = a >> b
    assert [(start >> c).ids(), (start >> c).ids()] == [["a", "b", "c"]] * 2
    with pytest.raises(tp.GraphError, match="Two ops have the id 'a'"):
        start >> a


@pytest.mark.parametrize(
    ("id", "problem"),
    [
        *((id, "not an identifier") for id in ("", "a.b", "1a", "a b", "\ufb01", 3)),
        *((id, "keyword") for id in ("class", "None", "self")),
        *((id, "attribute") for id in ("to", "train", "graph", "forward", "training", "_modules")),
        ("a__b", "has '__'"),
        pytest.param("a" * 201, "longer than", id="long"),
    ],
)
def test_invalid_ids(id, problem):
    with pytest.raises(tp.GraphError, match=problem):
        relu(id)


def by_hand():
    graph = tp.Graph().add_pipeop(nn("merge_cat", id="cat", innum=2)).add_pipeop(a).add_pipeop(b)
    return graph.add_edge("a", "cat", dst_channel="input2").add_edge("b", "cat", 0, 0)


def test_a_graph_built_by_hand():
    graph = by_hand()
    assert (graph.ids(), graph.ids(sorted=True)) == (["cat", "a", "b"], ["a", "b", "cat"])
    assert [end.name for end in graph.input + graph.output] == ["a.input", "b.input", "cat.output"]
    assert set(graph.to_networkx().edges) == {("a", "cat"), ("b", "cat")}
    net = (graph >> c).to_module({"b.input": (None, 1), "a.input": (None, 2)})
    assert net(torch.ones(1, 2), torch.zeros(1, 1)).tolist() == [[0, 1, 1]]


def test_a_refused_edit_leaves_the_graph_as_it_was():
    graph = by_hand()
    with pytest.raises(tp.GraphError, match="cycle cat -> a -> cat"):
        graph.add_edge("cat", "a")
    with pytest.raises(tp.GraphError, match="Two ops have the id 'a'"):
        graph.add_pipeop(c >> a)
    with pytest.raises(tp.GraphError, match="Two ops have the id 'b'"):
        graph.set_names("a", "b")
    assert (graph.ids(), graph.edges) == (by_hand().ids(), by_hand().edges)


def test_renaming_and_inserting():
    graph = (linear(2) >> relu() >> relu()).set_names("relu", "first")
    assert links(graph) == ["linear>first", "first>relu_1"]
    assert graph.update_ids("x_").param_set.values == {"x_linear.out_features": 2}
    assert links((a >> c).insert_before("c", b)) == ["a>b", "b>c"]
    inserted = (relu() >> relu()).insert_before("relu", relu())
    assert inserted.ids() == (inserted >> None).ids() == ["relu_2", "relu", "relu_1"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: a >> b >> a, "Two ops have the id 'a'"),
        (lambda: tp.gunion([a, a]), "Two ops have the id 'a'"),
        (lambda: (relu() >> relu("relu")).ids(), "id 'relu', which an earlier op has by default"),
        (lambda: [a, b] >> c, "2 outputs .*of op 2.* cannot feed the input 'c.input of op 3'.*merge_sum"),
        (lambda: [a, b, c] >> nn("merge_sum", innum=2), "3 outputs .* 2 inputs"),
        (lambda: po("scale") >> a, "scale cannot feed a: .*torch_ingress_num"),
        (lambda: a >> po("scale"), "go before the layers"),
        (lambda: po("torch_model_classif") >> a, "must be the last"),
        (lambda: a >> torch.nn.ReLU(), "pipeop_torch"),
        (lambda: a >> type(a), "Call the class"),
        (lambda: a >> "relu", r"po\(key\)"),
        (lambda: a >> [], "non-empty lists"),
        (lambda: by_hand().add_edge("a", "a"), "cycle a -> a"),
        (lambda: by_hand().add_edge("a", "cat", dst_channel=0), "cat.input1 is fed already"),
        (lambda: by_hand().add_edge("a", "cat"), "Choose one of the input channels"),
        (lambda: by_hand().add_edge("cot", "a"), "no op 'cot'. Did you mean 'cat'"),
        (lambda: by_hand().add_pipeop(Append()).add_edge("append", "a"), "gives a str"),
        (lambda: by_hand().set_names(["a", "b"], "x"), "one new id for each"),
        (lambda: by_hand().insert_before("a", po("copy", 2)), "Inserting needs one edge"),
        (lambda: by_hand().shapes_out([(1,)] * 3), "one shape for each of its free inputs"),
        (lambda: by_hand().shapes_out(), "Pass the shapes"),
        (lambda: by_hand().train([1, 2, 3]), "one item for each of its free inputs"),
        (lambda: tp.gunion([po("torch_ingress_num") >> a, b]).train(tsk("iris")), "^b: .*Is it connected"),
        (lambda: tp.as_graph(po("scale")).shapes_out(task=tsk("iris")), "no ingress op comes before"),
        (lambda: tp.Graph().train(1), "has no ops"),
        (lambda: (Append() >> Append()).predict("x"), "must be trained"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tp.GraphError, match=message):
        call()


def test_training_and_predicting():
    graph = Append(id="a") >> [Append(id="b"), po("nop")]
    untrained = graph.clone()
    assert graph.train("x") == ["xab", "xa"]
    assert graph.state == {"a": {"seen": "x"}, "b": {"seen": "xa"}, "nop": {}}
    assert graph.predict("y") == ["yxxa", "yx"]
    assert (graph.is_trained, untrained.is_trained) == (True, False)


def test_ways_to_feed_several_inputs():
    graph = tp.gunion([po("nop"), po("nop")])
    assert graph.train(1) == [1, 1]
    assert graph.train([1, 2]) == graph.train({"nop_1.input": 2, "nop.input": 1}) == [1, 2]
    assert graph.train([1, 2], single_input=True) == [[1, 2]] * 2


def test_a_foreign_error_keeps_its_type_and_names_the_op():
    class Failing(tp.PipeOp):
        def _train(self, inputs):
            return [1 / inputs[0]]

    with pytest.raises(ZeroDivisionError, match="in the op 'culprit'"):
        (po("nop") >> Failing(id="culprit")).train(0)


def test_looking_at_shapes_changes_nothing():
    graph = po("scale") >> po("torch_ingress_num") >> residual(4) >> nn("head") >> po("torch_model_classif")
    random_state = torch.get_rng_state()
    assert list(graph.shapes_out(task=tsk("iris")).values()) == [(None, 3)]
    assert set(graph.state.values()) == {None}
    assert torch.equal(random_state, torch.get_rng_state())


def test_the_garbage_collector_is_on_again_after_an_error():
    with pytest.raises(tp.ShapeError, match="must be known"):
        linear(2).to_module([(None, None)])
    assert gc.isenabled()


def test_printing():
    assert repr(linear(2) >> [a, b]).splitlines() == [
        "Graph with 3 ops (not trained)",
        "  linear(out_features=2) -> a, b",
        "  a()",
        "  b()",
    ]
