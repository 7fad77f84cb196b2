"""Layers that turn numbers and codes into learned vectors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from torchpipes import params
from torchpipes.data.lazy_input import LazyInput
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, ShapeError
from torchpipes.graph.descriptor import ModelDescriptor
from torchpipes.graph.torch_op import PipeOpTorch, ShapesOut
from torchpipes.graph.weightless import INDICES
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import Arguments, FloatLayer, OptionalTask, builtin
from torchpipes.pipeops.layers.numeric import NumberEmbedding
from torchpipes.shapes import Shapes, assert_known_dims, assert_ndim, common_size
from torchpipes.tape import Grads, Recorded, Tape, grad_of, new_buffer, rule

Initialization = Literal["uniform", "normal"]
_MAX_COPIED_LEVELS = 2**16  # `record` copies the table in each step, and holds the codes as floats


def _token_weights(*sizes: int, initialization: Initialization) -> torch.nn.Parameter:
    weights, scale = torch.empty(sizes), sizes[-1] ** -0.5
    return torch.nn.Parameter(
        weights.uniform_(-scale, scale) if initialization == "uniform" else weights.normal_(0, scale)
    )


@builtin
class Embedding(PipeOpTorch):
    """A learned vector for each code: `(...) -> (..., embedding_dim)`."""

    default_id, module_generator = "nn_embedding", torch.nn.Embedding
    input_dtypes = (INDICES,)

    class Params(params.Params):
        num_embeddings: PositiveInt
        embedding_dim: PositiveInt
        padding_idx: int | None = Field(None, description="A code whose vector stays zero.")

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        count, padding = param_vals.num_embeddings, param_vals.padding_idx
        if padding is not None and not -count <= padding < count:
            raise ParamError(f"{self.id}: padding_idx={padding} is not among the {count} codes.")
        return [(*shapes_in[0], param_vals.embedding_dim)]

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        [output] = super()._train(inputs)
        self.state = {**self.state, "source": inputs[0].source.layer.id}
        return [output if output.task is None else replace(output, task=self._predict([output.task])[0])]

    def _predict(self, inputs: list[Task]) -> list[Task]:
        """Tell a lazy input that feeds this layer directly the number of codes, so that errors can name the row."""
        [task], id = inputs, self.state["source"]
        if not isinstance(codes := task.inputs.get(id), LazyInput):
            return inputs
        return [task.with_input(id, replace(codes, n_codes=self.param_vals.num_embeddings))]


class _TokenParams(params.Params):
    d_token: PositiveInt
    bias: bool = True
    initialization: Initialization = "uniform"


def _with_bias(tape: Tape, bias: Tensor | None, tokens: Tensor) -> Tensor:
    if bias is not None:
        tape.call(tokens.add_, bias.unsqueeze(1))
    return tokens.flatten(0, 1)


class NumericTokenizer(torch.nn.Module):
    """Each feature scales a vector of its own."""

    def __init__(self, n_features: int, d_token: int, bias: bool, initialization: Initialization) -> None:
        super().__init__()
        self.weight = _token_weights(n_features, d_token, initialization=initialization)
        self.bias = _token_weights(n_features, d_token, initialization=initialization) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        tokens = input.unsqueeze(-1) * self.weight
        return tokens if self.bias is None else tokens + self.bias

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        numbers, weight = tape.by_fit(x).unsqueeze(-1), self.weight.unsqueeze(1)
        y = tape.elementwise(torch.mul, numbers, weight)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            dy = tape.by_fit(dy)
            tape.sum_into(self.weight.grad, 1, dy, times=numbers)
            tape.sum_into(grad_of(self.bias), 1, dy)
            if not wanted[0]:
                return [None]
            return [
                tape.result(numbers.shape[:-1], torch.sum, tape.elementwise(torch.mul, dy, weight), -1).view(x.shape)
            ]

        return _with_bias(tape, self.bias, y), backward


@builtin
class TokenizerNum(NumberEmbedding):
    """A token for each number: `(batch, features) -> (batch, features, d_token)`."""

    default_id, module_generator = "nn_tokenizer_num", NumericTokenizer
    Params, width_name = _TokenParams, "d_token"


class CategoricalTokenizer(torch.nn.Module):
    """Each level has a vector, all in one table. A code that is no level has the zero vector."""

    cardinalities: Tensor
    offsets: Tensor

    def __init__(self, cardinalities: Sequence[int], d_token: int, bias: bool, initialization: Initialization) -> None:
        super().__init__()
        counts = torch.tensor(cardinalities, dtype=torch.int64)
        self.register_buffer("cardinalities", counts)
        self.register_buffer("offsets", counts.cumsum(0) - counts)
        n_vectors = max(sum(cardinalities), 1) if cardinalities else 0  # codes that are no level read the first
        self.weight = _token_weights(n_vectors, d_token, initialization=initialization)
        self.bias = _token_weights(len(cardinalities), d_token, initialization=initialization) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        is_level = (input >= 0) & (input < self.cardinalities)
        tokens = F.embedding((input + self.offsets) * is_level, self.weight) * is_level.unsqueeze(-1)
        return tokens if self.bias is None else tokens + self.bias

    @rule(stacked=True, applies=lambda layer: len(layer.weight) <= _MAX_COPIED_LEVELS)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        codes, table = tape.by_fit(x), self.weight
        counts, offsets = (one.unsqueeze(1).float() for one in (self.cardinalities, self.offsets))
        n_levels, width = table.shape[1:]
        padded = torch.zeros(tape.n_fits, n_levels + 1, width)  # the last vector is for codes that are no level
        firsts = torch.arange(tape.n_fits).view(-1, 1, 1) * (n_levels + 1)
        places, y = torch.empty(codes.shape, dtype=torch.int64), new_buffer((*codes.shape, width))
        flat_places, flat_padded = places.view(-1), padded.view(-1, width)

        def locate() -> None:
            places.copy_((codes + offsets).where((codes >= 0) & (codes < counts), n_levels)).add_(firsts)

        tape.call(locate)
        tape.call(padded[:, :-1].copy_, table)
        tape.call(torch.index_select, flat_padded, 0, flat_places, out=y.view(-1, width))

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            if (grad := self.weight.grad) is not None:
                totals = new_buffer(flat_padded.shape)
                tape.call(totals.zero_)
                tape.call(totals.scatter_add_, 0, flat_places.unsqueeze(1).expand(-1, width), dy.view(-1, width))
                tape.call(grad.copy_, totals.view(padded.shape)[:, :-1])
            tape.sum_into(grad_of(self.bias), 1, tape.by_fit(dy))
            return [None]

        return _with_bias(tape, self.bias, y), backward


@builtin
class TokenizerCateg(PipeOpTorch):
    """A token for each category code: `(batch, features) -> (batch, features, d_token)`.

    A missing or new level gets its feature's bias alone.
    """

    default_id, module_generator = "nn_tokenizer_categ", CategoricalTokenizer
    input_dtypes = (INDICES,)

    class Params(_TokenParams):
        cardinalities: tuple[PositiveInt, ...] | None = Field(
            None, description="Each feature's number of levels. By default, from the task."
        )

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape, count = shapes_in[0], len(self._cardinalities(param_vals, task))
        assert_ndim(shape, 2)
        common_size([shape[1], count], "The numbers of features and of cardinalities")
        return [(shape[0], count, param_vals.d_token)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, cardinalities=self._cardinalities(param_vals, task))

    def _cardinalities(self, param_vals: ParamVals, task: OptionalTask) -> Sequence[int]:
        if param_vals.cardinalities is not None:
            return tuple(param_vals.cardinalities)
        if task is None:
            raise ShapeError("The numbers of levels come from a task. Pass task=, or set cardinalities.")
        return [len(column.levels) for column in task.columns.values() if column.is_categorical]


class AppendedToken(torch.nn.Module):
    """Appends one learned token to each sequence."""

    def __init__(self, d_token: int, initialization: Initialization) -> None:
        super().__init__()
        self.weight = _token_weights(d_token, initialization=initialization)

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([input, self.weight.expand(input.size(0), 1, -1)], dim=1)

    @rule(stacked=True)
    def record(self, tape: Tape, x: Tensor) -> Recorded:
        given = tape.by_fit(x)
        token = self.weight[:, None, None].expand(-1, given.shape[1], 1, -1)

        def backward(dy: Tensor, wanted: Sequence[bool]) -> Grads:
            tape.sum_into(self.weight.grad, 1, tape.by_fit(dy)[:, :, -1])
            return [tape.copy_of(dy[:, :-1]) if wanted[0] else None]

        shape = (*given.shape[:2], x.shape[1] + 1, x.shape[2])
        return tape.result(shape, torch.cat, [given, token], 2).flatten(0, 1), backward


@builtin
class ClsToken(FloatLayer):
    """Appends a learned token: `(batch, length, d) -> (batch, length + 1, d)`."""

    default_id, module_generator = "nn_ft_cls", AppendedToken

    class Params(params.Params):
        initialization: Initialization = "uniform"

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        assert_ndim(shape, 3)
        assert_known_dims(shape, -1, "a token")
        return [shape.resized(1, shape[1] + 1)]

    def _shape_dependent_params(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> Arguments:
        return dict(param_vals, d_token=shapes_in[0][-1])
