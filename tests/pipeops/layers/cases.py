"""At least one case for each layer op, with the same computation written in plain PyTorch."""

# ruff: noqa: E501 (one case a line)

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torchpipes as tp


def codes(*sizes):
    return tp.Shape(sizes, torch.int64)


def tensors_of(output):
    return (
        list(output.values()) if isinstance(output, dict) else list(output) if isinstance(output, tuple) else [output]
    )


def layer_keys():
    """The built-in layer ops, without those that other tests register, and the one of tests/vision."""
    return {key.removeprefix("nn_") for key in tp.mlr_pipeops._builtins if key.startswith("nn_")} - {"backbone"}


def example_inputs(shapes, batch=3, other=9):
    """Tensors of these shapes. Codes are 0 or 1."""
    generator, tensors = torch.Generator().manual_seed(0), []
    for shape in map(tp.Shape, shapes):
        sizes = [size if tp.is_known(size) else other if axis else batch for axis, size in enumerate(shape)]
        numbers = 3 * torch.randn(sizes, generator=generator)
        tensors.append(numbers if shape.dtype in (None, torch.float32) else (numbers > 0).to(shape.dtype))
    return tensors


class Case(NamedTuple):
    """`by_hand` takes the op's module, for its weights, and then the inputs. It describes eval mode."""

    key: str
    values: dict
    shapes: list
    by_hand: Callable

    @property
    def task(self):
        return tp.tsk("iris") if self.key.endswith("head") else None

    def op(self):
        return tp.nn(self.key, id="layer", **self.values)

    def network(self):
        """In eval mode, with all weights and statistics away from their initial values."""
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            network = self.op().to_module(self.shapes, self.task).eval()
            for tensor in network.state_dict().values():
                if tensor.is_floating_point():
                    tensor += 0.2 * torch.rand_like(tensor)
        return network


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdim=True)) / (x.var(axes, correction=0, keepdim=True) + eps).sqrt()


def normed(m, x):
    return standardized(x, -1) * m.weight + m.bias


def dense(m, x):
    return x @ m.weight.T + m.bias


def batch_normed(m, x):
    y = (x.movedim(1, -1) - m.running_mean) / (m.running_var + 0.1).sqrt() * m.weight + m.bias
    return y.movedim(-1, 1)


def attended(m, query, key, value, hidden=None):
    """The output, and the weights of the two heads."""
    maps = (
        (m.q_proj_weight, m.k_proj_weight, m.v_proj_weight) if m.in_proj_weight is None else m.in_proj_weight.chunk(3)
    )
    projections = zip((query, key, value), maps, m.in_proj_bias.chunk(3), strict=True)
    q, k, v = ((x @ w.T + b).unflatten(-1, (2, -1)).transpose(1, 2) for x, w, b in projections)
    scores = q @ k.mT / q.size(-1) ** 0.5
    weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
    return dense(m.out_proj, (weights @ v).transpose(1, 2).flatten(2)), weights


def encoded(m, x, hidden=None):
    x = normed(m.norm1, x + attended(m.self_attn, x, x, x, hidden)[0])
    return normed(m.norm2, x + dense(m.linear2, dense(m.linear1, x).relu()))


def ft_feed_forward(m, x):
    value, gate = dense(m.ffn[0], x).chunk(2, -1)
    return dense(m.ffn[3], value * gate.relu())


def ft_prenormalized(m, x):
    keys = normed(m.attention_norm, x)
    x = x[:, -1:] + attended(m.attention, keys[:, -1:], keys, keys)[0]
    return x + ft_feed_forward(m, normed(m.ffn_norm, x))


def ft_postnormalized(m, x):
    x = normed(m.attention_norm, x + attended(m.attention, x, x, x)[0])
    return normed(m.ffn_norm, x + ft_feed_forward(m, x))


def final_states(m, x):
    states = m(x)[1]
    return torch.cat(list((states[0] if isinstance(states, tuple) else states)[-2:]), dim=1)


def unrolled(step, n_states):
    def run(m, x):
        states, outputs = [x.new_zeros(len(x), m.hidden_size)] * n_states, []
        for position in x.unbind(1):
            given, kept = position @ m.weight_ih_l0.T + m.bias_ih_l0, states[0] @ m.weight_hh_l0.T + m.bias_hh_l0
            states = step(given, kept, states[-1])
            outputs.append(states[0])
        return torch.stack(outputs, 1)

    return run


def lstm_step(given, kept, cell):
    enter, stay, new, leave = (given + kept).chunk(4, 1)
    cell = stay.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def gru_step(given, kept, state):
    reset, update, _ = (given + kept).sigmoid().chunk(3, 1)
    return [torch.lerp((given.chunk(3, 1)[2] + reset * kept.chunk(3, 1)[2]).tanh(), state, update)]


def shifted(x, by=1.0):
    return x + by


def rows_flat(shape):
    return (shape[0], -1)


def window_cases(rank):
    shapes, name = [(None, 4, *[None] * rank)], f"{rank}d"
    conv, transposed, maximum, mean, adaptive = (
        getattr(F, stem + name) for stem in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
    )
    kernel = {"out_channels": 2, "kernel_size": 3}
    return [
        Case(f"conv{name}", {**kernel, "stride": 2, "groups": 2}, shapes, lambda m, x: conv(x, m.weight, m.bias, 2, 0, 1, 2)),
        Case(f"conv_transpose{name}", {**kernel, "stride": 2, "output_padding": 1}, shapes, lambda m, x: transposed(x, m.weight, m.bias, 2, 0, 1)),
        Case(f"max_pool{name}", {"kernel_size": 2, "ceil_mode": True, "return_indices": True}, shapes, lambda m, x: maximum(x, 2, ceil_mode=True, return_indices=True)),
        Case(f"avg_pool{name}", {"kernel_size": 3, "padding": 1, "count_include_pad": False}, shapes, lambda m, x: mean(x, 3, 3, 1, False, False)),
        Case(f"adaptive_avg_pool{name}", {"output_size": 2}, shapes, lambda m, x: adaptive(x, 2)),
        Case(f"batch_norm{name}", {"eps": 0.1}, shapes, batch_normed),
    ]  # fmt: skip


ELEMENTWISE = {
    "identity": ({}, lambda x: x),
    "dropout": ({"p": 0.3}, lambda x: x),
    "relu": ({}, lambda x: x.clamp(min=0)),
    "relu6": ({}, lambda x: x.clamp(0, 6)),
    "selu": ({}, lambda x: 1.0507009873554805 * x.where(x > 0, 1.6732632423543772 * x.expm1())),
    "sigmoid": ({}, lambda x: 1 / (1 + (-x).exp())),
    "log_sigmoid": ({}, lambda x: -(-x).exp().log1p()),
    "hardsigmoid": ({}, lambda x: (x / 6 + 0.5).clamp(0, 1)),
    "tanh": ({}, lambda x: x.sinh() / x.cosh()),
    "tanhshrink": ({}, lambda x: x - x.tanh()),
    "softsign": ({}, lambda x: x / (1 + x.abs())),
    "silu": ({}, lambda x: x * x.sigmoid()),
    "mish": ({}, lambda x: x * x.exp().log1p().tanh()),
    "elu": ({"alpha": 2}, lambda x: x.where(x > 0, 2 * x.expm1())),
    "celu": ({"alpha": 2}, lambda x: x.where(x > 0, 2 * (x / 2).expm1())),
    "leaky_relu": ({"negative_slope": 0.3}, lambda x: x.where(x > 0, 0.3 * x)),
    "gelu": ({}, lambda x: x * torch.special.ndtr(x)),
    "hardshrink": ({"lambd": 2}, lambda x: x * (x.abs() > 2)),
    "softshrink": ({"lambd": 2}, lambda x: x - x.clamp(-2, 2)),
    "softplus": ({"beta": 0.5}, lambda x: 2 * (x / 2).exp().log1p()),
    "threshold": ({"threshold": 1, "value": -7}, lambda x: x.where(x > 1, -7)),
    "hardtanh": ({"min_val": -2, "max_val": 3}, lambda x: x.clamp(-2, 3)),
    "rrelu": ({"lower": 0.1, "upper": 0.3}, lambda x: x.where(x > 0, 0.2 * x)),
}

ROWS, SEQUENCES, CUBES = (None, 4), (None, "seq", 4), (None, 2, 6)
FT = {"attention_n_heads": 2, "ffn_d_hidden": 5}
ENCODER = {"nhead": 2, "dim_feedforward": 5}
STACKED = {"hidden_size": 3, "num_layers": 2, "bidirectional": True, "return_sequences": False}


def angles(m, x):
    return 2 * torch.pi * torch.einsum("bf,fn->bfn", x, m.frequencies)


def by_feature(m, entries):
    return torch.einsum("bfn,fdn->bfd", entries, m.weight) + m.bias


def periodic(m, x):
    return by_feature(m, torch.dstack([angles(m, x).cos(), angles(m, x).sin()]))


def bin_shares(m, x):
    return F.hardtanh((x[..., None] - m.edges[:, :-1]) * m.slopes, 0, 1)


CASES = [
    *(Case(key, values, [SEQUENCES], lambda m, x, f=f: f(x)) for key, (values, f) in ELEMENTWISE.items()),
    *(case for rank in (1, 2, 3) for case in window_cases(rank)),
    Case("conv1d", {"out_channels": 2, "kernel_size": 3, "padding": "same", "padding_mode": "circular"}, [(None, 4, None)], lambda m, x: F.conv1d(torch.cat([x[..., -1:], x, x[..., :1]], -1), m.weight, m.bias)),
    Case("prelu", {"num_parameters": 4}, [ROWS], lambda m, x: x.where(x > 0, m.weight * x)),
    Case("softmax", {"dim": 1}, [SEQUENCES], lambda m, x: x.exp() / x.exp().sum(1, keepdim=True)),
    Case("log_softmax", {}, [SEQUENCES], lambda m, x: x - x.logsumexp(-1, keepdim=True)),
    Case("glu", {"dim": 1}, [CUBES], lambda m, x: x[:, :1] * x[:, 1:].sigmoid()),
    Case("reglu", {}, [CUBES], lambda m, x: x[..., :3] * x[..., 3:].relu()),
    Case("geglu", {}, [CUBES], lambda m, x: x[..., :3] * F.gelu(x[..., 3:])),
    Case("linear", {"out_features": 3}, [SEQUENCES], dense),
    Case("head", {}, [ROWS], dense),
    Case("layer_norm", {"dims": 2}, [CUBES], lambda m, x: standardized(x, (1, 2)) * m.weight + m.bias),
    Case("rms_norm", {"eps": 0.1}, [SEQUENCES], lambda m, x: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * m.weight),
    Case("group_norm", {"num_groups": 2}, [(None, 6)], lambda m, x: standardized(x.view(-1, 2, 3), -1).flatten(1) * m.weight + m.bias),
    Case("lstm", {"hidden_size": 3}, [SEQUENCES], unrolled(lstm_step, 2)),
    Case("lstm", STACKED, [SEQUENCES], final_states),
    Case("gru", {"hidden_size": 3}, [SEQUENCES], unrolled(gru_step, 1)),
    Case("gru", STACKED, [SEQUENCES], final_states),
    Case("gru", {"hidden_size": 3, "return_sequences": False}, [SEQUENCES], final_states),
    Case("multihead_attention", {"num_heads": 2}, [SEQUENCES], lambda m, x: attended(m, x, x, x)[0]),
    Case("multihead_attention", {"num_heads": 2, "mode": "cross", "need_weights": True, "avg_weights": False}, [SEQUENCES, CUBES], lambda m, q, k: attended(m, q, k, k)),
    Case("multihead_attention", {"num_heads": 2, "mode": "general"}, [SEQUENCES, CUBES, (None, 2, 3)], lambda m, *x: attended(m, *x)[0]),
    Case("transformer_encoder_layer", ENCODER, [SEQUENCES], encoded),
    Case("transformer_encoder_layer", {**ENCODER, "is_causal": True}, [SEQUENCES], lambda m, x: encoded(m, x, torch.arange(9) > torch.arange(9)[:, None])),
    Case("transformer_encoder_layer", {**ENCODER, "src_key_padding_mask": True}, [SEQUENCES, tp.Shape((None, "seq"), torch.bool)], lambda m, x, mask: encoded(m, x, mask[:, None, None])),
    Case("ft_transformer_block", {**FT, "query_idx": -1}, [SEQUENCES], ft_prenormalized),
    Case("ft_transformer_block", {**FT, "prenormalization": False}, [SEQUENCES], ft_postnormalized),
    Case("ft_cls", {}, [SEQUENCES], lambda m, x: torch.cat([x, m.weight.repeat(len(x), 1, 1)], 1)),
    Case("embedding", {"num_embeddings": 5, "embedding_dim": 3}, [codes(None, "seq")], lambda m, x: m.weight[x]),
    Case("tokenizer_num", {"d_token": 3}, [ROWS], lambda m, x: torch.einsum("bf,fd->bfd", x, m.weight) + m.bias),
    Case("tokenizer_categ", {"d_token": 3, "cardinalities": (3, 2)}, [codes(None, 2)], lambda m, x: m.weight[x + torch.tensor([0, 3])] + m.bias),
    Case("smooth_clip", {"limit": 2.0}, [ROWS], lambda m, x: x / (1 + (x / 2) ** 2).sqrt()),
    Case("feature_scale", {}, [SEQUENCES], lambda m, x: x @ m.weight.diag()),
    Case("parametric_activation", {"activation": "mish"}, [SEQUENCES], lambda m, x: (1 - m.weight) * x + m.weight * F.mish(x)),
    Case("periodic_embedding", {"d_embedding": 3, "n_frequencies": 2}, [ROWS], periodic),
    Case("periodic_embedding", {"d_embedding": 3, "n_frequencies": 2, "lite": True}, [ROWS], periodic),
    Case("pbld_embedding", {}, [ROWS], lambda m, x: torch.dstack([by_feature(m, (angles(m, x) + m.phases).cos()), x])),
    Case("piecewise_linear_encoding", {"n_bins": 5}, [ROWS], bin_shares),
    Case("piecewise_linear_embedding", {"n_bins": 5, "d_embedding": 3}, [ROWS], lambda m, x: by_feature(m, bin_shares(m, x)) + x[..., None] * m.direction),
    Case("ramp_linear", {"out_features": 3, "n_ramps": 9}, [ROWS], lambda m, x: ((x[:, m.sources] * m.slopes + m.offsets).clip(m.lows, m.highs) * m.scale[m.sources]) @ m.weight + m.bias),
    Case("ensemble_scale", {"k": 3}, [ROWS, CUBES], lambda m, a, b: torch.einsum("bf,kf->bkf", torch.hstack([a, b.flatten(1)]), m.weight)),
    Case("batch_ensemble_linear", {"out_features": 5}, [CUBES], lambda m, x: torch.einsum("bki,ki,oi,ko->bko", x, m.input_scale, m.weight, m.output_scale) + m.bias),
    Case("ensemble_head", {}, [CUBES], by_feature),
    Case("merge_sum", {}, [SEQUENCES, SEQUENCES, (None, 1, 4)], lambda m, a, b, c: a + b + c),
    Case("merge_prod", {"innum": 2}, [ROWS, (None, 1)], lambda m, a, b: a * b),
    Case("merge_cat", {"dim": 1}, [SEQUENCES, (None, 2, 4)], lambda m, a, b: torch.hstack([a, b])),
    Case("stack", {"dim": -1}, [ROWS, ROWS], lambda m, a, b: torch.dstack([a, b])),
    Case("sequence_mask", {}, [codes(None, "seq")], lambda m, x: torch.ones(x.shape, dtype=torch.bool)),
    Case("mean", {"dim": 1}, [SEQUENCES], lambda m, x: x.sum(1) / x.size(1)),
    Case("sum", {"dim": (1, -1), "keepdim": True}, [SEQUENCES], lambda m, x: x.sum(1).sum(1)[:, None, None]),
    Case("max", {"dim": 1}, [SEQUENCES], lambda m, x: x.max(1).values),
    Case("reshape", {"shape": (-1, 3, 4)}, [CUBES], lambda m, x: x.reshape(len(x), 3, 4)),
    Case("reshape", {"shape": rows_flat}, [SEQUENCES], lambda m, x: x.flatten(1)),
    Case("view", {"shape": (-1, 12)}, [CUBES], lambda m, x: x.flatten(1)),
    Case("flatten", {}, [SEQUENCES], lambda m, x: x.reshape(len(x), -1)),
    Case("transpose", {"dim0": 1, "dim1": -1}, [SEQUENCES], lambda m, x: x.mT),
    Case("permute", {"dims": (2, 0, 1)}, [SEQUENCES], lambda m, x: x.movedim(2, 0)),
    Case("contiguous", {}, [SEQUENCES], lambda m, x: x),
    Case("expand", {"size": (-1, 3)}, [(None, 1)], lambda m, x: torch.hstack([x, x, x])),
    Case("repeat", {"repeats": (1, 2, 1)}, [SEQUENCES], lambda m, x: torch.hstack([x, x])),
    Case("squeeze", {}, [(None, 1, "seq", 1)], lambda m, x: x[:, 0, :, 0]),
    Case("unsqueeze", {"dim": -1}, [SEQUENCES], lambda m, x: x[..., None]),
    Case("cast", {"dtype": torch.float64}, [ROWS], lambda m, x: x.double()),
    Case("narrow", {"dim": 1, "start": -3, "length": 2}, [SEQUENCES], lambda m, x: x[:, -3:-1]),
    Case("select", {"dim": 1, "index": -1}, [SEQUENCES], lambda m, x: x[:, -1]),
    Case("split", {"sections": (1, 3)}, [SEQUENCES], lambda m, x: (x[..., :1], x[..., 1:])),
    Case("gather", {"dim": 1}, [ROWS, codes(None, 6)], lambda m, x, i: x[torch.arange(len(x))[:, None], i]),
    Case("scatter", {"dim": 1}, [ROWS, codes(None, 1), (None, 1)], lambda m, x, i, new: x.where(torch.arange(4) != i, new)),
    Case("scatter", {"dim": 1, "value": 7}, [ROWS, codes(None, 1)], lambda m, x, i: x.where(torch.arange(4) != i, 7)),
    Case("one_hot", {"num_classes": 3}, [codes(None, "seq")], lambda m, x: torch.eye(3, dtype=torch.int64)[x]),
    Case("matmul", {}, [SEQUENCES, (None, 4, 2)], lambda m, a, b: (a[..., None] * b[:, None]).sum(2)),
    Case("einsum", {"equation": "b...d,bd->b..."}, [SEQUENCES, ROWS], lambda m, a, b: (a * b[:, None]).sum(2)),
    Case("einsum", {"equation": "bii,,bj->bj"}, [(None, 2, 2), (), ROWS], lambda m, a, b, c: b * (a[:, :1, 0] + a[:, 1:, 1]) * c),
    Case("fn", {"fn": shifted, "by": 2.0}, [SEQUENCES], lambda m, x: x + 2),
    Case("fn", {"fn": torch.sin}, [SEQUENCES], lambda m, x: x.sin()),
    Case("module", {"module": torch.nn.InstanceNorm1d}, [(None, 4, "seq")], lambda m, x: standardized(x, -1)),
    Case("block", {"block": tp.nn("linear", out_features=3) >> tp.nn("tanh"), "n_blocks": 2}, [SEQUENCES], lambda m, x: dense(m[1].linear, dense(m[0].linear, x).tanh()).tanh()),
]  # fmt: skip

CASE_IDS = [case.key for case in CASES]
