"""The shortcuts that suit a network and its optimizer as they are at one moment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipes.outputs.loss import Gradient
from torchpipes.outputs.shape import aligned
from torchpipes.runtime.internals import is_watched, without_function_modes
from torchpipes.tape.masks import Masks
from torchpipes.tape.program import Program, SplitNetwork
from torchpipes.training.callback import STEP_STAGES
from torchpipes.training.context import Context
from torchpipes.training.steps.adam import DirectAdam
from torchpipes.training.steps.substitutes import Substitutes

_MAX_PROGRAMS = 4  # a fit has two batch sizes, unless a layer's output size depends on the data


class Shortcuts:
    """A replayed tail, faster methods for the other layers, and direct Adam. `release` undoes them.

    If callbacks watch the steps, nothing that they can see is shared or stays replaced between passes.
    """

    def __init__(
        self, ctx: Context, masks: Masks, gradient: Gradient | None, weight_buffer: Tensor | None = None
    ) -> None:
        self.ctx, self._masks, self._gradient = ctx, masks, gradient
        self._is_watched = bool(ctx.watched_stages() & STEP_STAGES)
        self._programs: dict[Any, tuple[Program, Tensor]] = {}
        can_divide = gradient is not None and isinstance(ctx.network, torch.fx.GraphModule)
        self._split = SplitNetwork(ctx.network) if can_divide else None  # type: ignore[arg-type]
        self._tail = dict.fromkeys(self._split.tail.values() if self._split else ())
        self.replays = bool(self._tail)
        persistent = [weight for layer in self._tail for weight in layer.parameters() if weight.requires_grad]
        for weight in () if self._is_watched else persistent:
            weight.grad = torch.zeros_like(weight)
        self.adam = None
        if DirectAdam.suits(ctx.optimizer):
            self.adam = DirectAdam(ctx.optimizer, [] if self._is_watched else persistent, weight_buffer)
        self._grads: dict[Tensor, Any] = {
            weight: torch.zeros_like(weight) if self._is_watched else weight.grad for weight in persistent
        }
        self.under_autograd = [weight for weight in ctx.weights() if weight not in self._grads]
        self.substitutes = Substitutes(ctx.network, masks, but=self._tail)
        self._assumptions = self._present_assumptions()

    @property
    def description(self) -> str:
        n_layers = len(self._split.calls) if self._split else 0
        passes = f"{len(self._tail)} of {n_layers} layers replayed without autograd" if self.replays else "autograd"
        return passes + (", direct Adam" if self.adam else "")

    def release(self) -> None:
        """Leave the network and the optimizer as ordinary ones."""
        if self.adam:
            self.adam.release()

    def are_stale(self) -> bool:
        """Whether someone changed anything that the shortcuts assume."""
        return self._present_assumptions() != self._assumptions

    @property
    def split(self) -> SplitNetwork:
        assert self._split is not None
        return self._split

    @property
    def gradient(self) -> Gradient:
        assert self._gradient is not None
        return self._gradient

    def replay(self, inputs: Sequence[Tensor], encoded_target: Tensor, weights: Tensor | None) -> Tensor:
        """Give all weights their gradients for a batch, and return the network's output."""
        tail_inputs = self.run_front(inputs)
        key = tuple([(tensor.shape, tensor.requires_grad) for tensor in tail_inputs])
        if self._is_watched:  # a rule looks for the gradients' buffers here
            for weight, buffer in self._grads.items():
                weight.grad = buffer
        if key not in self._programs:
            if len(self._programs) == _MAX_PROGRAMS:
                self._programs.clear()
            self._programs[key] = self.program_for(tail_inputs)
        output = self.run(*self._programs[key], tail_inputs, encoded_target, weights)
        if self._is_watched:
            for weight, buffer in self._grads.items():
                weight.grad = buffer.clone()
        return output

    def run_front(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tail's inputs."""
        for weight in self.under_autograd:
            weight.grad = None
        if not self.split.has_front:
            return self.split.front(*inputs)
        with self.substitutes:
            return self.split.front(*inputs)

    def program_for(self, tail_inputs: Sequence[Tensor], others: Sequence["Shortcuts"] = ()) -> tuple[Program, Tensor]:
        """A program for such inputs, also for the `others` of a stack, and each term's share in its fit's loss."""
        fits, task = [self, *others], self.ctx.task_train
        program = Program([fit.split for fit in fits], tail_inputs, [fit._masks for fit in fits])
        program.output, program.output_grad = aligned(program.output, task), aligned(program.output_grad, task)
        share = self.ctx.plan.share_of(1, self.gradient.n_terms(program.output) // len(fits))
        return program, program.output.new_tensor(share / self.gradient.n_members)

    def run(
        self,
        program: Program,
        share: Tensor,
        tail_inputs: Sequence[Tensor],
        encoded_target: Tensor,
        weights: Tensor | None,
    ) -> Tensor:
        """The tail's passes, and the front's backward pass. Returns the output."""
        with without_function_modes():
            by_output = self.gradient.of(program.run_forward(tail_inputs), encoded_target)
            if weights is not None:
                by_output.mul_(weights.view(-1, *[1] * (by_output.ndim - 1)))
            torch.mul(by_output, share, out=program.output_grad)
            for call in program.backward:
                call()
            output = program.output.clone()
        if program.input_grads:
            grads = [grad.clone() for grad in program.input_grads.values()]  # autograd may keep what it is given
            torch.autograd.backward([tail_inputs[position] for position in program.input_grads], grads)
        return output

    def _present_assumptions(self) -> list[Any]:
        network, optimizer = self.ctx.network, self.ctx.optimizer
        return [
            (network, is_watched(network), list(network.modules())),
            [(id(weight), weight.data_ptr(), weight.requires_grad) for weight in network.parameters()],
            [buffer.data_ptr() for buffer in network.buffers()],
            [
                (is_watched(layer), [value for value in vars(layer).values() if not isinstance(value, Tensor | dict)])
                for outer in self._tail
                for layer in outer.modules()
            ],
            (optimizer, DirectAdam.suits(optimizer)),
            [(id(group), *map(id, group["params"])) for group in optimizer.param_groups],
        ]
