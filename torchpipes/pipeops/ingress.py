"""The ops at which features become a network's inputs."""

from typing import Any, ClassVar

import torch

from torchpipes.data.column import CATEGORIES, NUMBERS, Codebook, Column, Kind
from torchpipes.data.inputs import Input
from torchpipes.data.task import Task
from torchpipes.graph.descriptor import ModelDescriptor, input_descriptors
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.preprocessing.base import trained_columns
from torchpipes.registry.lookups import mlr_pipeops
from torchpipes.shapes import Shape


class PipeOpTorchIngress(PipeOp):
    """Takes the features of its kinds, even if there are none, and starts a network with them."""

    kinds: ClassVar[tuple[Kind, ...]]
    dtype: ClassVar[torch.dtype]

    input_types = (Task, Task)
    output_types = (ModelDescriptor, Task)

    def _train(self, inputs: list[Task]) -> list[ModelDescriptor]:
        taken = {name: column for name, column in inputs[0].columns.items() if column.kind in self.kinds}
        self.state = {name: self._learn(column) for name, column in taken.items()}
        return input_descriptors([self.id], [Shape((None, len(taken)), self.dtype)], self._predict(inputs)[0])

    def _predict(self, inputs: list[Task]) -> list[Task]:
        found = trained_columns(inputs[0], self.state, self.kinds)
        columns = {name: self._apply(column, self.state[name]) for name, column in found.items()}
        return [inputs[0].with_input(self.id, Input(columns, self.dtype))]

    def _learn(self, column: Column) -> Any:
        return None

    def _apply(self, column: Column, learned: Any) -> Column:
        return column


@mlr_pipeops.builtin
class IngressNum(PipeOpTorchIngress):
    """The numeric and integer features, as float32 of the shape `(batch, features)`."""

    default_id = "torch_ingress_num"
    kinds, dtype = NUMBERS, torch.float32


@mlr_pipeops.builtin
class IngressCateg(PipeOpTorchIngress):
    """The categorical and logical features, as int64 codes of the shape `(batch, features)`.

    A feature of k levels has the codes 0 to k - 1. A level that is missing, new, or absent from
    the training rows has the code k.
    """

    default_id = "torch_ingress_categ"
    kinds, dtype = CATEGORIES, torch.int64

    def _learn(self, column: Column) -> Codebook:
        return Codebook.of_seen(column)

    def _apply(self, column: Column, learned: Codebook) -> Column:
        return column.recode(learned, ())
