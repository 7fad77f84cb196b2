"""Symbolic sizes and shapes, and the checks that shape rules are made of. Needs no torch."""

from torchpipes.shapes.assertions import (
    assert_dim_in_range,
    assert_known_dims,
    assert_ndim,
    assert_not_batch_dim,
    assert_positive_extent,
    assert_same_batch_size,
    assert_same_ndim,
    assert_shape,
    assert_shapes,
    resolve_dim,
    valid_axis,
)
from torchpipes.shapes.dim import Dim, Size, is_known
from torchpipes.shapes.relations import common_size, sizes_conflict
from torchpipes.shapes.rules import broadcast_shapes, reshape_output_shape
from torchpipes.shapes.shape import Shape, ShapeLike, Shapes, shape_to_str

__all__ = [
    "Dim",
    "Shape",
    "ShapeLike",
    "Shapes",
    "Size",
    "assert_dim_in_range",
    "assert_known_dims",
    "assert_ndim",
    "assert_not_batch_dim",
    "assert_positive_extent",
    "assert_same_batch_size",
    "assert_same_ndim",
    "assert_shape",
    "assert_shapes",
    "broadcast_shapes",
    "common_size",
    "is_known",
    "reshape_output_shape",
    "resolve_dim",
    "shape_to_str",
    "sizes_conflict",
    "valid_axis",
]
