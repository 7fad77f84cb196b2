"""The parts of RealMLP's training (Holzmueller et al., 2024), which suit other networks too."""

import math
from functools import partial
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch.optim import lr_scheduler

from torchpipes import params
from torchpipes.errors import ParamError
from torchpipes.registry.lookups import mlr3torch_callbacks
from torchpipes.runtime.randomness import seed_for
from torchpipes.training.callback import TorchCallback
from torchpipes.training.callbacks.schedulers import Scheduler, WholeFitByStep

_LEAST_DROPOUT = 0.01  # the fast step draws no rarer masks
_ROWS_IN_A_MIX = 5


@mlr3torch_callbacks.builtin
class CosLog(Scheduler):
    """Moves the rate from 0 to its value and back `n_cycles` times, with each cycle twice as long as the last."""

    default_id, length_argument = "lr_coslog", "total_steps"

    class Params(WholeFitByStep):
        n_cycles: int = Field(4, ge=1, le=32)

    def _make(self, arguments: dict[str, Any]) -> Any:
        stretch, total = 2 ** arguments["n_cycles"] - 1, arguments["total_steps"]

        def factor(step: int) -> float:
            return (1 - math.cos(2 * math.pi * math.log2(1 + stretch * min((step + 0.5) / total, 1)))) / 2

        return lr_scheduler.LambdaLR(self.ctx.optimizer, factor)


@mlr3torch_callbacks.builtin
class FadeRegularization(TorchCallback):
    """Lowers the dropout rates and the weight decay to 0 along half a cosine, epoch by epoch, late in the fit."""

    default_id = "fade_regularization"
    steers = is_passive = True

    class Params(params.Params):
        start: float = Field(0.5, ge=0, lt=1, description="The share of the epochs that keep the full values.")

    def on_begin(self) -> None:
        if self.ctx.settings.step == "cuda_graph":
            raise ParamError(f'{self.id} changes values that step="cuda_graph" fixes. Leave out one of them.')
        self._originals: list[tuple[dict[str, Any], str, float]] = []

    def on_epoch_begin(self) -> None:
        ctx, start = self.ctx, self.param_vals.start
        progress = ((ctx.epoch - 0.5) / ctx.total_epochs - start) / (1 - start)
        if progress <= 0:
            return
        factor = (1 + math.cos(math.pi * progress)) / 2
        rates = [(vars(layer), "p") for layer in ctx.network.modules() if isinstance(layer, torch.nn.Dropout)]
        decays = [(group, "weight_decay") for group in ctx.optimizer.param_groups if "weight_decay" in group]
        self._originals = [(owner, name, owner[name]) for owner, name in (*rates, *decays)]
        for owner, name, value in self._originals:
            owner[name] = 0.0 if name == "p" and value * factor < _LEAST_DROPOUT else value * factor

    def on_before_valid(self) -> None:
        """Checkpoints and the trained network have the values that were asked for."""
        for owner, name, value in vars(self).get("_originals", ()):
            owner[name] = value

    on_exit = on_before_valid


@mlr3torch_callbacks.builtin
class InitFromData(TorchCallback):
    """Draws the linear layers anew, first to last, so that each unit has variance 1 on the training rows.

    Each unit's bias puts its zero at a random mix of five rows.
    """

    default_id = "init_from_data"
    steers = is_passive = True

    class Params(params.Params):
        max_rows: PositiveInt = 4096

    def on_begin(self) -> None:
        ctx = self.ctx
        if ctx.plan.job.checkpoint is not None:
            return
        generator = torch.Generator().manual_seed(seed_for("network", ctx.plan.job.seed, 1))
        rows = torch.randperm(len(ctx.plan.train), generator=generator)[: self.param_vals.max_rows].to(ctx.device)
        layers = [one for one in ctx.network.modules() if isinstance(one, torch.nn.Linear) and one.weight.requires_grad]
        hooks = [layer.register_forward_pre_hook(partial(_draw_anew, generator)) for layer in layers]
        try:
            with torch.no_grad():
                ctx.network.eval()(*ctx.plan.train.batch(rows).x)
            ctx.network.train()
        finally:
            for hook in hooks:
                hook.remove()


def _draw_anew(generator: torch.Generator, layer: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
    rows = inputs[0].flatten(0, -2).cpu()
    weight = torch.randn(layer.weight.shape, generator=generator) / max(layer.in_features, 1) ** 0.5
    values = rows @ weight.T
    spread = values.std(0, correction=0)
    spread = spread.where(spread > 1e-4, 1)  # the rows are all alike
    layer.weight.copy_(weight / spread.unsqueeze(1))
    if layer.bias is not None:
        picks = torch.randint(len(rows), (_ROWS_IN_A_MIX, layer.out_features), generator=generator)
        shares = torch.empty(picks.shape).exponential_(generator=generator)
        layer.bias.copy_(-(values.gather(0, picks) * shares).sum(0) / shares.sum(0) / spread)
