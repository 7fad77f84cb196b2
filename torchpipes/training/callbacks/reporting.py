"""Callbacks that show how a fit is going."""

import sys
from pathlib import Path
from typing import Any

import pydantic

from torchpipes import params
from torchpipes.errors import needs_extra
from torchpipes.registry.lookups import mlr3torch_callbacks
from torchpipes.training.callback import TorchCallback


@mlr3torch_callbacks.builtin
class History(TorchCallback):
    """Keeps the history as its state. Every learner has it in `learner.history` without this."""

    default_id = "history"
    is_passive = True

    def state_dict(self) -> Any:
        return self.ctx.history.to_dict("list")


@mlr3torch_callbacks.builtin
class Progress(TorchCallback):
    """A progress bar with the latest scores, on standard error."""

    default_id = "progress"
    is_passive = is_writer = True

    class Params(params.Params):
        digits: pydantic.PositiveInt = pydantic.Field(3, description="Significant digits of the scores.")
        delay: pydantic.NonNegativeFloat = pydantic.Field(0.0, description="Seconds before the bar appears.")

    def on_begin(self) -> None:
        from torchpipes.runtime.progress_bar import ProgressBar

        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = ProgressBar(
            total=self.ctx.total_steps, initial=self.ctx.global_step, delay=self.param_vals.delay, bar_format=layout
        )

    def on_epoch_begin(self) -> None:
        self._bar.set_description_str(f"epoch {self.ctx.epoch}/{self.ctx.total_epochs}", refresh=False)

    def on_batch_end(self) -> None:
        self._bar.update(self.ctx.global_step - self._bar.n)

    def on_epoch_end(self) -> None:
        scores = self.ctx.records[-1].items()
        shown = [f"{name}={score:.{self.param_vals.digits}g}" for name, score in scores if name != "epoch"]
        self._bar.set_postfix_str(" ".join(shown), refresh=False)

    def on_exit(self) -> None:
        if hasattr(self, "_bar"):  # an earlier callback may have failed in on_begin
            self._bar.close()


@mlr3torch_callbacks.builtin
class TensorBoard(TorchCallback):
    """Logs each epoch's loss and measures for TensorBoard."""

    default_id = "tb"
    is_writer = True

    class Params(params.Params):
        path: Path
        log_train_loss: bool = pydantic.Field(False, description="Also log each step's loss, as `train.step_loss`.")

    @property
    def is_passive(self) -> bool:
        return not self.param_vals.log_train_loss

    def on_begin(self) -> None:
        with needs_extra("tb"):
            from torch.utils.tensorboard import SummaryWriter
        self._writer: Any = SummaryWriter(str(self.param_vals.path.expanduser()))

    def on_batch_end(self) -> None:
        if self.param_vals.log_train_loss:
            self._writer.add_scalar("train.step_loss", self.ctx.last_loss, self.ctx.global_step)

    def on_epoch_end(self) -> None:
        for name, score in self.ctx.records[-1].items():
            if name != "epoch":
                self._writer.add_scalar(name, score, self.ctx.epoch)

    def on_exit(self) -> None:
        if hasattr(self, "_writer"):
            self._writer.close()


def default_progress(wanted: bool | None) -> list[TorchCallback]:
    """The bar that a fit gets unasked: after two seconds, and only where a person is watching."""
    if wanted is not None:
        return [Progress()] if wanted else []
    return [Progress(delay=2)] if someone_is_watching() else []


def someone_is_watching() -> bool:
    """Whether this runs in a terminal or a notebook."""
    return (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
