"""Choosing features, and joining those of several branches."""

from collections.abc import Sequence
from functools import reduce

from pydantic import Field

from torchpipes import params
from torchpipes.data.selectors import SelectorParam, selector_all
from torchpipes.data.task import Task
from torchpipes.errors import DataError
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.control import CountOrAny, named_or_counted
from torchpipes.pipeops.preprocessing.base import builtin


@builtin
class Select(PipeOp):
    """Keeps the features that `selector` chooses in training, in the task's order."""

    default_id = "select"
    input_types = output_types = (Task, Task)

    class Params(params.Params):
        selector: SelectorParam = Field(selector_all(), description="A selector, a function of the task, or names.")

    def _train(self, inputs: list[Task]) -> list[Task]:
        self.state = {"features": list(self.param_vals.selector(inputs[0]))}
        return self._predict(inputs)

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [inputs[0].select(self.state["features"])]


@builtin
class FeatureUnion(PipeOp):
    """The features of several branches side by side. A repeated name must hold the same values."""

    default_id = "featureunion"
    input_types = output_types = (Task, Task)

    class Config(params.Params):
        innum: CountOrAny | tuple[str, ...] = Field(0, description="A count, or names, which prefix the features.")

    @property
    def inname(self) -> Sequence[str]:
        return named_or_counted("input", self.config.innum)

    def _train(self, inputs: list[Task]) -> list[Task]:
        tasks = self._prefixed(inputs)
        union = reduce(Task.join, tasks)
        for task in tasks:
            for name, column in task.columns.items():
                kept = union.columns[name]
                if column is not kept and not column.to_series().equals(kept.to_series()):
                    raise DataError(
                        f"Two branches have a feature {name!r} with different values. Give them names, which "
                        'prefix their features: po("featureunion", ["a", "b"]).'
                    )
        return [union]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        return [reduce(Task.join, self._prefixed(inputs))]

    def _prefixed(self, tasks: list[Task]) -> list[Task]:
        if isinstance(self.config.innum, int):
            return tasks
        return [
            task.with_columns({f"{prefix}.{name}": column for name, column in task.columns.items()})
            for prefix, task in zip(self.config.innum, tasks, strict=True)
        ]
