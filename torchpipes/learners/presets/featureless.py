"""The baseline that ignores the features."""

import torch

from torchpipes import params
from torchpipes.data.selectors import selector_none
from torchpipes.data.task import Task
from torchpipes.graph.graph import GraphLike
from torchpipes.learners.preset import Preset
from torchpipes.registry.lookups import mlr_learners, nn, po
from torchpipes.shapes import Shapes


def constant_layer(task: Task) -> torch.nn.Module:
    """A linear layer without inputs, which starts at the classes' shares or at the scaled target's mean."""
    layer = torch.nn.Linear(0, task.output_dim)
    if (best := task.output.best_constant(task)) is not None:
        layer.bias.detach().copy_(best)
    return layer


def task_output_shape(shapes_in: Shapes, task: Task) -> list[tuple[object, ...]]:
    """The shape rule of a module that gives what the task needs."""
    return [(shapes_in[0][0], *(task.output_shape or (None, None))[1:])]


class _Featureless(Preset):
    def _usable(self, task: Task) -> Task:
        return task

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        constant = nn("module", constant_layer, shapes_out=task_output_shape, id="constant")
        return po("select", selector=selector_none()) >> po("torch_ingress_num") >> constant


@mlr_learners.builtin
class ClassifFeatureless(_Featureless):
    """One learned vector of logits for all rows: the baseline that a classifier has to beat."""

    default_id = "classif.torch_featureless"


@mlr_learners.builtin
class RegrFeatureless(_Featureless):
    """One learned value for all rows: the baseline that a regression has to beat."""

    default_id = "regr.torch_featureless"
