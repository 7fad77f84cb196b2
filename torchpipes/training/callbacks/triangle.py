"""A schedule that can end on time."""

import time
from typing import Any

from pydantic import Field, PositiveFloat
from torch.optim import lr_scheduler

from torchpipes import params
from torchpipes.errors import ParamError
from torchpipes.registry.lookups import mlr3torch_callbacks
from torchpipes.training.callbacks.schedulers import Scheduler, WholeFitByStep


@mlr3torch_callbacks.builtin
class Triangle(Scheduler):
    """Raises the rate in a line from 0 to its value, and lowers it in a line to 0, step by step."""

    default_id, length_argument = "lr_triangle", "total_steps"

    class Params(WholeFitByStep):
        warmup: params.Fraction = Field(0.1, description="The share of the steps in which the rate rises.")
        seconds: PositiveFloat | None = Field(
            None, description="If the steps would take longer, the rate follows the clock, and the fit ends on time."
        )

    def _make(self, arguments: dict[str, Any]) -> Any:
        warmup, total, seconds = arguments["warmup"], arguments["total_steps"], arguments["seconds"]
        if seconds and self.ctx.plan.is_distributed:
            raise ParamError(f"{self.id}: processes that share a fit have no common clock. Leave out the time limit.")
        start = time.monotonic()

        def factor(step: int) -> float:
            progress = (step + 0.5) / total
            # A slow first step must not change a fit that has time enough, so the clock starts with a tenth to spare.
            if seconds and (by_clock := ((time.monotonic() - start) / seconds - 0.1) / 0.9) > progress:
                progress = by_clock
                if progress >= 1:
                    self.ctx.stop_after_step()
            return float(max(min(progress / warmup, (1 - progress) / (1 - warmup)), 0))

        return lr_scheduler.LambdaLR(self.ctx.optimizer, factor)
