import pickle

import pytest
import torch

import torchpipes as tp
from tests.pipeops.layers.cases import CASE_IDS, CASES, example_inputs, layer_keys, tensors_of

every_case = pytest.mark.parametrize("case", CASES, ids=CASE_IDS)
# These do so by accident, and mean nothing there.
RUN_ON_INTEGERS = (
    *("tokenizer", "ft_cls", "reglu", "max_pool", "avg_pool"),
    *("smooth_clip", "feature_scale", "periodic", "pbld", "piecewise", "ramp", "ensemble_scale", "batch_ensemble"),
)


def test_every_registered_layer_has_a_case():
    assert layer_keys() == set(CASE_IDS)


@every_case
def test_conforms(case):
    assert tp.check_pipeop(case.op(), case.shapes, case.task) is None


@every_case
def test_values_and_gradients_equal_plain_pytorch(case):
    network = case.network().double()
    inputs = [x.double().requires_grad_() if x.is_floating_point() else x for x in example_inputs(case.shapes)]
    learnable = [tensor for tensor in (*inputs, *network.parameters()) if tensor.requires_grad]

    def with_gradients(output):
        outputs = tensors_of(output)
        total = sum(one.sin().sum() for one in outputs)
        return outputs, torch.autograd.grad(total, learnable) if learnable else ()

    torch.testing.assert_close(with_gradients(network(*inputs)), with_gradients(case.by_hand(network.layer, *inputs)))


@every_case
def test_the_network_pickles(case):
    network, inputs = case.network(), example_inputs(case.shapes)
    torch.testing.assert_close(pickle.loads(pickle.dumps(network))(*inputs), network(*inputs))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
@every_case
def test_a_dtype_is_refused_where_pytorch_refuses_it(case, dtype):
    shapes = [
        tp.Shape(case.shapes[0], dtype),
        *(tp.Shape(s, tp.Shape(s).dtype or torch.float32) for s in case.shapes[1:]),
    ]
    try:
        expected = [one.dtype for one in tensors_of(case.network().train()(*example_inputs(shapes)))]
    except (RuntimeError, TypeError, ValueError):
        expected = None
    try:
        declared = [shape.dtype for shape in case.op().shapes_out(shapes, case.task).values()]
    except tp.ShapeError:
        assert expected is None or case.key.startswith(RUN_ON_INTEGERS)
    else:
        assert expected is not None
        assert all(stated in (None, real) for stated, real in zip(declared, expected, strict=True))


@every_case
def test_what_the_summary_states_holds_for_real_tensors(case):
    inputs = example_inputs(case.shapes)
    shapes = [tp.Shape(x.shape, x.dtype) for x in inputs]
    network = case.op().to_module(shapes, case.task)
    summary = case.op().summary(shapes, case.task)
    assert summary.n_params == sum(weight.numel() for weight in network.parameters())
    outputs = tensors_of(network(*inputs))
    for row, output in zip(summary.to_frame().tail(len(outputs)).itertuples(), outputs, strict=True):
        is_view = any(output.untyped_storage() is x.untyped_storage() for x in inputs)
        assert row.dtype in (None, output.dtype)
        assert row.contiguous in (None, output.is_contiguous())
        assert row.offset in (None, output.storage_offset())
        assert row.memory in (None, "view" if is_view else "copy")
