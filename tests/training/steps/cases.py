"""Optimizers, layers, random graphs and losses, on which each kind of step must equal the plain one."""

import torch
from hypothesis import strategies as st

import torchpipes as tp
from tests.graph.support import same_shape
from torchpipes import nn, po, t_loss, t_opt

SGD = t_opt("sgd", lr=0.05, momentum=0.5)
# Adam would blow up the rounding in a gradient that is zero, such as that of a bias before a norm.
ADAM = t_opt("adam", lr=0.01, eps=1e-3)


class Moody(torch.nn.Module):
    """Its control flow depends on the data, and one weight is often unused."""

    def __init__(self, in_features):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(in_features))

    def forward(self, x):
        return x * self.gain if x[0, 0] > x[-1, 0] else -x


ACTIVATIONS = ["relu", "tanh", "sigmoid", "silu", "gelu", "elu", "selu", "leaky_relu", "mish", "identity"]
REPLAYED = [
    *map(nn, ACTIVATIONS),
    nn("linear", out_features=6),
    nn("linear", out_features=6, bias=False),
    nn("batch_norm1d"),
    nn("batch_norm1d", affine=False),
    nn("layer_norm"),
    nn("layer_norm", elementwise_affine=False),
    nn("dropout", p=0),
    nn("flatten"),
]
OTHERS = [
    nn("softsign"),
    nn("prelu"),
    nn("gelu", approximate="tanh"),
    nn("batch_norm1d", momentum=None),
    nn("module", Moody, shapes_out=same_shape),
]


def joined(merge):
    return lambda paths: po("nop") >> list(paths) >> merge


GRAPHS = st.recursive(
    st.sampled_from([*REPLAYED, *REPLAYED, *OTHERS, po("nop")]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map(tp.chain_graphs),
        st.lists(inner, min_size=2, max_size=3).map(joined(nn("merge_sum"))),
        st.tuples(inner, inner).map(joined(nn("merge_cat") >> nn("linear", out_features=6))),
        inner.map(lambda path: joined(nn("merge_sum"))([path, nn("linear", out_features=1)])),
    ),
    max_leaves=7,
)
LOSSES = [
    *(
        (kind, t_loss("cross_entropy", label_smoothing=0.2))
        for kind in ("multiclass", "binary", "shares", "multilabel")
    ),
    ("multiclass", t_loss("cross_entropy", class_weight="balanced", reduction="sum")),
    ("binary", t_loss("binary_cross_entropy", class_weight=3.0)),
    *((kind, t_loss(key)) for kind in ("regr", "several") for key in ("mse", "l1")),
    ("regr", t_loss("huber", delta=0.3)),
    ("several", t_loss("quantile", quantile=0.8)),
]
