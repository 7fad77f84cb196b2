"""Each op's shape rule against real PyTorch, on random values and shapes, refusals included.

A problem is the op's values, its input shapes, and a function that PyTorch runs or refuses.
"""

import math
import operator
import random
import warnings
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from tests.pipeops.layers.cases import ELEMENTWISE, codes, layer_keys, tensors_of


class Draw(random.Random):
    def shape(self, low=1, high=4, sizes=(1, 2, 3, 4, 6)):
        return tuple(self.choices(sizes, k=self.randint(low, high)))

    def of_rank(self, rank, sizes=(2, 3, 4, 6)):
        """A shape that now and then has the wrong rank."""
        rank += self.choice([0] * 10 + [-1, 1])
        return self.shape(rank, rank, sizes)

    def near(self, shape):
        """A shape that now and then has another size."""
        return tuple(size if self.random() < 0.85 else self.randint(1, 4) for size in shape)

    def axis(self, shape):
        return self.randint(-len(shape) - 1, len(shape))

    def flag(self):
        return self.random() < 0.5

    def extent(self, rank, low, high):
        return self.randint(low, high) if self.flag() else self.shape(rank, rank, range(low, high + 1))


def demand(condition):
    """Where an op is stricter than PyTorch on purpose, as in needing a batch axis."""
    if not condition:
        raise ValueError


def layer(kind, values, shapes, ranks=None, **sizes_by_axis):
    def run(x):
        demand(ranks is None or x.ndim in ranks)
        return kind(**values, **{name: x.size(axis) for name, axis in sizes_by_axis.items()})(x)

    return values, shapes, run


def method(name, shapes, **values):
    return values, shapes, lambda x, *others: getattr(x, name)(*values.values(), *others)


def window(stem, rank, r):
    shapes = [r.of_rank(rank + 2, (2, 2, 3, 4, 4, 6, 7))]
    kind = getattr(torch.nn, f"{stem.title().replace('_', '')}{rank}d")
    if stem == "adaptive_avg_pool":
        return layer(kind, {"output_size": r.extent(rank, 1, 5)}, shapes, [rank + 2])
    values = {"kernel_size": r.extent(rank, 1, 4), "stride": r.extent(rank, 1, 3)}
    values["padding"] = r.extent(rank, 0, r.choice([0, 1, 1, 3]))
    if stem != "avg_pool":
        values["dilation"] = r.extent(rank, 1, r.choice([1, 3]))
    if stem.endswith("pool"):
        values |= {"ceil_mode": r.flag(), "stride": r.choice([None, values["stride"], values["stride"]])}
        return layer(kind, values | ({"return_indices": r.flag()} if stem == "max_pool" else {}), shapes, [rank + 2])
    values |= {"out_channels": r.choice([2, 3, 4]), "groups": r.choice([1, 1, 2])}
    if stem == "conv_transpose":
        values["output_padding"] = r.extent(rank, 0, r.choice([0, 2]))
    else:
        values["padding_mode"] = r.choice(["zeros", "reflect", "replicate", "circular"])
        values |= r.choice([{}, {}, {}, {"padding": "valid"}, {"padding": "same"}, {"padding": "same", "stride": 1}])
    return layer(kind, values, shapes, [rank + 2], in_channels=1)


def batch_norm(rank, r):
    return layer(getattr(torch.nn, f"BatchNorm{rank}d"), {}, [r.shape(2, 5, (2, 3))], num_features=1)


def trailing_norm(function, r):
    dims = r.randint(1, 3)
    return {"dims": dims}, [r.shape()], lambda x: demand(x.ndim > dims) or function(x, x.shape[-dims:])


def along_axis(name, r):
    shape = r.shape()
    return method(name, [shape], dim=r.axis(shape))


def gated(has_dim, r):
    shape = r.shape()
    dim = r.axis(shape) if has_dim else -1
    return {"dim": dim} if has_dim else {}, [shape], lambda x: demand(dim % x.ndim) or F.glu(x, dim)


def reduction(name, r):
    shape = r.shape()
    return method(name, [shape], dim=r.choice([r.axis(shape), (r.axis(shape), r.axis(shape))]), keepdim=r.flag())


def recurrent(kind, r):
    values = {"hidden_size": r.randint(1, 3), "num_layers": r.randint(1, 2), "bidirectional": r.flag()}
    _, shapes, run = layer(partial(kind, batch_first=True), values, [r.of_rank(3)], [3], input_size=-1)
    whole = r.flag()
    return values | {"return_sequences": whole}, shapes, lambda x: run(x)[0] if whole else run(x)[0][:, -1]


def attention(r):
    query = r.of_rank(3)
    key = (query[0], *r.shape(2, 2))
    mode, shapes = r.choice(
        [("self", [query]), ("cross", [query, r.near(key)]), ("general", [query, key, r.near(key)])]
    )
    shared = {"num_heads": r.randint(1, 3), "add_bias_kv": r.flag(), "add_zero_attn": r.flag()}
    weights, averaged = r.flag(), r.flag()

    def run(*inputs):
        q, k, v = (*inputs, inputs[-1], inputs[-1])[:3]
        demand(q.ndim == 3 and len(q) == len(k) == len(v) and k.size(1) == v.size(1))
        module = torch.nn.MultiheadAttention(q.size(2), kdim=k.size(2), vdim=v.size(2), batch_first=True, **shared)
        return module(q, k, v, average_attn_weights=averaged)[: 1 + weights]

    return shared | {"mode": mode, "need_weights": weights, "avg_weights": averaged}, shapes, run


def encoder(r):
    shape, heads = r.of_rank(3), r.randint(1, 2)
    masks = {"src_mask": r.choice([(), (shape[0] * heads,)]) + (shape[1],) * 2, "src_key_padding_mask": shape[:2]}
    masks = {name: r.near(sizes) for name, sizes in masks.items() if r.flag()}

    def run(x, *given):
        demand(x.ndim == 3)
        module = torch.nn.TransformerEncoderLayer(x.size(2), heads, 2, batch_first=True)
        return module(x, **dict(zip(masks, given, strict=True)))

    return {"nhead": heads, "dim_feedforward": 2, **dict.fromkeys(masks, True)}, [shape, *masks.values()], run


def ft_block(r):
    heads, queries = r.randint(1, 3), r.choice([None, r.shape(1, 2, range(-4, 4))])

    def run(x):
        demand(x.ndim == 3)
        module = torch.nn.MultiheadAttention(x.size(2), heads, batch_first=True)
        return module(x[:, list(queries)] if queries else x, x, x)[0]

    return {"attention_n_heads": heads, "ffn_d_hidden": 2, "query_idx": queries}, [r.of_rank(3)], run


def elementwise_merge(operation, r):
    shape = r.shape()
    shapes = [r.near(shape) + (1,) * (r.random() < 0.05) for _ in range(r.randint(1, 3))]
    return {}, shapes, lambda *x: demand(len({one.ndim for one in x}) == 1) or reduce(operation, x)


def join(function, r):
    shape = r.shape()
    dim = r.axis(shape)
    return {"dim": dim}, [r.near(shape) for _ in range(r.randint(1, 3))], lambda *x: function(x, dim)


def reshape(name, r):
    shape = r.shape()
    sizes = r.sample(shape, len(shape))
    sizes = r.near([math.prod(sizes[:2]), *sizes[2:]] if r.flag() else sizes)
    return method(name, [shape], shape=tuple(-1 if r.random() < 0.3 else size for size in sizes))


def two_axes(name, first, second, r):
    shape = r.shape()
    return method(name, [shape], **{first: r.axis(shape), second: r.axis(shape)})


def permute(r):
    shape = r.shape()
    return method("permute", [shape], dims=r.near(r.sample(range(-len(shape), 0), len(shape))))


def expand(r):
    shape = r.shape(sizes=(1, 1, 2, 3))
    sizes = r.near(r.choice([size, -1, 3 if size == 1 else size]) for size in shape)
    return method("expand", [shape], size=r.choice([sizes, sizes, (2, *sizes), (-1, *sizes), sizes[1:]]))


def squeeze(r):
    shape = r.shape(sizes=(1, 1, 2))
    if r.flag():
        return method("squeeze", [shape], dim=r.axis(shape))
    return {}, [shape], lambda x: x.squeeze(tuple(range(1, x.ndim)))


def narrow(r):
    shape = r.shape()
    return method("narrow", [shape], dim=r.axis(shape), start=r.randint(-4, 3), length=r.randint(1, 3))


def select(r):
    shape = r.shape()
    return method("select", [shape], dim=r.axis(shape), index=r.randint(-4, 3))


def split(r):
    shape = r.shape(sizes=(3, 4))
    return method("split", [shape], sections=r.choice([(1, 2), (3, 1), (1, 1, 2)]), dim=r.axis(shape))


def indexed(name, r):
    shape = r.shape(1, 3)
    shapes = [shape, codes(*r.near(shape), *(1,) * (r.random() < 0.1))]
    if name == "gather":
        return method(name, shapes, dim=r.axis(shape))
    if r.flag():
        return method(name, [*shapes, r.near(shape)], dim=r.axis(shape))
    dim = r.axis(shape)
    return {"dim": dim, "value": 2}, shapes, lambda x, index: x.scatter(dim, index, 2)


def matmul(r):
    stacked, inner = r.shape(2, 2), r.randint(1, 3)
    left, right = r.near((*stacked, 2, inner))[r.randint(0, 3) :], r.near((*stacked, inner, 3))[r.randint(0, 2) :]
    return method("matmul", [left, r.choice([right, right, right, (inner,), ()])])


def einsum(r):
    sizes, under_dots, terms, shapes = {"a": 2, "b": 3, "C": 4, "d": 2}, r.shape(2, 2), [], []
    for _ in range(r.randint(1, 3)):
        parts = [(letter, [sizes[letter]]) for letter in r.choices("abCd", k=r.randint(0, 3))]
        if r.random() < 0.4:
            parts.insert(r.randint(0, len(parts)), ("...", under_dots[r.randint(0, 2) :]))
        terms.append("".join(text for text, _ in parts))
        shapes.append(r.near(size for _, some in parts for size in some) + (1,) * (r.random() < 0.05))
    choices = [*sorted(set("".join(terms)) - {"."}), "..."] + ["a"] * (r.random() < 0.1)
    output = r.choice(["", "->", " -> "])
    equation = ",".join(terms) + (output and output + "".join(r.sample(choices, r.randint(0, len(choices)))))
    return {"equation": equation}, shapes, partial(torch.einsum, equation)


def tokenizer_categ(r):
    def run(x):
        demand(x.shape[1:] == (2,))
        return F.embedding(x, torch.ones(1, 3))

    return {"d_token": 3, "cardinalities": (4, 5)}, [codes(*r.of_rank(2, (2, 2, 3)))], run


def every_other(x, step):
    return x[:, ::step]


def function(r):
    step = r.randint(1, 3)
    return {"fn": every_other, "step": step}, [r.shape(1, 3)], partial(every_other, step=step)


def module(r):
    padding = r.shape(2, 2, range(3))
    return {"module": torch.nn.ZeroPad2d, "padding": padding * 2}, [r.shape(1, 3)], torch.nn.ZeroPad2d(padding * 2)


def block(r):
    count = r.randint(0, 3)
    values = {"block": tp.nn("glu"), "n_blocks": count}
    return values, [r.shape(2, 3, (2, 4, 8))], torch.nn.Sequential(*[torch.nn.GLU()] * count)


def by_feature(width, r):
    return {width: 3}, [r.of_rank(2)], lambda x: torch.einsum("bf,d->bfd", x, torch.ones(3))


PROBLEMS = {
    **{key: lambda r, v=v, f=f: (v, [r.shape(0, 3)], f) for key, (v, f) in ELEMENTWISE.items()},
    **{
        f"{stem}{rank}d": partial(window, stem, rank)
        for stem in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
        for rank in (1, 2, 3)
    },
    **{f"batch_norm{rank}d": partial(batch_norm, rank) for rank in (1, 2, 3)},
    **{name: partial(along_axis, name) for name in ("softmax", "log_softmax", "unsqueeze")},
    **{name: partial(gated, name == "glu") for name in ("glu", "reglu", "geglu")},
    **{name: partial(reshape, name) for name in ("reshape", "view")},
    **{name: partial(indexed, name) for name in ("gather", "scatter")},
    **{f.__name__: f for f in (permute, expand, squeeze, narrow, select, split, matmul, einsum, module, block)},
    "prelu": lambda r: layer(torch.nn.PReLU, {"num_parameters": r.randint(1, 3)}, [r.shape(1, 3, (2, 3))]),
    "linear": lambda r: layer(torch.nn.Linear, {"out_features": r.randint(1, 3)}, [r.shape(0)], in_features=-1),
    "head": lambda r: layer(partial(torch.nn.Linear, out_features=3), {}, [r.of_rank(2)], [2], in_features=1),
    "layer_norm": partial(trailing_norm, F.layer_norm),
    "rms_norm": partial(trailing_norm, F.rms_norm),
    "group_norm": lambda r: layer(torch.nn.GroupNorm, {"num_groups": r.randint(1, 3)}, [r.of_rank(3)], num_channels=1),
    "lstm": partial(recurrent, torch.nn.LSTM),
    "gru": partial(recurrent, torch.nn.GRU),
    "multihead_attention": attention,
    "transformer_encoder_layer": encoder,
    "ft_transformer_block": ft_block,
    "ft_cls": lambda r: ({}, [r.of_rank(3)], lambda x: demand(x.ndim == 3) or F.pad(x, (0, 0, 0, 1))),
    "embedding": lambda r: layer(
        torch.nn.Embedding,
        {"num_embeddings": 3, "embedding_dim": 2, "padding_idx": r.randint(-4, 3)},
        [codes(*r.shape(0, 3))],
    ),
    "tokenizer_num": partial(by_feature, "d_token"),
    "tokenizer_categ": tokenizer_categ,
    "smooth_clip": lambda r: ({}, [r.shape(0)], torch.tanh),
    **dict.fromkeys(("feature_scale", "parametric_activation"), lambda r: ({}, [r.shape()], lambda x: x.mT.mT)),
    **dict.fromkeys(
        ("periodic_embedding", "pbld_embedding", "piecewise_linear_embedding"), partial(by_feature, "d_embedding")
    ),
    "piecewise_linear_encoding": partial(by_feature, "n_bins"),
    "ramp_linear": lambda r: layer(torch.nn.Linear, {"out_features": 2}, [r.of_rank(2)], [2], in_features=1),
    "ensemble_scale": lambda r: (
        {"k": 3},
        [r.shape()],
        lambda x: demand(x.ndim in (2, 3)) or torch.stack([x.flatten(1)] * 3, 1),
    ),
    "batch_ensemble_linear": lambda r: layer(torch.nn.Linear, {"out_features": 2}, [r.of_rank(3)], [3], in_features=2),
    "ensemble_head": lambda r: layer(partial(torch.nn.Linear, out_features=3), {}, [r.of_rank(3)], [3], in_features=2),
    "sequence_mask": lambda r: ({}, [r.shape()], lambda x: torch.ones(len(x), x.size(1))),
    "merge_sum": partial(elementwise_merge, operator.add),
    "merge_prod": partial(elementwise_merge, operator.mul),
    "merge_cat": partial(join, torch.cat),
    "stack": partial(join, torch.stack),
    "mean": partial(reduction, "mean"),
    "sum": partial(reduction, "sum"),
    "max": partial(reduction, "amax"),
    "flatten": partial(two_axes, "flatten", "start_dim", "end_dim"),
    "transpose": partial(two_axes, "transpose", "dim0", "dim1"),
    "contiguous": lambda r: method("contiguous", [r.shape(0)]),
    "repeat": lambda r: method("repeat", [r.shape(0, 3)], repeats=r.shape(1, 4, (1, 2))),
    "cast": lambda r: method("to", [r.shape(0)], dtype=r.choice([torch.int64, torch.float64, torch.bool])),
    "one_hot": lambda r: ({"num_classes": 3}, [codes(*r.shape(0))], partial(F.one_hot, num_classes=3)),
    "fn": function,
}

# The axes whose sizes an op needs for its weights.
CHANNELS_FIRST = ("conv", "batch_norm", "group_norm")
FEATURES_LAST = ("linear", "head", "lstm", "gru", "multihead", "transformer", "ft_", "tokenizer_num")


def needed_axes(key, values, shape):
    if key in ("layer_norm", "rms_norm"):
        return range(len(shape) - values["dims"], len(shape))
    if "ensemble" in key:
        return range(1, len(shape))
    if key.startswith(("feature_scale", "parametric", "periodic", "pbld", "piecewise", "ramp")):
        return [len(shape) - 1]
    return [1] if key.startswith(CHANNELS_FIRST) else [len(shape) - 1] if key.startswith(FEATURES_LAST) else []


def real_shapes(run, shapes):
    """The shapes of what a function returns, or None if it fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = tensors_of(run(*(torch.zeros(tuple(shape), dtype=shape.dtype) for shape in shapes)))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return None
    return [tuple(output.shape) for output in outputs] if all(output.numel() for output in outputs) else None


def declared_shapes(key, values, shapes, task):
    try:
        return list(tp.nn(key, **values).shapes_out(shapes, task).values())
    except (tp.ShapeError, tp.ParamError):
        return None


def with_unknowns(r, key, values, shapes):
    """The shapes with names for some sizes that the op does not need, and each name's value.

    A size of 1 stays, as an unknown size is not taken to be 1.
    """
    hidden, sizes = [], {}
    for number, shape in enumerate(shapes):
        written = list(shape)
        for axis, size in enumerate(shape):
            if size > 1 and r.flag() and axis not in needed_axes(key, values, shape):
                written[axis] = f"n{number}_{axis}"
                sizes[written[axis]] = size
        hidden.append(tp.Shape(written, shape.dtype))
    return hidden, sizes


def evaluated(shapes, sizes):
    return [tuple(eval(str(size), {}, sizes) for size in shape) for shape in shapes]


def test_every_registered_layer_has_problems():
    assert layer_keys() == set(PROBLEMS)


@pytest.mark.parametrize("key", PROBLEMS)
def test_rule_agrees_with_pytorch(key):
    r, task, n_valid = Draw(key), tp.tsk("iris") if key.endswith("head") else None, 0
    for _ in range(4 if key in ELEMENTWISE else 8 if key in ("fn", "module") else 300 if key == "einsum" else 60):
        values, shapes, run = PROBLEMS[key](r)
        shapes = [tp.Shape(shape) for shape in shapes]
        real = real_shapes(run, shapes)
        assert declared_shapes(key, values, shapes, task) == real, (values, shapes)
        if real is None:
            continue
        n_valid += 1
        hidden, sizes = with_unknowns(r, key, values, shapes)
        declared = declared_shapes(key, values, hidden, task)
        if declared is not None:
            assert evaluated(declared, sizes) == real, (values, hidden, sizes)
            assert real_shapes(tp.nn(key, **values).to_module(hidden, task), shapes) == real, (values, hidden, sizes)
            continue
        # Only a problem that does not hold for every batch size may be refused now.
        batches = [str(shape[0]) for shape in hidden if shape and not tp.is_known(shape[0])]
        assert batches, (values, hidden)
        other = evaluated(hidden, sizes | {batches[0]: 11})
        assert not real_shapes(run, [tp.Shape(a, b.dtype) for a, b in zip(other, shapes, strict=True)]), (
            values,
            hidden,
        )
    assert n_valid >= 4
