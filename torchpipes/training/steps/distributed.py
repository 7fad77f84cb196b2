"""One fit in several processes, on torch's DistributedDataParallel."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from torchpipes.errors import TrainingError
from torchpipes.origins import is_users_code
from torchpipes.runtime.processes import gathered
from torchpipes.runtime.randomness import seed_for, seeded
from torchpipes.training.batches import Update
from torchpipes.training.context import Context
from torchpipes.training.identity import difference, identity_of
from torchpipes.training.job import Batch
from torchpipes.training.steps.plain import PlainStep


class DistributedStep(PlainStep):
    """All processes draw the same batches. Each takes its part, and the gradients add up to the whole batch's."""

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self.description = f"distributed: {self._size} processes"
        first, *others = gathered(identity_of(ctx))
        if found := next(filter(None, (difference(other, first) for other in others)), None):
            raise TrainingError(
                f"The processes must run the same fit, but in one of them {found}. Seed partition(), or pass "
                "distributed=False for a fit in each."
            )
        if self._needs_closure or len(ctx.plan.parameters) > len(list(ctx.network.parameters())):
            raise TrainingError("Neither L-BFGS nor a loss with weights can be distributed. Pass distributed=False.")
        self._local, self._trainable = self._network, [False] * len(self._weights)
        self._may_skip = any(map(is_users_code, ctx.network.modules()))  # it may leave weights unused

    def begin_epoch(self, updates: Sequence[Update], keeps_outputs: bool) -> None:
        super().begin_epoch(updates, keeps_outputs)
        self._is_split: list[bool] = []

    def end_epoch(self) -> tuple[float, list[torch.Tensor]]:
        for buffer in self.ctx.network.buffers():  # so that all validate alike, and stop in the same epoch
            dist.broadcast(buffer, 0)
        loss, outputs = super().end_epoch()
        parts = gathered([output.cpu() for output in outputs])
        by_batch = zip(zip(*parts, strict=True), self._is_split, strict=self._keeps_outputs)
        return loss, [torch.cat(batch) if is_split else batch[0] for batch, is_split in by_batch]

    def _own(self, rows: torch.Tensor) -> torch.Tensor:
        """This process's rows. A batch too small to give each two, as batch norm needs, goes to all."""
        return rows.tensor_split(self._size)[self._rank] if len(rows) >= 2 * self._size else rows

    def _batch(self, rows: torch.Tensor) -> Batch:
        own = self._own(rows)
        self._is_split.append(own is not rows)
        return super()._batch(own)

    def _backward(self, update: Update, keeps_outputs: bool) -> torch.Tensor:
        trainable = [weight.requires_grad for weight in self._weights]
        if trainable != self._trainable:  # the wrapper follows only the weights that were trainable when it was made
            self._trainable, self._network = trainable, self._local
            if any(trainable):
                self._network = torch.nn.parallel.DistributedDataParallel(
                    self._local, find_unused_parameters=self._may_skip
                )
        ctx = self.ctx
        # Dropout has to differ among the processes, while callbacks and samplers see one common state.
        with seeded(seed_for("network", ctx.plan.job.seed, ctx.global_step, self._rank), ctx.device):
            loss = super()._backward(update, keeps_outputs)
        dist.all_reduce(loss)
        return loss / self._size

    def _scaled(self, loss: torch.Tensor, rows: torch.Tensor, update: Update) -> torch.Tensor:
        own = self._own(rows)
        undo_averaging = 1 if own is rows else self._size
        return loss * (self.ctx.plan.share_of(len(own), sum(map(len, update))) * undo_averaging)
