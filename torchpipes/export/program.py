"""A trained network as a torch.export program with a dynamic batch."""

import copy
from typing import Any

import torch

from torchpipes.errors import ExportError
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import NetworkLearner
from torchpipes.pipeops.ingress import PipeOpTorchIngress
from torchpipes.runtime.defaults import torch_defaults

_EXAMPLE_ROWS = 3  # torch.export takes the sizes 0 and 1 for constants


@torch_defaults()
def export_program(learner: Learner) -> torch.export.ExportedProgram:
    """The trained network alone, on the CPU and for any batch size, by `torch.export`.

    It takes one tensor for each ingress op, and gives logits, or a regression's values in the network's units.

    Args:
        learner: A trained learner whose predictions come from one network.

    Returns:
        The program. Its `module()` can be called like the network.

    Example:
        >>> import torch
        >>> learner = tp.lrn("classif.mlp", epochs=1).train(tp.tsk("iris"))
        >>> tp.export_program(learner).module()(torch.zeros(7, 4)).shape
        torch.Size([7, 3])
    """
    if len(networks := networks_of(learner)) != 1:
        raise ExportError(f"{learner.id} is not one network. export_onnx also takes a bag of networks.")
    return traced(networks[0].network, example_inputs(networks[0]), networks[0].id)


def networks_of(learner: Any) -> list[NetworkLearner]:
    """The networks that make a learner's predictions."""
    if not isinstance(learner, Learner):
        raise ExportError(f"Expected a trained learner, got {type(learner).__name__}. An estimator has it as learner_.")
    return learner.networks()


def example_inputs(learner: NetworkLearner) -> tuple[torch.Tensor, ...]:
    """Zeros that the learner's network can take."""
    return tuple(_example(learner, id) for id in learner.model.input_ids)


def traced(module: torch.nn.Module, examples: tuple[torch.Tensor, ...], owner: str) -> torch.export.ExportedProgram:
    """The program of a copy of a module, whose inputs share a batch of any size."""
    batch, sizes = torch.export.Dim("batch"), torch.export.ShapesCollection()
    for example in examples:
        sizes[example] = {0: batch}
    module = copy.deepcopy(module).cpu().eval()
    try:
        return torch.export.export(module, examples, dynamic_shapes=sizes.dynamic_shapes(module, examples))
    except Exception as error:
        raise ExportError(
            f"torch.export cannot follow the network of {owner}. Your own layers must not branch on values, use "
            f"numpy, or turn the batch size into an int as len() does. {first_line(error)}"
        ) from error


def first_line(error: Exception) -> str:
    """The gist of one of torch's long errors."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _example(learner: NetworkLearner, id: str) -> torch.Tensor:
    ingress = learner.graph_model.pipeops[id]
    if isinstance(ingress, PipeOpTorchIngress) and not ingress.took_lazy:
        return torch.zeros(_EXAMPLE_ROWS, len(ingress.state), dtype=ingress.dtype)
    if None in (shape := ingress.state["shape"]):
        raise ExportError(
            f"The rows of {id} vary in size. Pass learner.network, example tensors and dynamic_shapes to torch.export."
        )
    return torch.zeros(_EXAMPLE_ROWS, *shape, dtype=torch.float32 if ingress.state["is_float"] else torch.int64)
