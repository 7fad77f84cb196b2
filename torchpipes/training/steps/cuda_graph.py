"""The plain step, captured once for each batch size and replayed as a CUDA graph. It has not run on a GPU yet."""

from collections import Counter
from typing import NamedTuple

import torch

from torchpipes.training.batches import Update
from torchpipes.training.context import Context
from torchpipes.training.steps.plain import PlainStep

_WARM_UP = 3  # ordinary steps, in which libraries and the optimizer allocate what a capture must not


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    rows: torch.Tensor
    loss: torch.Tensor
    output: torch.Tensor
    grads: list[torch.Tensor | None]


class CudaGraphStep(PlainStep):
    """The optimizer is part of the graph if it is fused, and no scheduler changes its numbers."""

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.description = "cuda_graph"
        self._captures: dict[int, _Capture] = {}
        self._seen: Counter[int] = Counter()
        self._stream = torch.cuda.Stream(ctx.device)
        is_fused = all(group.get("fused") for group in ctx.optimizer.param_groups)
        self._captures_update = is_fused and not any(callback.steers for callback in ctx.callbacks.values())

    def __call__(self, update: Update) -> None:
        ctx, size = self.ctx, update[0].shape[0]
        self._seen[size] += 1
        if self._seen[size] <= _WARM_UP:
            self._stream.wait_stream(torch.cuda.current_stream(ctx.device))
            with torch.cuda.stream(self._stream):
                super().__call__(update)
            torch.cuda.current_stream(ctx.device).wait_stream(self._stream)
            return
        capture = self._captures.get(size) or self._captures.setdefault(size, self._capture(update[0].clone()))
        capture.rows.copy_(update[0])
        capture.graph.replay()
        if not self._captures_update:
            for weight, grad in zip(self._weights, capture.grads, strict=True):
                weight.grad = grad
            self._update(update)
        ctx.loss = capture.loss.clone()
        self._losses.append((ctx.loss, size))
        if self._keeps_outputs:
            self._outputs.append(capture.output.clone())
        ctx.fire("on_batch_end")

    def _capture(self, rows: torch.Tensor) -> _Capture:
        ctx, graph = self.ctx, torch.cuda.CUDAGraph()
        ctx.batch = ctx.y_hats = None  # the last step's autograd graph must not reach into the capture
        groups = ctx.optimizer.param_groups if self._captures_update else []
        for group in groups:
            group["capturable"] = True
        with torch.cuda.graph(graph, stream=self._stream):
            loss = self._backward((rows,), keeps_outputs=False)
            if self._captures_update:
                self._update((rows,))
        for group in groups:
            group["capturable"] = False
        return _Capture(graph, rows, loss, ctx.y_hat.detach(), [weight.grad for weight in self._weights])
