"""The ops that set up training, and the model ops, which end a graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from torchpipes import params
from torchpipes.data.prediction import Prediction
from torchpipes.data.task import Task
from torchpipes.errors import DataError, GraphError, ParamError, listing
from torchpipes.graph.descriptor import ModelDescriptor, require_features_taken
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.recipe import Recipe
from torchpipes.outputs.classes import Multiclass
from torchpipes.outputs.loss import TorchLoss
from torchpipes.outputs.members import MemberLoss
from torchpipes.outputs.shape import check_output_shape
from torchpipes.outputs.wrapped import as_torch_loss
from torchpipes.params.tuning import TuneToken
from torchpipes.registry.lookups import mlr_pipeops
from torchpipes.runtime.randomness import settle_seed
from torchpipes.training.callback import TorchCallback, as_torch_callbacks
from torchpipes.training.fitted import FittedNetwork
from torchpipes.training.job import Examples, Job
from torchpipes.training.optimizers import TorchOptimizer, as_torch_optimizer
from torchpipes.training.settings import TrainingParams

LossLike = Annotated[TorchLoss, pydantic.BeforeValidator(as_torch_loss)]
OptimizerLike = Annotated[TorchOptimizer, pydantic.BeforeValidator(as_torch_optimizer)]
CallbacksLike = Annotated[tuple[TorchCallback, ...], pydantic.BeforeValidator(as_torch_callbacks)]


class _SetUp(PipeOp):
    input_types = output_types = (ModelDescriptor, Task)

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return inputs


class _SetOnce(_SetUp):
    """Sets the descriptor's field that has the name of the op's one constructor argument."""

    @property
    def part(self) -> Any:
        """The loss or the optimizer, with its present values."""
        return self._parts[""]

    def part_names(self) -> list[str]:
        return [self.part.id]

    def _make_parts(self) -> dict[str, Any]:
        [field] = self.config
        return {"": self.config[field].clone()}

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        [field] = self.config
        if (earlier := getattr(inputs[0], field)) is not None:
            raise GraphError(f"The {field} is set already, to {earlier.id}. A network has one.")
        return [replace(inputs[0], **{field: self.part.clone()})]


@mlr_pipeops.builtin
class SetLoss(_SetOnce):
    """Sets the loss, whose parameters are the op's. Without this op, the loss follows the task."""

    default_id = "torch_loss"

    class Config(params.Params):
        loss: LossLike = pydantic.Field(description="A key, `t_loss(...)`, a torch loss, or a function.")


@mlr_pipeops.builtin
class SetOptimizer(_SetOnce):
    """Sets the optimizer, whose parameters are the op's. Without this op, it is Adam."""

    default_id = "torch_optimizer"

    class Config(params.Params):
        optimizer: OptimizerLike = pydantic.Field(
            "adam", validate_default=True, description="A key, `t_opt(...)` or a torch optimizer class."
        )


@mlr_pipeops.builtin
class SetCallbacks(_SetUp):
    """Adds callbacks, before those already there. Their parameters are `<callback id>.<name>`."""

    default_id = "torch_callbacks"

    class Config(params.Params):
        callbacks: CallbacksLike = ()

    @property
    def callbacks(self) -> list[TorchCallback]:
        """The op's own callbacks, with their present values."""
        return list(self._parts.values())

    def part_names(self) -> list[str]:
        return [callback.id for callback in self.callbacks]

    def _make_parts(self) -> dict[str, Any]:
        return {f"{callback.id}.": callback.clone() for callback in self.config.callbacks}

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        callbacks = as_torch_callbacks([*self.callbacks, *inputs[0].callbacks])
        return [replace(inputs[0], callbacks=(*callbacks[: len(self._parts)], *inputs[0].callbacks))]


@mlr_pipeops.builtin
class PipeOpTorchModel(PipeOp):
    """Ends a graph for any kind of task. In training it emits a job, which the learner runs."""

    default_id = "torch_model"
    task_types: ClassVar[tuple[str, ...] | None] = None
    default_loss: ClassVar[str | None] = None
    Params: ClassVar[type[params.Params]] = TrainingParams

    prediction_params = ("threshold", "batch_size_predict", "num_workers", "prefetch_factor")
    input_types = (ModelDescriptor, Task)
    output_types = (Job, Prediction)

    @property
    def is_trained(self) -> bool:
        return isinstance(self.state, FittedNetwork)

    def prediction_values(self) -> dict[str, Any]:
        """The values that prediction reads, less those that are marked for tuning."""
        fields = self.Params.model_fields
        values = {
            name: self._values.get(name, fields[name].default) for name in self.prediction_params if name in fields
        }
        return {name: value for name, value in values.items() if not isinstance(value, TuneToken)}

    def set_prediction_values(self, values: Mapping[str, Any]) -> None:
        """Make the trained op predict under these values. The state is replaced, since copies of the op share it."""
        self.param_set.set_values(values)
        fitted: FittedNetwork = self.state
        decoder = replace(fitted.decoder, threshold=values.get("threshold", fitted.decoder.threshold))
        self.state = replace(fitted, decoder=decoder, batch_size=values.get("batch_size_predict") or fitted.batch_size)

    def _train(self, inputs: list[ModelDescriptor]) -> list[Job]:
        [descriptor], settings = inputs, self.param_vals
        task = descriptor.task
        if task is None or not task.inputs:
            raise GraphError('Training needs a task, and an ingress op such as po("torch_ingress_num").')
        if self.task_types is not None and task.task_type not in self.task_types:
            raise DataError(
                f"This is for {listing(self.task_types)} tasks, but {task.id!r} is a {task.task_type!r} task."
            )
        if (given := descriptor.loss or type(task).default_loss or task.output.default_loss) is None:
            raise GraphError(f'A {task.task_type!r} task has no default loss. Add po("torch_loss", ...).')
        loss = as_torch_loss(given)
        for part in (loss, *settings.measures_train, *settings.measures_valid):
            part.check_task(task)
        self._check_task(task)
        task.check_trainable()
        require_features_taken(inputs)
        task = task.with_output(loss.output_for(task))
        if settings.get("calibrate") and loss.output_for(task) is not None:
            raise ParamError(f"The output that {loss.id} trains cannot be calibrated. Set calibrate=False.")
        last, shape = descriptor.source.layer.op, descriptor.source.shape
        has_members = last is not None and last.gives == "members"
        check_output_shape(shape, task, has_members)
        loss = MemberLoss(loss, shape[1]) if has_members else loss
        recipe = Recipe({descriptor.source.name: descriptor.source})
        optimizer = descriptor.optimizer or as_torch_optimizer("adam")
        examples = Examples.of(task, recipe.input_ids, settings.tensor_dataset)
        seed = settle_seed(settings.seed)
        return [Job(recipe, examples, loss, optimizer, descriptor.callbacks, settings, seed, recipe.wiring)]

    def _predict(self, inputs: list[Task]) -> list[Prediction]:
        if not self.is_trained:
            raise GraphError("graph.train only prepares a job. To run it, use as_learner(graph).train(task).")
        return [self.state.predict(inputs[0], self.param_vals.num_workers, self.param_vals.prefetch_factor)]

    def _check_task(self, task: Task) -> None:
        pass


@mlr_pipeops.builtin
class ModelClassif(PipeOpTorchModel):
    """Ends a graph for classification, multi-label included."""

    default_id = "torch_model_classif"
    task_types = ("classif", "multilabel")
    default_loss = "cross_entropy"

    class Params(TrainingParams):
        threshold: params.Probability | None = pydantic.Field(
            None, description="The probability from which the response is positive; by default 0.5."
        )
        calibrate: bool = pydantic.Field(
            False, description="Fit a factor and intercepts on the logits to the validation rows."
        )

        @pydantic.model_validator(mode="after")
        def _has_rows_to_calibrate_on(self) -> Any:
            if self.calibrate and self.validate is None and not self.patience:
                raise ValueError("calibrate needs validation data: set validate, as in validate=0.2")
            return self

    def _check_task(self, task: Task) -> None:
        if self.param_vals.threshold is not None and isinstance(task.output, Multiclass):
            raise ParamError(f"threshold needs two classes, but the task has {task.output_dim}.")


@mlr_pipeops.builtin
class ModelRegr(PipeOpTorchModel):
    """Ends a graph for regression."""

    default_id = "torch_model_regr"
    task_types = ("regr",)
    default_loss = "mse"

    class Params(TrainingParams):
        scale_target: Literal["auto"] | bool = pydantic.Field(
            "auto",
            description='Standardise the target. "auto": '
            "if the output is linear, for built-in losses and torch's mse and l1, "
            "and for other losses that allow it if the target is very large or small. "
            "After a relu, softplus or exp, such a target is divided by its mean.",
        )
