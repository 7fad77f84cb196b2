"""Changing which rows are trained on."""

from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat

from torchpipes import params
from torchpipes.data.task import Task
from torchpipes.data.task_types import TaskClassif
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.preprocessing.base import builtin
from torchpipes.runtime.randomness import generators


@builtin
class ClassBalancing(PipeOp):
    """In training, repeats or drops rows, so that each adjusted class has `ratio` times the reference size."""

    default_id = "classbalancing"
    input_types = output_types = (TaskClassif, Task)

    class Params(params.Params):
        ratio: PositiveFloat = 1.0
        reference: Literal["all", "major", "minor", "nonmajor", "nonminor", "one"] = Field(
            "all", description="The classes whose mean size is the reference, or the size 1."
        )
        adjust: Literal["all", "major", "minor", "nonmajor", "nonminor", "upsample", "downsample"] = "all"
        shuffle: bool = True

    def _train(self, inputs: list[TaskClassif]) -> list[Task]:
        task, values = inputs[0], self.param_vals
        task.check_trainable()
        codes = task.class_codes()
        classes, sizes = np.unique(codes, return_counts=True)
        major, minor = (np.arange(len(sizes)) == position for position in (sizes.argmax(), sizes.argmin()))
        groups = {"all": sizes > 0, "major": major, "minor": minor, "nonmajor": ~major, "nonminor": ~minor}
        wanted = max(
            round(values.ratio * (1 if values.reference == "one" else sizes[groups[values.reference]].mean())), 1
        )
        adjusted = {**groups, "upsample": sizes < wanted, "downsample": sizes > wanted}[values.adjust]
        # Cycle through each shuffled class, so that no row repeats before all rows have been used.
        parts = [
            np.resize(generators().numpy.permutation(np.flatnonzero(codes == code)), wanted if is_adjusted else size)
            for code, size, is_adjusted in zip(classes, sizes, adjusted, strict=True)
        ]
        positions = np.concatenate(parts)
        return [task.take(generators().numpy.permutation(positions) if values.shuffle else np.sort(positions))]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return inputs
