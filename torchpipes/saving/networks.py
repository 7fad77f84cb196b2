"""A trained network: only its weights are stored. The graph builds its layers again, and saving checks the result."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchpipes.data.lazy_input import LENGTHS
from torchpipes.data.task import Task
from torchpipes.errors import LoadError, SaveError
from torchpipes.graph.channel import NO_OP
from torchpipes.graph.descriptor import ModelDescriptor, input_descriptors
from torchpipes.graph.network import Network
from torchpipes.graph.outline import Outline
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.recipe import Recipe
from torchpipes.graph.torch_op import PipeOpTorch
from torchpipes.learners.network import Trained, model_op
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.internals import children_of
from torchpipes.runtime.modules import evaluating, main_output
from torchpipes.runtime.randomness import seeded
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.graphs import spend_on_copies
from torchpipes.saving.modules import put_weights, weights_of
from torchpipes.saving.records import record_fields
from torchpipes.saving.session import building, current
from torchpipes.saving.tasks import stand_in
from torchpipes.shapes import Dim, Shape, is_known
from torchpipes.training.fitted import FittedNetwork

_MAX_SIZE = 2**24
_PROBE_ROWS, _PROBE_SIZE = 8, 48
_PROBE_SCALES = (1.0, 100.0)


@dataclass(eq=False)
class _Weights:
    """A network's place in the file. Sessions list these in the file's order, so that two can be compared."""

    trained: Trained | None = None
    tensors: Any = None


def _describe_trained(trained: Trained) -> Fields:
    model = record_fields(model_op(trained.graph).state)
    network = model.pop("network")
    is_one_module = not isinstance(network, Network) or children_of(network).keys().isdisjoint(trained.graph.pipeops)
    return {**record_fields(trained), "model": model, "one_module": is_one_module, "weights": _Weights(trained)}


def _describe_weights(weights: _Weights) -> Fields:
    current.get().networks.append(weights)
    assert weights.trained is not None
    return {"tensors": weights_of(model_op(weights.trained.graph).state.network)}


def _restore_weights(tensors: dict[str, Any]) -> _Weights:
    current.get().earn(tensors)
    current.get().networks.append(weights := _Weights(tensors=tensors))
    return weights


def _restore_trained(model: dict[str, Any], one_module: bool, weights: _Weights, **parts: Any) -> Trained:
    trained = weights.trained = Trained(**parts)
    with building(trained.graph):
        recipe = _recipe(trained, trained.schema.with_output(model["decoder"].output))
        network = recipe.layers[0].build() if one_module else recipe.build()
    put_weights(network, weights.tensors)
    weights.tensors = None
    if list(model["input_ids"]) != recipe.input_ids:
        raise LoadError("the network's inputs are not those of its graph")
    model_op(trained.graph).state = FittedNetwork(network.eval(), **model)
    return trained


def _recipe(trained: Trained, schema: Task) -> Recipe:
    """Walk the graph from its ingress ops on. The ops before them keep their states, and see no data."""
    last = model_op(trained.graph)

    def visit(op: PipeOp, items: list[Any]) -> list[Any]:
        if outline := trained.inputs.get(op.id):
            return [_start(op.id, outline.shape, stand_in(schema, op.id, outline))]
        if op is last or all(item is NO_OP for item in items):
            return items[:1] * len(op.output)
        spend_on_copies(op)
        _require_modest_sizes(items)
        return (op if isinstance(op, PipeOpTorch) else op.clone()).train(items)

    [descriptor] = trained.graph.flow(NO_OP, visit)
    return Recipe({descriptor.source.name: descriptor.source})


def _require_modest_sizes(items: list[Any]) -> None:
    """A shape rule may keep something for each entry of an axis."""
    for shape in (item.pointer_shape for item in items if item is not NO_OP):
        if any(is_known(size) and size > _MAX_SIZE for size in shape):
            raise LoadError(f"it has a tensor of the shape {shape}, but an axis may have {_MAX_SIZE:,} entries")


def _start(id: str, shape: Shape, task: Task) -> ModelDescriptor:
    """What an ingress op gave in training."""
    if len(shape) < 2 or not isinstance(length := shape[1], Dim):
        return input_descriptors([id], [shape], task)[0]
    values, lengths = input_descriptors([id, id + LENGTHS], [shape, Shape((None,), torch.int64)], task)
    return replace(values, lengths={length.expr: lengths.source})


def require_same_networks(saved: list[_Weights], loaded: list[_Weights]) -> None:
    """Raise unless the networks that loading built compute what the saved ones do."""
    for before, after in zip(saved, loaded, strict=True):
        assert before.trained is not None and after.trained is not None
        original, rebuilt = (copy.copy(model_op(one.graph).state) for one in (before.trained, after.trained))  # on CPU
        for inputs in _probes([before.trained.inputs.get(id) for id in original.input_ids]):
            expected = _output(original.network, inputs)
            if expected is not None and not _is_close(_output(rebuilt.network, inputs), expected):
                raise SaveError(
                    "The network would predict otherwise after loading. A file holds the graph and the state_dict, "
                    "so a module must keep what it draws at random or takes from the task's rows in parameters or "
                    "buffers (register_buffer), and layers or hooks must not be changed by hand after they are built."
                )


def _probes(outlines: list[Outline | None]) -> Iterator[list[torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for scale in _PROBE_SCALES:
        yield [_probe(outline, scale, generator) for outline in outlines]


def _probe(outline: Outline | None, scale: float, generator: torch.Generator) -> torch.Tensor:
    if outline is None:  # the lengths of padded rows
        return torch.full((_PROBE_ROWS,), _PROBE_SIZE)
    sizes = [_PROBE_ROWS, *(int(size) if is_known(size) else _PROBE_SIZE for size in outline.shape[1:])]
    dtype = outline.shape.dtype or torch.float32
    if dtype.is_floating_point:
        return (scale * torch.randn(sizes, generator=generator)).to(dtype)
    n_levels = [outline.features[name][1] for name in outline.taken]
    highest = torch.tensor(n_levels if sizes[1:] == [len(n_levels)] else 2)
    return (torch.rand(sizes, generator=generator) * highest).to(dtype)


def _output(network: torch.nn.Module, inputs: list[torch.Tensor]) -> torch.Tensor | None:
    """None if the network does not take these made-up inputs."""
    try:
        with seeded(0, borrowing=needed_by(network)), evaluating(network):
            return main_output(network(*(tensor.clone() for tensor in inputs)))
    except Exception:
        return None


def _is_close(found: torch.Tensor | None, expected: torch.Tensor) -> bool:
    if found is None or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    size = float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-5 * size, equal_nan=True)


FORMS = [
    Form("trained", Trained, _describe_trained, _restore_trained),
    Form("weights", _Weights, _describe_weights, _restore_weights),
]
