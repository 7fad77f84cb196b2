"""Matrix products and Einstein sums."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import pydantic
import torch
from pydantic import Field

from torchpipes import params
from torchpipes.errors import ShapeError
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.graph.weightless import FLOATS
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Method, OptionalTask, builtin, common_dtype, required_dtype
from torchpipes.pipeops.layers.merge import VariadicLayer
from torchpipes.shapes import Shape, Shapes, Size, assert_ndim, common_size
from torchpipes.shapes.rules import broadcast_size

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def _broadcast_from_right(shapes: Sequence[Sequence[Size]], what: str) -> list[Size]:
    aligned = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [broadcast_size(sizes, what) for sizes in aligned][::-1]


@builtin
class Matmul(PipeOpTorch):
    """The matrix product of the last two axes, as `torch.matmul`. The axes before them broadcast."""

    default_id = "nn_matmul"
    inname = ("input", "other")

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        left, right = shapes_in
        for shape in shapes_in:
            assert_ndim(shape, min=1)
        common_size([left[-1], right[-2:][0]], "The inner sizes")
        stacked = _broadcast_from_right([left[:-2], right[:-2]], "The sizes before the matrices")
        return [Shape((*stacked, *left[-2:-1], *right[-2:][1:]), required_dtype(shapes_in, "The factors"))]

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        return Method("matmul")


class EinsteinSum(torch.nn.Module):
    """Applies `torch.einsum` to its inputs."""

    def __init__(self, equation: str) -> None:
        super().__init__()
        self.equation = equation

    def forward(self, *operands: torch.Tensor) -> torch.Tensor:
        # With opt_einsum installed, torch.einsum plans three or more operands on plain ints, which fixes the batch.
        if torch.compiler.is_exporting():
            product: torch.Tensor = torch.ops.aten.einsum(self.equation, operands)
            return product
        return torch.einsum(self.equation, *operands)

    def extra_repr(self) -> str:
        return repr(self.equation)


def _parse(equation: str) -> tuple[list[str], str]:
    """The inputs' subscripts and the output's, which is filled in if it was left out."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not all(re.fullmatch(_TERM, term) for term in (*terms, output)):
        raise ValueError("write letters and at most one '...' for each operand, as in 'bij,bjk->bik'")
    counts = Counter(filter(str.isalpha, inputs))
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    for letter in filter(str.isalpha, output):
        if letter not in counts or output.count(letter) > 1:
            raise ValueError(f"the output's {letter!r} must occur once there, and in some input")
    return terms, output


@builtin
class Einsum(VariadicLayer):
    """Sums of products by subscripts, as `torch.einsum`, of any number of inputs."""

    default_id, module_generator = "nn_einsum", EinsteinSum

    class Params(params.Params):
        equation: str = Field(max_length=1000)

        @pydantic.field_validator("equation")
        @classmethod
        def _parses(cls, equation: str) -> str:
            _parse(equation)
            return equation

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        terms, output = _parse(param_vals.equation)
        if len(terms) != len(shapes_in):
            raise ShapeError(f"The equation has {len(terms)} operands, but the op has {len(shapes_in)} inputs.")
        operands = [_subscripted(term, shape) for term, shape in zip(terms, shapes_in, strict=True)]
        dots = _broadcast_from_right([dots for _, dots in operands], "The sizes under '...'")
        sizes = {
            letter: broadcast_size([own[letter] for own, _ in operands if letter in own], f"The sizes of {letter!r}")
            for letter in filter(str.isalpha, "".join(terms))
        }
        # A sum over two operands is a matrix product, which converts no dtype. Other products do.
        if len(operands) == 2 and any(
            letter not in output and all(own.get(letter, 1) != 1 for own, _ in operands) for letter in sizes
        ):
            required_dtype(shapes_in, "The factors")
        before, has_dots, after = output.partition("...")
        result = [
            *(sizes[letter] for letter in before),
            *(dots if has_dots else ()),
            *(sizes[letter] for letter in after),
        ]
        return [Shape(result, common_dtype(shapes_in) if shapes_in[0].dtype in FLOATS else None)]


def _subscripted(term: str, shape: Shape) -> tuple[dict[str, Size], Sequence[Size]]:
    """One operand's size for each letter, and its sizes under the dots."""
    before, has_dots, after = term.partition("...")
    n_dots = len(shape) - len(before) - len(after)
    if n_dots < 0 or (n_dots and not has_dots):
        raise ShapeError(f"The subscripts {term!r} do not match the {len(shape)} axes of {shape}.")
    lettered = [*shape[: len(before)], *shape[len(before) + n_dots :]]
    sizes: dict[str, Size] = {}
    for letter, size in zip(before + after, lettered, strict=True):
        sizes[letter] = common_size([sizes.get(letter, size), size], f"The sizes of {letter!r} in {term!r}")
    return sizes, shape[len(before) : len(before) + n_dots]
