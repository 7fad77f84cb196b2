"""The shortcuts that suit a network and its optimizer as they are at one moment."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchpipes.training.context import Context
from torchpipes.training.internals import has_step_hooks, is_watched
from torchpipes.training.outputs import aligned
from torchpipes.training.steps.adam import DirectAdam
from torchpipes.training.steps.derivatives import Derivative
from torchpipes.training.steps.masks import Masks
from torchpipes.training.steps.program import Division, Program
from torchpipes.training.steps.substitutes import substitute
from torchpipes.training.steps.tape import Rule

_MAX_PROGRAMS = 4  # a fit has two batch sizes, unless a layer's output size depends on the data


class Shortcuts:
    """A replayed tail, faster methods for the other layers, and direct Adam. `release` undoes them.

    Attributes:
        under_autograd: The weights whose gradients autograd gives.
        updated: All weights, those in a flat buffer as one.
    """

    def __init__(self, ctx: Context, masks: Masks, derivative: Derivative | None, room: Tensor | None = None) -> None:
        self.ctx, self._masks, self._derivative = ctx, masks, derivative
        self._undo = ExitStack()
        self._programs: dict[Any, tuple[Program, Tensor]] = {}
        can_divide = derivative is not None and isinstance(ctx.network, torch.fx.GraphModule)
        self._division = Division(ctx.network) if can_divide else None  # type: ignore[arg-type]
        self._tail = dict.fromkeys(self._division.tail.values() if self._division else ())
        self.replays = bool(self._tail)
        self._steady = {weight: None for layer in self._tail for weight in layer.parameters() if weight.requires_grad}
        self.under_autograd: list[Tensor] = [w for w in ctx.parameters.values() if w not in self._steady]
        for weight in self._steady:
            weight.grad = torch.zeros_like(weight)
        substitute((layer for layer in ctx.network.modules() if layer not in self._tail), masks, self._undo)
        self.adam = DirectAdam(ctx.optimizer, self._steady, room) if DirectAdam.suits(ctx.optimizer) else None
        self.updated: list[Tensor] = self.adam.weights if self.adam else list(ctx.parameters.values())
        if self.adam:
            self._undo.callback(self.adam.release)
        self._grads = [weight.grad for weight in self._steady]
        self._premises = self._present_premises()

    @property
    def description(self) -> str:
        n_layers = len(self._division.calls) if self._division else 0
        passes = f"{len(self._tail)} of {n_layers} layers replayed without autograd" if self.replays else "autograd"
        return passes + (", direct Adam" if self.adam else "")

    def release(self) -> None:
        """Leave the network and the optimizer as ordinary ones."""
        self._undo.close()

    def are_stale(self) -> bool:
        """Whether someone changed what the shortcuts rest on."""
        has_other_grads = any(weight.grad is not grad for weight, grad in zip(self._steady, self._grads, strict=True))
        return has_other_grads or self._present_premises() != self._premises

    @property
    def division(self) -> Division:
        assert self._division is not None
        return self._division

    @property
    def derivative(self) -> Derivative:
        assert self._derivative is not None
        return self._derivative

    def replay(self, inputs: Sequence[Tensor], goal: Tensor, weights: Tensor | None) -> Tensor:
        """Give all weights their gradients for a batch, and return the network's output."""
        edge = self.run_front(inputs)
        key = tuple([(tensor.shape, tensor.requires_grad) for tensor in edge])
        if key not in self._programs:
            if len(self._programs) == _MAX_PROGRAMS:
                self._programs.clear()
            self._programs[key] = self.plan(edge)
        return self.run(*self._programs[key], edge, goal, weights)

    def run_front(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tail's inputs."""
        for weight in self.under_autograd:
            weight.grad = None
        return self.division.front(*inputs)

    def plan(self, edge: Sequence[Tensor], record: Rule | None = None, n_members: int = 1) -> tuple[Program, Tensor]:
        """A program for inputs of this size, and the share that each term has in its member's loss."""
        program, task = Program(self.division, edge, self._masks, record=record), self.ctx.task_train
        program.output, program.output_grad = aligned(program.output, task), aligned(program.output_grad, task)
        n_terms = len(program.output) if self.derivative.has_one_term_a_row else program.output.numel()
        return program, program.output.new_tensor(self.ctx.share_of(1, n_terms // n_members))

    def run(
        self, program: Program, share: Tensor, edge: Sequence[Tensor], goal: Tensor, weights: Tensor | None
    ) -> Tensor:
        """The tail's passes, and the front's backward pass. Returns the output."""
        slopes = self.derivative.slope(program.run_forward(edge), goal)
        torch.mul(slopes if weights is None else slopes.mul_(weights), share, out=program.output_grad)
        for call in program.backward:
            call()
        if program.input_grads:
            grads = [grad.clone() for grad in program.input_grads.values()]  # autograd may keep what it is given
            torch.autograd.backward([edge[position] for position in program.input_grads], grads)
        return program.output.clone()

    def _present_premises(self) -> list[Any]:
        network, optimizer = self.ctx.network, self.ctx.optimizer
        return [
            (network, is_watched(network), list(network.modules())),
            [(id(weight), weight.data_ptr(), weight.requires_grad) for weight in network.parameters()],
            [buffer.data_ptr() for buffer in network.buffers()],
            [
                (is_watched(layer), [value for value in vars(layer).values() if not isinstance(value, Tensor | dict)])
                for layer in self._tail
            ],
            [grad.data_ptr() for grad in self._grads if grad is not None],
            (
                optimizer,
                has_step_hooks(optimizer),
                [(id(group), len(group["params"])) for group in optimizer.param_groups],
            ),
            [[one.data_ptr() for one in optimizer.state.get(weight, {}).values()] for weight in self._steady]
            if self.adam
            else None,
        ]
