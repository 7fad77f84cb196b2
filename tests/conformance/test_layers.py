import threading

import pytest
import torch

import torchpipes as tp
from tests.graph.support import same_shape
from torchpipes import nn


def op_of(forward, rule=same_shape, make_weight=lambda: torch.nn.Parameter(torch.ones(()))):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = make_weight()

        def forward(self, x):
            return forward(x, self.weight)

    return tp.pipeop_torch("faulty", Module, shapes_out=rule)()


def faulty_ops():
    shared, counter, lock = torch.nn.Parameter(torch.ones(())), iter(range(1, 10**6)), threading.Lock()

    def halved(shapes_in):
        return [(shapes_in[0][0], shapes_in[0][1] // 2, 4)]

    def guarded(x):
        with lock:
            return x

    def integers(shapes_in):
        return [tp.Shape(shapes_in[0], torch.int64)]

    return {
        "false size": (op_of(lambda x, w: w * x[..., 1:]), "declares .* but the module returned"),
        "false rank": (op_of(lambda x, w: w * x.sum(1)), "declares .* but the module returned"),
        "false for odd sizes": (op_of(lambda x, w: w * x[:, ::2], halved), "declares .* but the module returned"),
        "false for even sizes": (op_of(lambda x, w: w * x[:, : (x.size(1) - 1) // 2], halved), "declares"),
        "swapped unknowns": (op_of(lambda x, w: w * x.transpose(0, 1)), "declares"),
        "false for one row": (op_of(lambda x, w: w * x.squeeze()), "declares"),
        "false in eval mode": (tp.pipeop_torch("faulty", ShortInEval, shapes_out=same_shape)(), "declares"),
        "false dtype": (op_of(lambda x, w: w * x, integers), "declares torch.int64"),
        "fails": (op_of(lambda x, w: w * x @ x), "fails on torch.float32"),
        "detached input": (op_of(lambda x, w: w * x.detach()), "no gradient reaches the input 1"),
        "unused weight": (op_of(lambda x, w: x), "no gradient reaches the weight faulty.weight"),
        "infinite gradient": (op_of(lambda x, w: x + (w - 1).sqrt()), "gradient of the weight .* is not finite"),
        "backward fails": (op_of(lambda x, w: (w * x).exp().add_(1)), "backward pass fails.*inplace"),
        "random in eval mode": (op_of(lambda x, w: w * x + torch.rand_like(x)), "two passes in eval mode differ"),
        "in place": (op_of(lambda x, w: w * x.relu_()), "changes its input in place"),
        "in place, unseen by autograd": (op_of(lambda x, w: w * x + x.data.mul_(2)), "changes its input in place"),
        "shared weight": (op_of(torch.mul, make_weight=lambda: shared), "share a weight"),
        "builds differ": (op_of(torch.mul, make_weight=lambda: next(counter)), "builds another module"),
        "does not pickle": (nn("fn", guarded, id="faulty"), "cannot be copied or pickled"),
    }


class ShortInEval(torch.nn.Module):
    def forward(self, x):
        return x if self.training else x[:, 1:]


FAULTY = faulty_ops()


@pytest.mark.parametrize("fault", FAULTY)
def test_each_kind_of_fault_is_caught(fault):
    op, cause = FAULTY[fault]
    with pytest.raises(tp.Error, match=f"faulty.*{cause}"):
        tp.check_pipeop(op, [(None, "seq", 4)])


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (op_of(torch.mul), [(None, "seq", 4)]),
        (nn("batch_norm1d"), [(None, 4)]),
        (nn("fn", torch.log), [(None, 4)]),
        (nn("merge_sum"), [(None, "n"), (None, "m")]),
        (nn("merge_sum"), [(None, None), (None, 13)]),
        (nn("glu"), [(None, None)]),
        (nn("conv1d", out_channels=2, kernel_size=30), [(None, 2, None)]),
        (nn("embedding", num_embeddings=3, embedding_dim=2) >> nn("mean", dim=1), [(None, None)]),
        (nn("module", torch.nn.LazyLinear, out_features=2), [(None, 4)]),
    ],
)
def test_sound_ops_pass_and_leave_the_random_state_alone(op, shapes):
    before = torch.get_rng_state()
    with torch.no_grad():
        tp.check_pipeop(op, shapes)
    assert torch.equal(torch.get_rng_state(), before)


def test_unknown_sizes_that_no_example_fits_are_reported():
    with pytest.raises(tp.ShapeError, match="no values for the unknown sizes"):
        tp.check_pipeop(nn("max_pool1d", kernel_size=10_000), [(None, 2, None)])
