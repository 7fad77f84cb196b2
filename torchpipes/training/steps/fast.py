"""The default step on a CPU: a replayed tail, direct Adam, and faster dropout and matrix products."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from torchpipes.training.batches import Update
from torchpipes.training.context import Context
from torchpipes.training.job import Batch
from torchpipes.training.outputs import aligned
from torchpipes.training.steps.adam import DirectAdam
from torchpipes.training.steps.derivatives import derivative_of
from torchpipes.training.steps.masks import Masks
from torchpipes.training.steps.plain import PlainStep
from torchpipes.training.steps.program import Division, Program
from torchpipes.training.steps.substitutes import substitute

_MAX_PROGRAMS = 4  # a fit has two batch sizes, unless a layer's output size depends on the data
_STEPS_PER_LOSS = 128


class FastStep(PlainStep):
    """Holds the network from the start of an epoch on.

    A user's callback may change anything, so with one the network is let go after each epoch's updates,
    and looked at anew before the next.
    """

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.description = "fast"
        self._masks = Masks()
        self._holding: ExitStack | None = None
        self._lets_go = not all(callback.is_passive for callback in ctx.callbacks.values())
        is_simple = ctx.settings.accumulate == 1 and not ctx.settings.batch_sampler
        can_replay = is_simple and ctx.settings.precision == "float32" and isinstance(ctx.network, torch.fx.GraphModule)
        self._derivative = derivative_of(ctx.job.loss, ctx.task_train) if can_replay else None

    def begin_epoch(self, keeps_outputs: bool) -> None:
        super().begin_epoch(keeps_outputs)
        self._masks.restart()
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []  # rows and their outputs, not yet in a loss
        if self._holding is None:
            self._holding = ExitStack()
            self._hold(self._holding)

    def __call__(self, update: Update) -> None:
        if self._division is None:
            super().__call__(update)
            return
        if len(self._pending) == _STEPS_PER_LOSS:
            self._settle_losses()
        self._replay(self._division, update[0])
        self._update(update)
        self._ctx.fire("on_batch_end")

    def end_epoch(self) -> tuple[float, list[torch.Tensor]]:
        ctx = self._ctx
        if self._pending and self._lets_go:  # callbacks can read the last step, as under the plain one
            rows, output = self._pending[-1]
            ctx.batch, ctx.y_hats = ctx.train.batch(rows), aligned(output, ctx.task_train)
            ctx.loss = ctx.loss_of(ctx.y_hats, ctx.batch)
        if self._pending:
            self._settle_losses()
        if self._lets_go:
            self.release()
        return super().end_epoch()

    def release(self) -> None:
        if self._holding is not None:
            self._holding.close()
            self._holding = None

    def _hold(self, until: ExitStack) -> None:
        ctx = self._ctx
        division = Division(ctx.network) if self._derivative else None  # type: ignore[arg-type]
        self._division = division if division and division.tail else None
        self._programs: dict[Any, tuple[Program, torch.Tensor]] = {}
        tail = set(division.tail.values()) if division else set()
        steady = {
            weight: None
            for layer in (division.tail.values() if division else ())
            for weight in layer.parameters()
            if weight.requires_grad
        }
        self._weights = [weight for weight in ctx.parameters.values() if weight not in steady]
        for weight in ctx.parameters.values():
            weight.grad = torch.zeros_like(weight) if weight in steady else None
        substitute((layer for layer in ctx.network.modules() if layer not in tail), self._masks, until)
        self._adam = DirectAdam(ctx.optimizer, steady) if DirectAdam.suits(ctx.optimizer) else None
        self._clipped = self._adam.weights if self._adam else list(ctx.parameters.values())
        if self._adam:
            until.callback(self._adam.release)
        n_layers = sum(node.op == "call_module" for node in division.network.graph.nodes) if division else 0
        replayed = f"{len(tail)} of {n_layers} layers replayed without autograd" if tail else "autograd"
        self.description = f"fast: {replayed}{', direct Adam' if self._adam else ''}"

    def _optimize(self) -> None:
        if self._adam is None:
            super()._optimize()
        else:
            self._adam.step()

    def _replay(self, division: Division, rows: torch.Tensor) -> None:
        """Compute the gradients for these rows."""
        data = self._ctx.train
        if division.has_front:
            for weight in self._weights:
                weight.grad = None
            edge = division.front(*[tensor.index_select(0, rows) for tensor in data.inputs])
            key: Any = tuple([(tensor.shape, tensor.requires_grad) for tensor in edge])
            program, share = self._programs.get(key) or self._plan(key, edge, rows)
            for buffer, tensor in zip(program.inputs, edge, strict=True):
                buffer.copy_(tensor.detach())
        else:
            key, sources = rows.shape[0], division.arguments_of(data.inputs)
            program, share = self._programs.get(key) or self._plan(key, [one[rows] for one in sources], rows)
            for buffer, tensor in zip(program.inputs, sources, strict=True):
                torch.index_select(tensor, 0, rows, out=buffer)
        for call in program.forward:
            call()
        slopes = self._derivative(program.output, data.target.index_select(0, rows))  # type: ignore[misc]
        if data.weights is not None:
            slopes.mul_(data.weights.index_select(0, rows))
        torch.mul(slopes, share, out=program.output_grad)
        for call in program.backward:
            call()
        self._pending.append((rows, program.output.clone()))
        if program.input_grads:
            # Autograd may keep a gradient that it is given, so it gets copies.
            grads = [grad.clone() for grad in program.input_grads.values()]
            torch.autograd.backward([edge[position] for position in program.input_grads], grads)

    def _plan(self, key: Any, like: Sequence[torch.Tensor], rows: torch.Tensor) -> tuple[Program, torch.Tensor]:
        """A program for inputs of this size, and the share that each term has in the loss."""
        ctx = self._ctx
        assert self._division is not None
        if len(self._programs) == _MAX_PROGRAMS:
            self._programs.clear()
        program = Program(self._division, like, self._masks)
        program.output = aligned(program.output, ctx.task_train)
        program.output_grad = aligned(program.output_grad, ctx.task_train)
        terms = ctx.job.loss.generate(ctx.task_train, per_row=True)(program.output, ctx.train.target[rows])
        self._programs[key] = program, program.output.new_tensor(ctx.share_of(1, terms.numel()))
        return self._programs[key]

    def _settle_losses(self) -> None:
        """The gradients need no loss, so it is computed for many steps at once."""
        data = self._ctx.train
        rows, output = (torch.cat(tensors) for tensors in zip(*self._pending, strict=True))
        weights = None if data.weights is None else data.weights.index_select(0, rows)
        loss = self._ctx.loss_of(output, Batch((), data.target.index_select(0, rows), weights, rows))
        self._losses.append((loss, len(rows)))
        self._outputs += [output] if self._keeps_outputs else []
        self._pending.clear()
