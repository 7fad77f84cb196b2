import itertools
import sys

import pydantic
import pytest
import torch
from torch.testing import assert_close

import torchpipes as tp
from tests.graph import support
from tests.graph.support import MyLinear, linear, n_weights, same_shape
from torchpipes import nn, po, tsk

both_linears = pytest.mark.parametrize("Op", [support.MadeLinear, support.WrittenLinear])
both_parallels = pytest.mark.parametrize("Op", [support.MadeParallel, support.WrittenParallel])


def names(channels):
    return [channel.name for channel in channels]


def with_forward(forward):
    return type("Custom", (torch.nn.Module,), {"forward": forward})


@both_linears
def test_linear_op(Op):
    op = Op(out_features=2)
    assert op.param_set.ids() == ["out_features"]
    assert op.shapes_out([(None, 4)]) == op.shapes_out({"input": (None, 4)}) == {"output": (None, 2)}
    assert Op(param_vals={"out_features": 3}).shapes_out(("b", "seq", 4)) == {"output": ("b", "seq", 3)}
    [md] = (po("torch_ingress_num") >> Op(id="mine", out_features=2)).train(tsk("iris"))
    net, x = tp.model_descriptor_to_module(md), torch.randn(3, 4)
    assert n_weights(net) == 10
    assert_close(net(x), x @ net.mine.weight.T + net.mine.bias)


@both_linears
@pytest.mark.parametrize("method", ["shapes_out", "to_module"])
@pytest.mark.parametrize(("shape", "rule"), [((None, None), "must be known"), ((4,), "at least 2 axes")])
def test_the_rule_refuses_before_the_module_is_built(Op, method, shape, rule):
    with pytest.raises(tp.ShapeError, match=f"^nn_my_linear: .*{rule}"):
        getattr(Op(out_features=2), method)([shape])


@both_linears
def test_parameters_are_checked(Op):
    with pytest.raises(tp.ParamError, match="greater than 0"):
        Op(out_features=0)
    with pytest.raises(tp.ParamError, match="out_features must be set"):
        Op().shapes_out([(None, 4)])


@both_linears
def test_the_printed_form(Op):
    assert repr(Op(out_features=2)).splitlines() == [
        "PipeOp <nn_my_linear> (not trained)",
        "values: out_features=2",
        "Input channels <name [train type, predict type]>:",
        "  input [ModelDescriptor, Task]",
        "Output channels <name [train type, predict type]>:",
        "  output [ModelDescriptor, Task]",
    ]


@both_parallels
def test_parallel_op(Op):
    op = Op(d_out1=10, d_out2=20)
    assert op.param_set.ids() == ["d_out1", "d_out2", "bias"]
    assert op.shapes_out({"input2": (None, 2), "input1": (None, 2)}) == {"output1": (None, 10), "output2": (None, 20)}
    net = Op(id="both", d_out1=10, d_out2=20, bias=False).to_module([(None, 2), (None, 3)])
    x, y = torch.randn(5, 2), torch.randn(5, 3)
    expected = {"both.output1": x @ net.both.first.weight.T, "both.output2": y @ net.both.second.weight.T}
    assert_close(net(x, y), expected)
    with pytest.raises(tp.ShapeError, match="one shape for each of its channels"):
        op.shapes_out([(None, 2)])


@both_parallels
def test_parallel_op_on_two_halves_of_iris(Op):
    task = tsk("iris")
    halves = [
        po("select", selector=tp.selector_name(features)) >> po("torch_ingress_num")
        for features in (task.feature_names[:2], task.feature_names[2:])
    ]
    graph = halves >> Op(d_out1=10, d_out2=20) >> nn("merge_cat") >> nn("head")
    learner = tp.as_learner(graph >> po("torch_optimizer", lr=0.05) >> po("torch_model_classif", epochs=20, seed=1))
    assert learner.train(task).predict(task).score("classif.acc") > 0.85
    assert n_weights(learner.network) == 3 * 10 + 3 * 20 + 31 * 3


RULE_ARGUMENTS = ("shapes_in", "param_vals", "task")


@pytest.mark.parametrize("declared", [names for k in range(4) for names in itertools.permutations(RULE_ARGUMENTS, k)])
def test_a_rule_gets_the_arguments_that_it_declares(declared):
    seen, task = {}, tsk("iris")
    rule = eval(f"lambda {', '.join(declared)}: seen.update(locals()) or [(None, 2)]", {"seen": seen})
    tp.pipeop_torch("op", MyLinear, shapes_out=rule)(out_features=2).shapes_out([(None, 4)], task)
    assert set(seen) == set(declared)
    assert seen.get("task", task) is task
    assert seen.get("param_vals", {"out_features": 2}) == {"out_features": 2}
    assert list(seen.get("shapes_in", [(None, 4)])) == [(None, 4)]


def test_a_rule_with_any_keywords_gets_all():
    op = tp.pipeop_torch("op", torch.nn.ReLU, shapes_out=lambda **given: [(len(given),)])()
    assert op.shapes_out([(1,)]) == {"output": (3,)}


def test_a_module_can_ask_for_the_task():
    class Head(torch.nn.Linear):
        def __init__(self, task, shapes_in, bias=False):
            super().__init__(shapes_in["input"][-1], task.output_dim, bias)

    Op = tp.pipeop_torch("nn_my_head", Head)
    assert (Op.__name__, Op().param_set.get_values()) == ("PipeOpTorchMyHead", {"bias": False})
    assert Op().shapes_out([("rows", 4)], tsk("iris")) == {"output": ("rows", 3)}


class Narrow(tp.Params):
    out_features: int = pydantic.Field(2, le=4)


def test_an_explicit_param_set_replaces_the_inferred_one():
    Op = tp.pipeop_torch("op", MyLinear, param_set=Narrow)
    assert n_weights(Op().to_module([(None, 4)])) == 10
    with pytest.raises(tp.ParamError, match="less than or equal to 4"):
        Op(out_features=5)


def test_no_op_has_inplace():
    assert tp.pipeop_torch("op", torch.nn.LeakyReLU)().param_set.ids() == ["negative_slope"]


def test_a_module_or_tensor_given_as_a_value_is_not_shared_among_networks():
    class Wrapper(torch.nn.Sequential):
        def __init__(self, layers: list[torch.nn.Module], start: torch.Tensor):
            super().__init__(*layers)
            self.gain = torch.nn.Parameter(start)

    op = tp.pipeop_torch("op", Wrapper, shapes_out=same_shape)(layers=[torch.nn.PReLU()], start=torch.ones(1))
    with torch.no_grad():
        for weight in op.to_module([(None, 2)]).parameters():
            weight.zero_()
    assert [weight.item() for weight in op.to_module([(None, 2)]).parameters()] == [1, 0.25]


@pytest.mark.parametrize(
    ("forward", "given", "inputs", "outputs"),
    [
        (lambda self, x: x, {}, ["x"], ["output"]),
        (lambda self, x=None: x, {}, ["x"], ["output"]),
        (lambda self, query, key, mask=None: key, {}, ["query", "key"], ["output"]),
        (lambda self, query, key, mask=None: key, {"in_channels": 3}, ["input1", "input2", "input3"], ["output"]),
        (lambda self, *inputs: inputs, {"out_channels": 2}, ["..."], ["output1", "output2"]),
        (lambda self, *inputs: inputs, {"in_channels": ["a", "b"], "out_channels": ["c", "d"]}, ["a", "b"], ["c", "d"]),
        (lambda self, x: x, {"in_channels": "only", "out_channels": "result"}, ["only"], ["result"]),
    ],
)
def test_channels(forward, given, inputs, outputs):
    op = tp.pipeop_torch("op", with_forward(forward), **given)()
    assert (names(op.input), names(op.output)) == (inputs, outputs)


class Chunk(tp.PipeOpTorch):
    default_id = "chunk"

    class Config(tp.Params):
        n_parts: pydantic.PositiveInt

    @property
    def outname(self):
        return [f"part{number}" for number in range(self.config.n_parts)]

    def _make_module(self, shapes_in, param_vals, task):
        return with_forward(lambda _, x: x.chunk(self.config.n_parts, -1))()


def test_channels_follow_constructor_arguments():
    assert Chunk(3).param_set.ids() == []
    assert Chunk(n_parts=2).shapes_out([(None, 6)]) == {"part0": (None, 3), "part1": (None, 3)}
    x = torch.randn(2, 6)
    assert_close((Chunk(3) >> nn("merge_sum")).to_module([(None, 6)])(x), x[:, :2] + x[:, 2:4] + x[:, 4:])


def written(**namespace):
    return type("Op", (tp.PipeOpTorch,), namespace)()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tp.pipeop_torch("op", torch.nn.ReLU()), "pass the module's class"),
        (lambda: tp.pipeop_torch("a.b", MyLinear), "not an identifier"),
        (lambda: tp.pipeop_torch("op", MyLinear, shapes_out=[(1,)]), "must be a function"),
        (lambda: tp.pipeop_torch("op", MyLinear, shapes_out=lambda shape: shape), "it needs 'shape'"),
        (lambda: tp.pipeop_torch("op", MyLinear, in_channels=2), "cannot have 2 inputs"),
        (lambda: tp.pipeop_torch("op", MyLinear, out_channels=0), "a count from 1"),
        (lambda: tp.pipeop_torch("op", MyLinear, out_channels=["a", "a"]), "distinct names"),
        (lambda: tp.pipeop_torch("op", MyLinear, param_set={"a": 1}), "subclass of torchpipes.Params"),
        (lambda: tp.pipeop_torch("op", MyLinear, param_set=tp.Params), "needs 'out_features'"),
        (lambda: tp.pipeop_torch("op", torch.nn.ReLU, param_set=Narrow), "the module does not take"),
        (lambda: written(inname=("...", "a")), "the one input channel"),
        (lambda: tp.pipeop_torch("op", with_forward(lambda _, x, *, y: x)), "needs 'y' by keyword"),
        (lambda: written(Params=Narrow, inname=property(lambda op: "ab"[: op.param_set["out_features"]])), "Config"),
        (lambda: written(outname=()), "one at least"),
        (lambda: written(Params=Narrow, inname=property(lambda op: "ab"[: op.param_vals.out_features])), "Config"),
        (lambda: written().to_module([(None, 1)]), "must set module_generator"),
        (lambda: written(_make_module=lambda *_: None).to_module([(None, 1)]), "must return a torch.nn.Module"),
    ],
)
def test_bad_definitions(call, message):
    with pytest.raises(tp.Error, match=message):
        call()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda: None, "one shape for each of the channels"),
        (lambda: [(1,), (2,)], "one shape for each of the channels"),
        (lambda: {"result": (1,)}, "one shape for each of the channels"),
        (lambda shapes_in: [(shapes_in[0][1] / 2,)], "whole number"),
        (lambda shapes_in: [(shapes_in[0][5],)], "IndexError in the shape rule"),
        (lambda shapes_in: [shapes_in["inptu"]], "Did you mean 'input'"),
    ],
)
def test_bad_rules(rule, message):
    with pytest.raises(tp.ShapeError, match=f"^op: .*{message}"):
        tp.pipeop_torch("op", torch.nn.ReLU, shapes_out=rule)().shapes_out([(None, 4)])


def test_any_error_in_a_rule_names_the_op():
    op = tp.pipeop_torch("op", torch.nn.ReLU, shapes_out=lambda param_vals: param_vals.width)()
    with pytest.raises(tp.ShapeError, match=r"(?s)op: AttributeError.*no parameter 'width'.*input: \(None, 4\)"):
        op.shapes_out([(None, 4)])


def test_a_build_that_fails_on_an_unknown_size_is_a_shape_error():
    op = tp.pipeop_torch("careless", MyLinear, shapes_out=lambda: [(None, 2)])(out_features=2)
    with pytest.raises(tp.ShapeError, match="careless: The module needs a size that is unknown"):
        op.to_module([(None, None)])


def custom(forward, rule=same_shape):
    return tp.pipeop_torch("culprit", with_forward(forward), shapes_out=rule)()


@pytest.mark.parametrize(
    ("forward", "rule", "error", "message"),
    [
        (lambda _, x: x[:, :2], same_shape, tp.ShapeError, r"declares \(None, 4\).* returned \(\d+, 2\)"),
        (lambda _, x: x[:1], same_shape, tp.ShapeError, r"returned \(1, 4\)"),
        (lambda _, x: x[..., None], same_shape, tp.ShapeError, "declares"),
        (lambda _, x: (x, x), same_shape, tp.ShapeError, "one tensor for each of the output channels"),
        (lambda _, x: x, lambda: [tp.Shape((None, 4), torch.float64)], tp.ShapeError, "declares torch.float64"),
        (lambda _, x: x @ x, same_shape, tp.TrainingError, "fails on torch.float32"),
    ],
)
def test_a_false_declaration_is_caught_in_training(forward, rule, error, message):
    with pytest.raises(error, match=f"^culprit.*{message}"):
        support.classifier(custom(forward, rule)).train(tsk("iris"))


def in_place():
    return custom(lambda _, x: x.mul_(2))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(in_place, id="first"),
        pytest.param(lambda: nn("flatten") >> in_place(), id="on a view of the data"),
        pytest.param(lambda: linear(4) >> [None, in_place()] >> nn("merge_sum"), id="beside a skip path"),
        pytest.param(lambda: linear(4) >> [in_place(), linear(4)] >> nn("merge_sum"), id="before a sibling"),
        pytest.param(lambda: linear(4) >> [linear(4), in_place()] >> nn("merge_sum"), id="after a sibling"),
        pytest.param(lambda: linear(4) >> nn("relu") >> in_place(), id="on a result kept for its gradient"),
    ],
)
def test_a_harmful_change_in_place_is_caught_in_training(body):
    task = tsk("iris")
    before = task.data().copy(deep=True)
    with pytest.raises(tp.GraphError, match="culprit changes its input in place"):
        support.classifier(body()).train(task)
    assert task.data().equals(before)


def test_a_harmless_change_in_place_trains_as_its_copying_twin_does():
    bodies = [linear(4) >> nn("identity") >> op for op in (in_place(), custom(lambda _, x: x * 2))]
    assert_close(*(support.classifier(body).train(tsk("iris")).network.state_dict() for body in bodies))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_may_name_what_only_type_checkers_import():
    class Scaled(torch.nn.Module):
        def __init__(self, factor: Factor | None = 2, times: int = 1):  # noqa: F821
            super().__init__()
            self.factor = factor

        def forward(self, x: Tensor) -> Tensor:  # noqa: F821
            return self.factor * x

    op = tp.pipeop_torch("scaled", Scaled)
    assert op(factor=3).param_vals.factor == 3
    with pytest.raises(tp.ParamError, match="times"):
        op(times="twice")
