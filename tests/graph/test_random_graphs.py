import torch
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close

import torchpipes as tp
from tests.graph.support import linear
from torchpipes import nn

STEPS = st.tuples(
    st.sampled_from(["linear", "tanh", "merge_sum", "merge_prod", "merge_cat"]),
    st.lists(st.integers(0, 20), min_size=1, max_size=3),
    st.integers(1, 3),
)
BY_HAND = {
    "linear": lambda xs, weights, id: xs[0] @ weights[f"{id}.weight"].T + weights[f"{id}.bias"],
    "tanh": lambda xs, *_: xs[0].tanh(),
    "merge_sum": lambda xs, *_: torch.stack(xs).sum(0),
    "merge_prod": lambda xs, *_: torch.stack(xs).prod(0),
    "merge_cat": lambda xs, *_: torch.cat(xs, -1),
}


def random_graph(input_widths, steps):
    """A graph in which each step reads earlier ops, and its steps as (id, key, source ids)."""
    widths = {f"x{number}": width for number, width in enumerate(input_widths)}
    graph, plan = tp.gunion(tp.po("nop", id=id) for id in widths), []
    for number, (key, picks, width) in enumerate(steps):
        id, sources = f"op{number}", [list(widths)[pick % len(widths)] for pick in picks]
        if key == "merge_cat":
            widths[id] = sum(widths[source] for source in sources)
        else:
            sources = [one for one in sources if widths[one] == widths[sources[0]]] if "merge" in key else sources[:1]
            widths[id] = width if key == "linear" else widths[sources[0]]
        graph.add_pipeop(linear(width, id=id) if key == "linear" else nn(key, id=id))
        for source in sources:
            graph.add_edge(source, id)
        plan.append((id, key, sources))
    return graph, plan


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.lists(STEPS, min_size=1, max_size=10), st.booleans())
def test_shapes_values_and_gradients_equal_plain_pytorch(input_widths, steps, is_chained):
    graph, plan = random_graph(input_widths, steps)
    graph = graph >> None if is_chained else graph
    shapes_in = [("batch", "seq", width) for width in input_widths]
    torch.manual_seed(0)
    net = graph.to_module(shapes_in).double()
    inputs = [torch.randn(2, 5, width, dtype=torch.float64, requires_grad=True) for width in input_widths]

    weights = dict(net.named_parameters())
    values = {f"x{number}": tensor for number, tensor in enumerate(inputs)}
    for id, key, sources in plan:
        values[id] = BY_HAND[key]([values[source] for source in sources], weights, id)
    used = {source for _, _, sources in plan for source in sources}
    expected = {f"{id}.output": value for id, value in values.items() if id not in used}

    actual = net(*inputs) if len(expected) > 1 else dict.fromkeys(expected, net(*inputs))
    assert_close(actual, expected)
    assert graph.shapes_out(shapes_in) == {name: ("batch", "seq", y.shape[-1]) for name, y in actual.items()}
    losses = [sum(y.square().sum() for y in outputs.values()) for outputs in (actual, expected)]
    assert_close(*(torch.autograd.grad(loss, [*inputs, *weights.values()]) for loss in losses))
