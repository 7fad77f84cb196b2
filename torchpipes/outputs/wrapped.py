"""Any torch loss, module or function as a loss."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from torchpipes import params
from torchpipes.data.task import Task
from torchpipes.outputs.loss import LossFunction, Takes, TorchLoss
from torchpipes.outputs.numbers import LogRates, Numbers
from torchpipes.outputs.output import Output
from torchpipes.params.signature import call_with_declared, named_arguments, params_from_signature
from torchpipes.registry.lookups import t_loss

_FUNCTION_OF: dict[type, Callable[..., Any]] = {
    torch.nn.CrossEntropyLoss: F.cross_entropy,
    torch.nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    torch.nn.BCELoss: F.binary_cross_entropy,
    torch.nn.NLLLoss: F.nll_loss,
    torch.nn.PoissonNLLLoss: F.poisson_nll_loss,
    torch.nn.MSELoss: F.mse_loss,
    torch.nn.L1Loss: F.l1_loss,
}


_TAKES: dict[Callable[..., Any], Takes] = {
    F.cross_entropy: "logits",
    F.binary_cross_entropy_with_logits: "logits",
    F.binary_cross_entropy: "probabilities",
    F.nll_loss: "log_probabilities",
    F.poisson_nll_loss: "log_rates",
    F.mse_loss: "any_units",
    F.l1_loss: "any_units",
}


class WrappedLoss(TorchLoss):
    """A loss from a module class, a module, or a function of output and target."""

    class Config(params.Params):
        loss: Callable[..., Any]

    @property
    def sums_rows(self) -> bool:
        return super().sums_rows or getattr(self.config.loss, "reduction", None) == "sum"

    @property
    def takes(self) -> Takes | None:
        loss = self.config.loss
        options = {**getattr(loss, "keywords", {}), **self.param_vals}
        if not options.get("log_input", getattr(loss, "log_input", True)):
            return None
        loss = loss.func if isinstance(loss, partial) else loss
        function = _FUNCTION_OF.get(loss if isinstance(loss, type) else type(loss), loss)
        return next((takes for known, takes in _TAKES.items() if known is function), None)

    def output_for(self, task: Task) -> Output | None:
        return LogRates() if self.takes == "log_rates" and isinstance(task.output, Numbers) else None

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        loss, values = self.config.loss, dict(self.param_vals)
        if per_row and "reduction" in values:
            values["reduction"] = "none"
        if isinstance(loss, type):
            function: LossFunction = call_with_declared(loss, {"task": task}, **values)
            return function
        if isinstance(loss, torch.nn.Module):
            module = copy.deepcopy(loss)
            if per_row and hasattr(module, "reduction"):
                module.reduction = "none"  # type: ignore[assignment]
            return module
        return partial(loss, **values, **({"task": task} if "task" in named_arguments(loss) else {}))

    def _default_id(self) -> str:
        return str(getattr(self.config.loss, "__name__", type(self.config.loss).__name__))

    def _schema(self) -> type[params.Params]:
        loss = self.config.loss
        if isinstance(loss, torch.nn.Module):
            return params.Params
        tensors = () if isinstance(loss, type) else tuple(named_arguments(loss))[:2]
        return params_from_signature(loss, ("task", *tensors))


def as_torch_loss(loss: Any, **values: Any) -> TorchLoss:
    """Convert to a loss.

    Args:
        loss: A key, a `TorchLoss`, a module or its class, or a function of output and target. The further
            arguments of a class or a function become parameters.
        values: Its parameters, and `id`.

    Returns:
        A new `TorchLoss`.

    Example:
        >>> import torch
        >>> tp.as_torch_loss(torch.nn.SmoothL1Loss, beta=0.5).param_set["beta"]
        0.5
    """
    if isinstance(loss, type) and issubclass(loss, TorchLoss):
        return loss(**values)
    return WrappedLoss(loss, **values) if callable(loss) else t_loss(loss, **values)
