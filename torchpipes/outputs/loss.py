"""The base of the losses: descriptions with parameters, which make the function that a fit minimises."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, listing
from torchpipes.outputs.output import Output

LossFunction = Callable[[Any, torch.Tensor], torch.Tensor]
Takes = Literal["logits", "probabilities", "log_probabilities", "log_rates", "any_units"]


class Gradient(NamedTuple):
    """A loss's derivative by the network's output, before weighting and averaging. It lets a step skip autograd.

    Attributes:
        of: From the output and the encoded target to a new tensor of the output's shape.
        encode: Prepares the target for `of`. It is applied to many batches at once.
        has_one_term_a_row: The loss is a mean over rows, and not over all values of the output.
        stacks: Neither it nor the loss depends on the training rows, so one fit's can serve a whole stack.
    """

    of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    encode: Callable[[torch.Tensor], torch.Tensor] = lambda target: target
    has_one_term_a_row: bool = False
    stacks: bool = False
    n_members: int = 1  # along axis 1 of the output

    def n_terms(self, output: torch.Tensor) -> int:
        """The number of terms in one member's loss."""
        return len(output) if self.has_one_term_a_row else output.numel() // self.n_members


class TorchLoss(params.Configurable):
    """A loss. A subclass defines `generate`, and lists the kinds of task that it is for.

    Example:
        >>> class Cubed(tp.TorchLoss):
        ...     task_types = ("regr",)
        ...     def generate(self, task, per_row=False):
        ...         return lambda output, target: (output - target).abs() ** 3
        >>> learner = tp.lrn("regr.mlp", epochs=1, loss=Cubed).train(tp.tsk("diabetes"))
    """

    task_types: ClassVar[tuple[str, ...] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "generate" in vars(cls) and "gradient" not in vars(cls):  # the inherited one is that of another loss
            cls.gradient = TorchLoss.gradient  # type: ignore[method-assign]

    def generate(self, task: Task, per_row: bool = False) -> LossFunction:
        """A function of output and target. With `per_row`, it must leave the batch axis unreduced."""
        raise NotImplementedError(f"{type(self).__name__} must define generate.")

    def gradient(self, task: Task) -> Gradient | None:
        """The derivative of the function that `generate` gives, or None to leave it to autograd."""
        return None

    def output_for(self, task: Task) -> Output | None:
        """The kind of output that the loss trains, or None for the task's own."""
        return None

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


class ReducedParams(params.Params):
    reduction: Literal["mean", "sum"] = "mean"


class BuiltinLoss(TorchLoss):
    """A loss that takes one tensor, and is trusted to fit it."""

    Params: ClassVar[type[params.Params]] = ReducedParams

    def reduction(self, per_row: bool) -> str:
        """torch's argument of that name."""
        return "none" if per_row else str(self.param_vals.reduction)
