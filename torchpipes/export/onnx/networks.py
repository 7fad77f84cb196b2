"""Networks, and the way from their outputs to predictions, through torch's ONNX exporter."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchpipes.data.task import Task
from torchpipes.errors import ExportError, ignoring_warnings
from torchpipes.export.onnx.writer import OPSET
from torchpipes.export.program import example_inputs, first_line, traced
from torchpipes.learners.network import NetworkLearner
from torchpipes.runtime.internals import ONNX_REGISTRY_LOGGER
from torchpipes.runtime.modules import main_output

_NOISY_LOGGERS = (ONNX_REGISTRY_LOGGER, "onnxscript.optimizer._constant_folding")


def converted(learners: Sequence[NetworkLearner], schema: Task) -> Any:
    """One ONNX model with the inputs of all networks, and an output for each. Every conversion has a fixed cost."""
    examples = tuple(example for learner in learners for example in example_inputs(learner))
    program = traced(_Decoded(learners, schema), examples, learners[0].id)
    try:
        with _without_exporter_noise():
            result = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause: Any = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ExportError(f"A layer of {learners[0].id} has no counterpart in ONNX. {first_line(cause)}") from error
    assert result is not None
    return result.model_proto


class _Decoded(torch.nn.Module):
    """Networks side by side, each followed by the very code that makes a prediction of its output."""

    def __init__(self, learners: Sequence[NetworkLearner], schema: Task) -> None:
        super().__init__()
        self.networks = torch.nn.ModuleList(learner.network for learner in learners)
        self.ends = [(len(learner.model.input_ids), learner.model.decoder) for learner in learners]
        self.schema = schema

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        remaining, values = iter(inputs), []
        for network, (n_inputs, decoder) in zip(self.networks, self.ends, strict=True):
            output = main_output(network(*islice(remaining, n_inputs)))
            with _StayingInTorch():
                values.append(decoder.prediction(self.schema, output).values)
        return values


class _StayingInTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.numpy else func(*args, **(kwargs or {}))


@contextmanager
def _without_exporter_noise() -> Iterator[None]:
    """The exporter uses a deprecated class of torch's own, and logs the optional work that it skips."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "Skipping" not in record.getMessage()

    with ExitStack() as stack, ignoring_warnings(r"`isinstance\(treespec, LeafSpec\)`"):
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            logger.addFilter(is_relevant)
            stack.callback(logger.removeFilter, is_relevant)
        yield
