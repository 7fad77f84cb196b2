import copy
import pickle

import cloudpickle
import pytest
import torch
from torch.testing import assert_close

import torchpipes as tp
from tests.graph import support
from tests.graph.support import MadeLinear, MadeParallel, WrittenLinear, WrittenParallel, linear, residual
from tests.support import run_code
from torchpipes import nn, po, tsk

COPIERS = {
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "cloudpickle": lambda thing: pickle.loads(cloudpickle.dumps(thing)),
    "deepcopy": copy.deepcopy,
}
each_copier = pytest.mark.parametrize("copied", COPIERS.values(), ids=COPIERS)


class Subclass(MadeLinear):
    default_id = "subclass"


def body():
    return (
        MadeLinear(out_features=3)
        >> MadeParallel(d_out1=2, d_out2=3)
        >> WrittenParallel(d_out1=1, d_out2=2)
        >> nn("merge_cat")
        >> tp.ppl("branch", {"deep": nn("block", residual(3), n_blocks=2), "plain": None})
    )


@each_copier
@pytest.mark.parametrize("Op", [MadeLinear, WrittenLinear, Subclass])
def test_classes_and_ops(copied, Op):
    assert copied(Op) is Op
    op = Op(id="mine", out_features=2)
    twin = copied(op)
    assert (type(twin), repr(twin)) == (Op, repr(op))
    twin.param_set["out_features"] = 3
    assert [one.shapes_out([(None, 4)])["output"] for one in (op, twin)] == [(None, 2), (None, 3)]


@each_copier
def test_graphs_and_descriptors(copied):
    graph = po("torch_ingress_num") >> body()
    twin = copied(graph)
    twin.param_set["block.n_blocks"] = 1
    assert (twin.ids(), twin.edges, graph.param_set["block.n_blocks"]) == (graph.ids(), graph.edges, 2)
    [md] = graph.train(tsk("iris"))
    assert copied(graph).is_trained
    assert tp.model_descriptor_to_module(copied(md)).code == tp.model_descriptor_to_module(md).code


@each_copier
def test_networks(copied):
    net, x = (body() >> [None, linear(1)]).to_module([(None, 4)]).eval(), torch.randn(2, 4)
    net.note = "mine"
    assert copy.copy(net).block is net.block
    twin = copied(copied(net))
    assert_close(twin(x), net(x))
    assert (repr(twin), list(twin.state_dict()), twin.note) == (repr(net), list(net.state_dict()), "mine")
    assert not any(module.training for module in twin.modules())
    assert twin.block[1].linear.weight.data_ptr() != net.block[1].linear.weight.data_ptr()


def test_a_fresh_process_loads_everything(tmp_path):
    class Local(torch.nn.Module):
        def __init__(self, factor: int = 2):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return x * self.factor

    class LocalParams(tp.Params):
        out_features: int

    class LocalOp(tp.PipeOpTorch):
        module_generator = Local

        class Params(tp.Params):
            factor: int

    graph = po("torch_ingress_num") >> body()
    [md] = graph.train(tsk("iris"))
    net, x = tp.model_descriptor_to_module(md), torch.randn(2, 4)
    anonymous = tp.pipeop_torch(
        "narrow", support.MyLinear, shapes_out=lambda shapes_in: [(shapes_in[0][0], 2)], param_set=LocalParams
    )
    local = tp.pipeop_torch("local", Local, shapes_out=lambda shapes_in: shapes_in)(factor=3) >> LocalOp(factor=5)
    with (tmp_path / "all.pkl").open("wb") as file:
        pickle.dump((anonymous, anonymous(out_features=2), graph, md, net, x, net(x).detach()), file)
        cloudpickle.dump(local, file)
    code = """
        import cloudpickle, pickle, sys, torch
        import torchpipes as tp
        with open(sys.argv[1], "rb") as file:
            (Op, op, graph, md, net, x, y), local = pickle.load(file), pickle.load(file)
        print(type(op) is Op, op.shapes_out([("n", 4)]), list(graph.shapes_out(task=tp.tsk("iris")).values()))
        rebuilt = tp.model_descriptor_to_module(md)
        rebuilt.load_state_dict(net.state_dict())
        print(torch.allclose(net(x), y), torch.allclose(rebuilt(x), y), len(net.block))
        print(pickle.loads(cloudpickle.dumps(local)).to_module([(1,)])(torch.ones(1)).item())
    """
    assert run_code(code, tmp_path / "all.pkl").splitlines() == [
        "True {'output': ('n', 2)} [(None, 3)]",
        "True True 2",
        "15.0",
    ]


def test_a_long_chain_meets_no_recursion_limit():
    graph, op = tp.as_graph(po("torch_ingress_num")), nn("relu")
    for _ in range(5000):
        graph = graph >> op
    [md] = COPIERS["pickle"](graph).train(tsk("iris"))
    md = COPIERS["pickle"](copy.deepcopy(md))
    assert md.pointer == ("relu_4999", "output")
    net = COPIERS["pickle"](copy.deepcopy(tp.model_descriptor_to_module(md)))
    assert net(torch.tensor([[-1.0, 0, 1, 2]])).tolist() == [[0, 0, 1, 2]]


@pytest.mark.parametrize(
    "id", ["input", "torch", "getattr", "x", "größe", "层", "_hidden", "_1", "_if", "last_", "inf", "output", "Linear"]
)
@pytest.mark.parametrize("place", ["ingress", "layer", "block"])
def test_awkward_ids(id, place):
    ids = {"ingress": "start", "layer": "dense", "block": "stack", place: id}
    block = nn("block", linear(2, id=id), id=ids["block"], n_blocks=1)
    graph = po("torch_ingress_num", id=ids["ingress"]) >> linear(3, id=ids["layer"]) >> block
    net, x = graph.to_module(task=tsk("iris")), torch.randn(2, 4)
    expected = net.get_submodule(f"{ids['block']}.0.{id}")(getattr(net, ids["layer"])(x))
    for twin in (net, *(copied(net) for copied in COPIERS.values())):
        assert_close(twin(x), expected)


def test_export_and_compile_accept_the_network():
    graph = body() >> [linear(1, id="input"), linear(2, id="torch"), linear(2, id="größe")]
    net, x = graph.to_module([(None, 4)]), torch.randn(5, 4)
    exported = torch.export.export(net, (torch.randn(3, 4),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(exported.module()(x), net(x))
    assert_close(torch.compile(net, backend="eager", fullgraph=True)(x), net(x))
