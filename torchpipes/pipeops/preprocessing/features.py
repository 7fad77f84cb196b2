"""Choosing features, and joining those of several branches."""

from collections.abc import Sequence
from functools import reduce

from pydantic import Field

from torchpipes import params
from torchpipes.data.column import Column
from torchpipes.data.names import free_name
from torchpipes.data.selectors import SelectorParam, selector_all
from torchpipes.data.task import Task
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
    """The features of several branches side by side. A name that repeats with other values gets a `_` before it."""

    default_id = "featureunion"
    input_types = output_types = (Task, Task)

    class Config(params.Params):
        innum: CountOrAny | tuple[str, ...] = Field(0, description="A count, or names, which prefix the features.")

    @property
    def inname(self) -> Sequence[str]:
        return named_or_counted("input", self.config.innum)

    def _train(self, inputs: list[Task]) -> list[Task]:
        tasks = self._prefixed(inputs)
        taken = {name for task in tasks for name in (*task.columns, *task.target_names)}
        versions: dict[str, dict[str, Column]] = {}  # of each name: its distinct columns, by their names in the union
        renamed = {}
        for branch, task in enumerate(tasks):
            for name, column in task.columns.items():
                known = versions.setdefault(name, {} if name in task.target_names else {name: column})
                new_name = next((one for one in known if _are_equal(known[one], column)), None)
                if new_name is None:
                    taken.add(new_name := free_name(name, taken))
                    known[new_name] = column
                if new_name != name:
                    renamed[branch, name] = new_name
        self.state = {"renamed": renamed} if renamed else {}
        return self._predict(inputs)

    def _predict(self, inputs: list[Task]) -> list[Task]:
        tasks = self._prefixed(inputs)
        if renamed := self.state.get("renamed"):
            tasks = [
                task.with_columns({renamed.get((branch, name), name): one for name, one in task.columns.items()})
                for branch, task in enumerate(tasks)
            ]
        return [reduce(Task.join, tasks)]

    def _prefixed(self, tasks: list[Task]) -> list[Task]:
        if isinstance(self.config.innum, int):
            return tasks
        return [
            task.with_columns({f"{prefix}.{name}": column for name, column in task.columns.items()})
            for prefix, task in zip(self.config.innum, tasks, strict=True)
        ]


def _are_equal(first: Column, second: Column) -> bool:
    return first is second or first.to_series().equals(second.to_series())
