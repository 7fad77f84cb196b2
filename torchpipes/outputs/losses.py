"""Losses: descriptions with parameters, which make the function that a fit minimises."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif, TaskMultilabel
from torchpipes.errors import DataError, ParamError, listing
from torchpipes.params.signature import call_with_declared, named_arguments, params_from_signature
from torchpipes.registry.lookups import mlr3torch_losses, t_loss

LossFunction = Callable[[Any, torch.Tensor], torch.Tensor]
Takes = Literal["logits", "probabilities", "log_probabilities", "log_rates", "any_units"]
Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]

_NO_CLASS = -100  # as in torch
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


class TorchLoss(params.Configurable):
    """A loss. A subclass defines `generate`, and lists the kinds of task that it is for."""

    task_types: ClassVar[tuple[str, ...] | None] = None
    is_builtin: ClassVar[bool] = False

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        """A function of output and target. With `per_row`, it must leave the batch axis unreduced."""
        raise NotImplementedError(f"{type(self).__name__} must define generate.")

    @property
    def sums_rows(self) -> bool:
        """Whether the loss of a batch is the sum over its rows, and not their mean."""
        return self.param_vals.get("reduction") == "sum"

    @property
    def takes(self) -> Takes | None:
        """What the loss reads the network's output as, if that is known."""
        return None

    def row_weights(self, task: Task, training_task: Task) -> Array | None:
        """How much each row of `task` counts, or None if all count alike."""
        return task.weights

    def check_task(self, task: Task) -> None:
        """Raise if the loss does not apply to this kind of task."""
        if self.task_types is not None and task.task_type not in self.task_types:
            raise ParamError(
                f"The loss {self.id} is for {listing(self.task_types)} tasks, not {task.task_type!r} ones."
            )


class _ReducedParams(params.Params):
    reduction: Literal["mean", "sum"] = "mean"


class _Builtin(TorchLoss):
    is_builtin = True
    task_types: ClassVar[tuple[str, ...]] = ("regr",)
    function: ClassVar[Callable[..., torch.Tensor]]
    Params: ClassVar[type[params.Params]] = _ReducedParams

    @property
    def takes(self) -> Takes:
        return "any_units" if "regr" in self.task_types else "logits"

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        return partial(type(self).function, **{**self.param_vals, **({"reduction": "none"} if per_row else {})})


@mlr3torch_losses.builtin
class CrossEntropy(_Builtin):
    """Cross entropy on logits; binary cross entropy for two classes and for multi-label tasks."""

    default_id = "cross_entropy"
    task_types = ("classif", "multilabel")

    class Params(_ReducedParams):
        class_weight: Literal["balanced"] | Weight | Mapping[Hashable, Weight] | Sequence[Weight] | None = (
            pydantic.Field(None, description="By label, in class order, or one number for the positive class.")
        )
        label_smoothing: params.Probability = 0.0
        ignore_index: int = pydantic.Field(_NO_CLASS, description="The code of a class that is left out of the loss.")

        @pydantic.field_validator("class_weight", mode="before")
        @classmethod
        def _array_as_list(cls, value: Any) -> Any:
            return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        values = self.param_vals
        shared = {"reduction": "none" if per_row else values.reduction, "label_smoothing": values.label_smoothing}
        if isinstance(task, TaskClassif) and not task.is_binary:
            return partial(F.cross_entropy, **shared)
        return partial(_binary_cross_entropy, **shared)

    def row_weights(self, task: Task, training_task: Task) -> Array | None:
        if self.param_vals.class_weight is None and self.param_vals.ignore_index == _NO_CLASS:
            return task.weights
        if not (isinstance(task, TaskClassif) and isinstance(training_task, TaskClassif)):
            raise ParamError(f"{self.id}: class_weight and ignore_index need one class a row; weight the rows.")
        by_class: Array = task.weigh_by_class(self._class_weights(training_task) * self._kept(training_task))
        return by_class if task.weights is None else by_class * task.weights

    def _kept(self, task: TaskClassif) -> Array:
        """Ignoring a class is a weight of 0: torch's own way gives NaN for a batch that has no other."""
        ignored, n_classes = self.param_vals.ignore_index, len(task.class_names)
        if ignored != _NO_CLASS and (task.is_binary or not 0 <= ignored < n_classes):
            raise ParamError(
                f"{self.id}: ignore_index must be the code of one of more than two classes, "
                f"got {ignored} with {n_classes} classes."
            )
        return np.asarray(np.arange(n_classes) != ignored)

    def _class_weights(self, task: TaskClassif) -> Array:
        given, classes = self.param_vals.class_weight, task.class_names
        if given is None:
            return np.ones(len(classes))
        if given == "balanced":
            totals = task.class_totals()
            return np.asarray(totals.mean() / np.where(totals > 0, totals, totals.mean()))
        if isinstance(given, float) and task.is_binary:
            given = {task.positive: given}
        if isinstance(given, Mapping):
            if unknown := [label for label in given if label not in classes]:
                raise DataError(
                    f"{self.id}: class_weight names {listing(unknown)}; the classes are {listing(classes)}."
                )
            given = [given.get(label, 1.0) for label in classes]
        if np.shape(given) != (len(classes),):
            raise ParamError(f"{self.id}: class_weight needs a weight for each of {listing(classes)}, got {given}.")
        return np.asarray(given, dtype=float)


@mlr3torch_losses.builtin
class BinaryCrossEntropy(CrossEntropy):
    """Binary cross entropy on logits, for two classes and for multi-label tasks."""

    default_id = "binary_cross_entropy"

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if not isinstance(task, TaskMultilabel) and task.output_dim > 1:
            raise ParamError(f'{self.id} needs two classes, got {task.output_dim}. Use t_loss("cross_entropy").')


def _binary_cross_entropy(
    output: torch.Tensor, target: torch.Tensor, reduction: str, label_smoothing: float
) -> torch.Tensor:
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / 2
    return F.binary_cross_entropy_with_logits(output, target, reduction=reduction)


@mlr3torch_losses.builtin
class SquaredError(_Builtin):
    """The squared error."""

    default_id = "mse"
    function = F.mse_loss


@mlr3torch_losses.builtin
class AbsoluteError(_Builtin):
    """The absolute error."""

    default_id = "l1"
    function = F.l1_loss


@mlr3torch_losses.builtin
class Huber(_Builtin):
    """Squared up to `delta` and absolute beyond, in the units of the scaled target."""

    default_id = "huber"
    function = F.huber_loss

    class Params(_ReducedParams):
        delta: pydantic.PositiveFloat = 1.0


def _pinball(output: torch.Tensor, target: torch.Tensor, quantile: float, reduction: str) -> torch.Tensor:
    shortfall = target - output
    losses = torch.maximum(quantile * shortfall, (quantile - 1) * shortfall)
    return {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](losses)  # type: ignore[operator, no-any-return]


@mlr3torch_losses.builtin
class Quantile(_Builtin):
    """The pinball loss, under which the network predicts a quantile of the target."""

    default_id = "quantile"
    function = _pinball

    class Params(_ReducedParams):
        quantile: params.Fraction = 0.5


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
    """A loss from a key, a `TorchLoss`, a module or its class, or a function of output and target."""
    if isinstance(loss, type) and issubclass(loss, TorchLoss):
        return loss(**values)
    return WrappedLoss(loss, **values) if callable(loss) else t_loss(loss, **values)
