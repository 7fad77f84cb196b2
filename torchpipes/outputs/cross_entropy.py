"""The losses on logits."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.errors import DataError, ParamError, listing
from torchpipes.outputs.classes import Multiclass, logits_for
from torchpipes.outputs.loss import BuiltinLoss, Gradient, LossFunction, ReducedParams
from torchpipes.registry.lookups import mlr3torch_losses

Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]

_NO_CLASS = -100  # as in torch
_MAX_CLASSES = 1024  # beyond, a row of probabilities for each target costs more than autograd


@mlr3torch_losses.builtin
class CrossEntropy(BuiltinLoss):
    """Cross entropy on logits; binary cross entropy for two classes and for multi-label tasks."""

    default_id = "cross_entropy"
    task_types = ("classif", "multilabel")
    takes = "logits"

    class Params(ReducedParams):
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
        smoothing = self.param_vals.label_smoothing
        return partial(logits_for(task).cross_entropy, reduction=self.reduction(per_row), label_smoothing=smoothing)

    def gradient(self, task: Task) -> Gradient | None:
        if task.output_dim > _MAX_CLASSES:
            return None
        return logits_for(task).cross_entropy_gradient(task, self.param_vals.label_smoothing)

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
        if isinstance(task.output, Multiclass):
            raise ParamError(f'{self.id} needs two classes, got {task.output_dim}. Use t_loss("cross_entropy").')
