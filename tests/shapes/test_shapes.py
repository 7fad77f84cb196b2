import operator
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torchpipes as tp
from tests.graph.support import linear
from torchpipes import Dim, Shape, nn, po
from torchpipes.shapes import sizes_conflict
from torchpipes.shapes.dim import substitute

n, m = Dim("n"), Dim("m")
batch = Dim("batch").as_batch()


@pytest.mark.parametrize("sizes", [(), (3,), (None, 2), ("batch", "seq", 8), (None, "seq - 2", 0), ("(n + 1) // 2",)])
def test_a_shape_prints_and_compares_as_written(sizes):
    shape = Shape(sizes)
    assert shape == sizes == shape
    assert (repr(shape), hash(shape)) == (repr(sizes), hash(sizes))
    assert shape != (*sizes, 1)
    assert pickle.loads(pickle.dumps(shape)) == sizes


def test_dtypes_differ_only_if_both_are_stated():
    codes = Shape((None, 2), torch.int64)
    assert codes == Shape((None, 2)) == Shape((None, 2), torch.float32) != codes
    assert Shape(codes).dtype == codes.resized(1, 3).dtype == pickle.loads(pickle.dumps(codes)).dtype == torch.int64


@pytest.mark.parametrize(
    ("size", "written"),
    [
        (n - n, 0),
        (np.int64(2) * n - n, "n"),
        (6 * n // 3, "2*n"),
        (n * m // m, "n"),
        (4 * n % 2, 0),
        (n // 2 // 2, "n // 4"),
        ((n + 2 - 3) // 2 + 1, "(n + 1) // 2"),
        (n**2, "n**2"),
        (Dim() + n, None),
    ],
)
def test_arithmetic_simplifies(size, written):
    assert size == written
    assert tp.is_known(size) == isinstance(written, int)


STEPS = st.tuples(
    st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]),
    st.sampled_from([1, 2, 3, 4, -2, "m"]),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(STEPS, max_size=4), st.integers(1, 60), st.integers(1, 9))
def test_arithmetic_and_its_printed_form_agree_with_integers(steps, n_value, m_value):
    size, expected = n, n_value
    for operation, operand in steps:
        size = operation(size, m if operand == "m" else operand)
        expected = operation(expected, m_value if operand == "m" else operand)
    assert substitute(size, {n.expr: n_value, m.expr: m_value}) == expected
    assert eval(str(size), {"n": n_value, "m": m_value}) == expected


def test_equality_is_structural_and_orderings_that_are_certain_are_decided():
    unnamed = Dim()
    assert unnamed + 1 - 1 == unnamed != Dim()
    assert n == Dim("n") != m
    assert [n == 3, n >= 1, n + 1 > n, n < 0, n <= 2 * n] == [False, True, True, False, True]


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        (3, 3, False),
        (3, 4, True),
        (n, n - 2, True),
        (n, (n + 1) // 2, True),
        (n, n + m, True),
        (2 * n, 5, True),
        (n, 2 * (n // 2), False),
        (n, 2 * (n // 2) + 1, False),
        (n, m, False),
        (n, 2 * m, False),
        (n, 7, False),
        (n // (n - m), Dim("k"), False),
        (batch, n, False),
        (batch, 7, True),
        (batch, 2 * (batch // 2), True),
    ],
)
def test_conflicts(first, second, conflict):
    assert sizes_conflict(first, second) == sizes_conflict(second, first) == conflict


@pytest.mark.parametrize("length", [None, "seq"])
@pytest.mark.parametrize(
    ("window", "fits"), [({"padding": 1}, True), ({}, False), ({"padding": 1, "stride": 2}, False)]
)
def test_relations_survive_through_a_graph(length, window, fits):
    graph = [po("nop"), nn("conv1d", out_channels=3, kernel_size=3, **window) >> nn("relu")] >> nn("merge_sum")
    if fits:
        assert graph.shapes_out([(None, 3, length)]) == {"merge_sum.output": (None, 3, length)}
    else:
        with pytest.raises(tp.ShapeError, match="merge_sum: The sizes on axis 2 must be equal"):
            graph.shapes_out([(None, 3, length)])


def test_all_inputs_share_one_batch_size():
    for shapes_in in ([("rows", 2), (None, 2)], [(None, 2), ("rows", 2)]):
        assert nn("merge_cat", dim=0).shapes_out(shapes_in) == {"output": ("2*rows", 2)}
    assert nn("matmul").shapes_out([(None, "k"), ("k", 5)]) == {"output": (None, 5)}
    doubled = nn("merge_cat", dim=0, innum=2)
    with pytest.raises(tp.ShapeError, match=r"2\*batch and batch"):
        ([doubled, po("nop")] >> nn("merge_sum")).shapes_out([(None, 2)] * 3)


def test_a_rule_may_spell_out_the_name_of_the_batch_size():
    op = tp.pipeop_torch("op", torch.nn.ReLU, shapes_out=lambda: [("rows", 4)])()
    with pytest.raises(tp.ShapeError, match="whatever the batch size"):
        (op >> nn("reshape", shape=(-1, 3))).shapes_out([("rows", 4)])


def test_a_shape_error_shows_the_path_that_led_to_it():
    graph = [linear(3) >> nn("relu"), linear(5)] >> nn("merge_sum")
    with pytest.raises(tp.ShapeError) as caught:
        graph.shapes_out([(None, 4)])
    assert str(caught.value).splitlines() == [
        "merge_sum: The sizes on axis 1 must be equal, got 3 and 5.",
        "  input1: input (None, 4) -> linear (None, 3) -> relu (None, 3)",
        "  input2: input (None, 4) -> linear_1 (None, 5)",
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "result"),
    [
        (tp.assert_shape, [(None, 2), False, True, 2], (None, 2)),
        (tp.assert_shape, [None, True], None),
        (tp.assert_shapes, [{"a": (1,)}, True], {"a": (1,)}),
        (tp.assert_ndim, [(None, 2), [2, 3]], None),
        (tp.assert_known_dims, [(None, 2, 3), [1, -1]], None),
        (tp.assert_dim_in_range, [-1, 1, (1, 2)], None),
        (tp.assert_not_batch_dim, [-1, (1, 2)], None),
        (tp.assert_positive_extent, [[1, 2.0, n - 5, None], (1,)], None),
        (tp.assert_same_batch_size, [[(None, 1), (8, 2)]], 8),
        (tp.assert_same_batch_size, [[(None, 1), ("n", 2)]], None),
        (tp.resolve_dim, [[-1, 0, 9], (1, 2, 3)], [2, 0, 9]),
        (tp.resolve_dim, [-1, (1, 2, 3), True], 3),
        (tp.common_size, [[None, "n", 3]], 3),
        (tp.common_size, [[None, "n"]], "n"),
        (tp.broadcast_shapes, [[(None, 1, None, "n"), ("b", 3, 5, 1)]], ("b", 3, 5, "n")),
        (tp.reshape_output_shape, [("n", 4, 6), (-1, 24)], ("n", 24)),
        (tp.reshape_output_shape, [("n", 4, 6), (-1, 12)], ("2*n", 12)),
        (tp.reshape_output_shape, [("n", "seq", 6), lambda shape: (shape[0], -1)], ("n", "6*seq")),
        (tp.shape_to_str, [[(None, 3), (5,)]], "[(None, 3); (5,)]"),
        (tp.shape_to_str, [{"a": (None, 3), "b": None}], "[a: (None, 3); b: (<unknown>)]"),
    ],
)
def test_helpers(function, arguments, result):
    assert function(*arguments) == result


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        *((Shape, [(size,)], "whole number from 0") for size in (-1, 2.0, True, (1,))),
        *((Shape, [sizes], "tuple of sizes") for sizes in (4, "seq", None)),
        *((Shape, [(text,)], "must be a name, or a formula") for text in ("", "a b", "f(n)", "n / 2", "1 // 0")),
        (Shape, [(1,), "int64"], "one of torch's"),
        (Dim, ["a b"], "identifier"),
        (operator.gt, [n, 3], "is_known"),
        (operator.lt, [n, m], "is_known"),
        (operator.truediv, [n, 2], "use //"),
        (operator.mul, [n, 0.5], "whole numbers"),
        (operator.floordiv, [n, 0], "by zero"),
        (operator.pow, [n, -1], "whole power"),
        (range, [n], "known size is needed"),
        (tp.assert_shape, [(3, 2), False, True], "must be unknown"),
        (tp.assert_shape, [(None, 2), False, False], "must be known"),
        (tp.assert_shapes, [[]], "non-empty list"),
        (tp.assert_shapes, [[(1,)], True], "non-empty dict"),
        (tp.assert_ndim, [(None, 2), [3, 4], "op"], "^op: .* 3 or 4 axes"),
        (tp.assert_ndim, [(None, 2), None, None, 3], "at least 3"),
        (tp.assert_ndim, [(None, 2), None, None, None, 1], "at most 1"),
        (tp.assert_known_dims, [(2, "n"), -1, "the width"], r"the width \(axis -1\) must be known"),
        (tp.assert_known_dims, [(), -1], "Axis -1 is out of range"),
        (tp.assert_dim_in_range, [-3, -1, (1, 2)], "Axis -3 is out of range"),
        (tp.assert_not_batch_dim, [-2, (1, 2)], "is the batch axis"),
        (tp.assert_positive_extent, [[n, 0], (1,)], "output size of 0"),
        (tp.assert_positive_extent, [float("inf"), (1,)], "output size of inf"),
        (tp.assert_same_ndim, [[(1,), (1, 2)]], "same number of axes"),
        (tp.assert_same_batch_size, [[(2, 1), (3, 1)]], "got 2 and 3"),
        (tp.broadcast_shapes, [[("n",), ("n - 2",)]], "got n and n - 2"),
        (tp.reshape_output_shape, [(None, 4, 6), (-1, 25)], "whatever the batch size"),
        (tp.reshape_output_shape, [(None, 4, 6), (2, 24)], "whatever the batch size"),
        (tp.reshape_output_shape, [(None, 4), (-1, -1)], "at most one -1"),
    ],
)
def test_refusals(function, arguments, message):
    with pytest.raises(tp.ShapeError, match=message):
        function(*arguments)
