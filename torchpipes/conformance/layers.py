"""Does a layer op behave as it declares?"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchpipes.conformance.trials import copies
from torchpipes.data.task import Task
from torchpipes.errors import GraphError, ShapeError, TrainingError
from torchpipes.graph.graph import Graph
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.tracing import example_tensor
from torchpipes.graph.weightless import dtype_guesses
from torchpipes.origins import is_from_torch
from torchpipes.runtime.randomness import seeded
from torchpipes.shapes import Shape, is_known
from torchpipes.shapes.dim import BatchSymbol
from torchpipes.shapes.shape import symbols_in
from torchpipes.tape.masks import Masks
from torchpipes.tape.program import Program, SplitNetwork

_N_PASSES = 3
_BATCH_SIZES = (3, 2, 5)


def check_layers(name: str, graph: Graph, shapes_in: Any, task: Task | None) -> None:
    """See `check_pipeop`."""
    recipe = graph.recipe(shapes_in, task)
    accepted = itertools.islice(_accepted_shapes(graph, recipe, task, _BATCH_SIZES), _N_PASSES)
    examples = [_runnable(name, recipe, shapes) for shapes in accepted]
    if not examples:
        raise ShapeError(f"{name}: no values for the unknown sizes were found that the op accepts. State them.")
    for inputs in examples:
        _check_pass(name, recipe, inputs)
    for shapes in itertools.islice(_accepted_shapes(graph, recipe, task, [1]), 1):
        one_row = _example(shapes, [tensor.dtype for tensor in examples[0]])
        recipe.checked_forward(recipe.build().eval(), one_row)
    for n_fits in (1, 2):
        _check_rules(name, recipe, examples[0], n_fits)
    for twin in copies(name, graph):
        _check_copy(name, recipe, twin.recipe(shapes_in, task), examples[0])


def _accepted_shapes(graph: Graph, recipe: Recipe, task: Task | None, batches: Sequence[int]) -> Iterator[list[Shape]]:
    """Known input shapes to which the op's own rule has no objection, with ever other sizes."""
    shapes = [layer.shapes_out["output"] for layer in recipe.inputs]
    for values in _assignments(shapes, batches):
        try:
            concrete = [shape.substitute(values) for shape in shapes]
            graph.shapes_out(concrete, task)
        except ShapeError:
            continue
        yield concrete


def _assignments(shapes: Sequence[Shape], batches: Sequence[int]) -> Iterator[dict[Any, int]]:
    """Distinct sizes, odd and even; then rounder and larger ones; then equal ones; then those that are known."""
    symbols = symbols_in(shapes)
    known = sorted({size for shape in shapes for size in shape if is_known(size) and size > 1})
    spreads = [(7, 3), (12, 5), (17, 2), (24, 12), (48, 24), (96, 48), (240, 48), (7, 0), (12, 0), (17, 0), (48, 0)]
    for (start, step), batch in zip([*spreads, *((size, 0) for size in known * 2)], itertools.cycle(batches)):
        yield {s: batch if isinstance(s, BatchSymbol) else start + step * n for n, s in enumerate(symbols)}


def _example(shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
    return [example_tensor(list(map(int, shape)), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _runnable(name: str, recipe: Recipe, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    """Tensors of these shapes, in the first dtypes under which the module runs."""
    errors = []
    for dtypes in dtype_guesses(shape.dtype for shape in shapes):
        tensors = _example(shapes, dtypes)
        given = [tensor.clone() for tensor in tensors]
        try:
            recipe.checked_forward(recipe.build(), given)
        except TrainingError as error:
            errors.append(error)
            continue
        if not all(map(torch.equal, tensors, given)):
            raise GraphError(f"{name} changes its input in place, as through .data or .numpy(). Work on a copy.")
        return tensors
    raise errors[0]


def _check_pass(name: str, recipe: Recipe, inputs: list[torch.Tensor]) -> None:
    network = recipe.build()
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    outputs = _tensors(network(*leaves))
    floats = [output for output in outputs if output.is_floating_point()]
    learnable = {
        **{f"input {number}": leaf for number, leaf in enumerate(leaves, start=1) if leaf.requires_grad},
        **{f"weight {key}": weight for key, weight in network.named_parameters() if weight.requires_grad},
    }
    total = sum((output * torch.randn_like(output)).sum() for output in floats)
    if isinstance(total, torch.Tensor) and total.requires_grad:
        try:
            total.backward()
        except RuntimeError as error:
            raise GraphError(f"{name}: the backward pass fails: {error}") from error
    for what, tensor in learnable.items() if floats else ():
        if tensor.grad is None:
            raise GraphError(f"{name}: no gradient reaches the {what}. Is it detached, or unused?")
        if all(output.isfinite().all() for output in floats) and not tensor.grad.isfinite().all():
            raise GraphError(f"{name}: the gradient of the {what} is not finite.")
    network.eval()
    if not _equal(*(recipe.checked_forward(network, inputs) for _ in range(2))):
        raise GraphError(f"{name}: two passes in eval mode differ. Draw random numbers only if self.training.")


def _check_rules(name: str, recipe: Recipe, inputs: list[torch.Tensor], n_fits: int) -> None:
    """Compare a replay of hand-written rules with autograd, for one fit or for a stack."""
    splits = [SplitNetwork(recipe.build().eval()) for _ in range(n_fits)]
    if splits[0].has_front or all(map(is_from_torch, splits[0].tail.values())):
        return
    by_place = list(zip(*(split.network.parameters() for split in splits), strict=True))
    for weights in by_place:  # at equal distances in one memory, as in a stack
        values = torch.stack(weights).detach()
        values += 0.1 * torch.randn_like(values)
        for weight, value, grad in zip(weights, values, torch.zeros_like(values), strict=True):
            weight.data, weight.grad = value, grad
    leaves = [torch.cat([one, one.flip(0)][:n_fits]).requires_grad_(one.is_floating_point()) for one in inputs]
    by_fit = zip(splits, *(leaf.chunk(n_fits) for leaf in leaves), strict=True)
    output = torch.cat([split.network(*own) for split, *own in by_fit])
    if output.dtype != torch.float32 or not output.requires_grad or len(output) != len(leaves[0]):
        return
    given = splits[0].front(*leaves)
    program = Program(splits, given, [Masks() for _ in splits])
    found = {"output": program.run_forward(given).clone()}
    program.output_grad.normal_()
    for call in program.backward:
        call()
    learnable = {f"gradient of input {at + 1}": (given[at], grad) for at, grad in program.input_grads.items()}
    for key, weight in splits[-1].network.named_parameters():
        learnable |= {f"gradient of {key}": (weight, weight.grad)} if weight.requires_grad else {}  # type: ignore[dict-item]
    grads = torch.autograd.grad(output, [tensor for tensor, _ in learnable.values()], program.output_grad)
    found |= {what: grad for what, (_, grad) in learnable.items()}
    for (what, value), expected in zip(found.items(), (output, *grads), strict=True):
        if value.shape != expected.shape or not torch.allclose(value, expected, rtol=1e-3, atol=1e-3):
            raise GraphError(f"{name}: its rule gives another {what} than autograd{' in a stack' * (n_fits > 1)}.")


def _check_copy(name: str, recipe: Recipe, twin: Recipe, inputs: list[torch.Tensor]) -> None:
    networks, outputs = [], []
    for one in (recipe, twin):
        with seeded(1):
            networks.append(one.build().eval())
            outputs.append(networks[-1](*inputs))
    if not _equal(*outputs):
        raise GraphError(f"{name}: under the same seed, a copy of the op builds another module.")
    if {id(weight) for weight in networks[0].parameters()} & {id(weight) for weight in networks[1].parameters()}:
        raise GraphError(f"{name}: two networks share a weight. Make the module anew in each build.")


def _tensors(output: Any) -> list[torch.Tensor]:
    return list(output.values()) if isinstance(output, dict) else [output]


def _equal(first: Any, second: Any) -> bool:
    pairs = zip(_tensors(first), _tensors(second), strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)
