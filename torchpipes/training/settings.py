"""The parameters of a fit, which every learner has."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from torchpipes import params
from torchpipes.data.measures import Measure, as_measures
from torchpipes.data.task import Task


def _device_name(name: str | torch.device) -> str:
    try:
        return name if name == "auto" else str(torch.device(name))
    except (RuntimeError, TypeError):
        raise ValueError('input should be "auto" or a device such as "cpu", "cuda:0" or "mps"') from None


Measures = Annotated[Sequence[Measure], pydantic.BeforeValidator(as_measures)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

EARLY_STOPPING = {"epochs": 200, "patience": 16}  # the defaults of the presets that stop early
LAST_OF_EQUALS = -1e-9  # a `min_delta` under which the last of equal scores is the best


class TrainingParams(params.Params):
    epochs: NonNegativeInt = Field(100, description="Passes over the training rows.")
    batch_size: PositiveInt | None = Field(None, description="By default 32 to 256, by the number of rows.")
    batch_size_predict: PositiveInt | None = Field(None, description="For prediction and validation.")
    seed: Seed | Literal["random"] | None = Field(
        "random", description="Covers weights, shuffling, dropout, preprocessing and the validation split."
    )
    device: Annotated[str, pydantic.BeforeValidator(_device_name)] = Field(
        "auto", description='"auto" takes CUDA, else MPS, else the CPU.'
    )
    num_threads: PositiveInt | None = Field(
        None, description="By default as many of torch's as the network's size pays for."
    )
    progress: bool | None = Field(None, description="By default a bar on long runs in a terminal or notebook.")

    resume: pydantic.StrictBool | Path = Field(
        False, description="Continue from a checkpoint or the newest in a folder; True: the checkpoint callback's."
    )

    step: Literal["auto", "plain", "cuda_graph"] = Field(
        "auto", description='"plain" is the step that one writes by hand. `learner.model.step` tells which ran.'
    )
    compile: bool = Field(False, description="Train through `torch.compile`, which needs a C++ compiler.")
    precision: Literal["float32", "bfloat16"] = Field("float32", description="Of the forward pass in training.")
    distributed: bool = Field(True, description="Under `torchrun`, the processes share the fit.")

    shuffle: bool = Field(True, description="A new order of the rows in each epoch.")
    drop_last: bool = Field(False, description="Skip a short last batch, unless it is the only one.")
    sampler: Callable[..., Iterable[int]] | None = Field(
        None, description="Given the training examples, returns an iterable of their positions."
    )
    batch_sampler: Callable[..., Iterable[Iterable[int]]] | None = Field(
        None, description="Given the training examples, returns an iterable of batches of positions."
    )
    num_workers: NonNegativeInt = Field(0, description="Processes that read lazy tensors ahead of their use.")
    prefetch_factor: PositiveInt = Field(2, description="The batches that each worker reads ahead.")
    tensor_dataset: Literal["auto"] | bool = Field(
        "auto",
        description="Load lazy tensors once, up to their first random step. "
        '"auto": if a column takes 1 GiB at most and is not memory-mapped.',
    )
    accumulate: PositiveInt = Field(1, description="Batches whose gradients make up one update.")
    clip_norm: PositiveFloat | None = Field(None, description="The largest norm of all gradients together.")
    clip_value: PositiveFloat | None = Field(None, description="The largest magnitude of any gradient.")

    validate: params.Fraction | Literal["test"] | Task | None = Field(  # type: ignore[assignment]
        None, description="The share of the training rows to validate on, or a task."
    )
    measures_train: Measures = Field((), description="Scored on the outputs collected during an epoch.")
    measures_valid: Measures = Field((), description="The first one, or else the loss, picks the best epoch.")
    eval_freq: PositiveInt = Field(1, description="Epochs between evaluations; the last is always evaluated.")
    patience: NonNegativeInt = Field(0, description="Stop after this many evaluations without gain; 0: never.")
    min_delta: float = Field(
        0.0,
        ge=LAST_OF_EQUALS,
        description="A gain must be larger than this. With -1e-9, the last of equal scores is the best.",
    )
    restore_best_weights: bool = Field(True, description="With validation, end with the best epoch's weights.")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Any:
        if self.sampler is not None and self.batch_sampler is not None:
            raise ValueError("set sampler or batch_sampler, not both")
        if self.measures_valid and self.validate is None and not self.patience:
            raise ValueError("measures_valid needs validation data: set validate, as in validate=0.2")
        picks_best = self.measures_valid and (self.patience or self.restore_best_weights)
        if picks_best and self.measures_valid[0].minimize is None:
            raise ValueError(
                f"{self.measures_valid[0].id} picks the best epoch, so it needs a direction: "
                "pass as_measure(metric, minimize=True) or False"
            )
        if any(measure.id == "loss" for measure in (*self.measures_train, *self.measures_valid)):
            raise ValueError("the id 'loss' is the training loss's own; give the measure another")
        return self


def batch_size_for(settings: params.ParamVals, n_rows: int) -> int:
    """The given one, or the largest power of two from 32 to 256 that leaves 32 batches an epoch."""
    return settings.batch_size or next((size for size in (256, 128, 64) if n_rows >= 32 * size), 32)
