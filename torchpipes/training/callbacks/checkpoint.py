"""Writing checkpoints, and finding the one to resume from."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveInt

from torchpipes import params
from torchpipes.archive import remove_unfinished
from torchpipes.errors import ParamError, TrainingError
from torchpipes.registry.lookups import mlr3torch_callbacks
from torchpipes.runtime.description import Description, without_state
from torchpipes.training.callback import TorchCallback
from torchpipes.training.checkpoints import checkpoints_in, read_latest, write_checkpoint
from torchpipes.training.identity import description_of, identity_of

if TYPE_CHECKING:
    from torchpipes.training.context import Context


@mlr3torch_callbacks.builtin
class Checkpoint(TorchCallback):
    """Writes all that `resume` needs to `<path>/epoch-00001.zip`, and so on, and after the last epoch."""

    default_id = "checkpoint"
    is_passive = is_writer = True
    weight = math.inf  # the other callbacks have to finish the epoch first
    _description: Description

    class Params(params.Params):
        path: Path | Callable[[], str | Path] = Field(description="A folder, or a function that is called once a fit.")
        freq: PositiveInt = Field(1, description="Epochs between checkpoints.")
        keep: PositiveInt | None = Field(None, description="Delete all but this many of the newest.")

    def for_fit(self, ctx: "Context") -> Self:
        twin = super().for_fit(ctx)
        # Before any callback runs, which is when a resumed fit compares it.
        twin._description = (ctx.plan.job.checkpoint or {}).get("description") or description_of(ctx.plan.job)
        return twin

    def on_begin(self) -> None:
        path = self.param_vals.path
        self._folder = Path(path() if callable(path) else path).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TrainingError(f"{self._folder} cannot be the folder for checkpoints: {error}") from error
        existing = checkpoints_in(self._folder)
        if existing and not self._continues(existing[-1]):
            raise TrainingError(
                f"{self._folder} has checkpoints already, which are never overwritten. To continue the fit that "
                f"wrote them, pass resume={str(self._folder)!r}. Any other fit needs a folder of its own."
            )
        remove_unfinished(self._folder)  # only now, as the folder might have been a running fit's
        self._identity = identity_of(self.ctx)

    def on_epoch_end(self) -> None:
        ctx = self.ctx
        if ctx.epoch % self.param_vals.freq == 0 or ctx.epoch == ctx.total_epochs or ctx.terminate:
            self._description = without_state(self._description, description_of(ctx.plan.job))
            write_checkpoint(ctx, self._folder, self._identity, self._description)
            for old in checkpoints_in(self._folder)[: -(self.param_vals.keep or 0)]:
                old.unlink()

    def state_dict(self) -> Any:
        return {"path": str(self._folder)} if hasattr(self, "_folder") else None

    def _continues(self, newest: Path) -> bool:
        resume = self.ctx.settings.resume
        if isinstance(resume, bool):
            return resume
        return bool(resume.expanduser().resolve() in (self._folder.resolve(), newest.resolve()))


def checkpoint_to_resume(resume: bool | Path, callbacks: Iterable[TorchCallback]) -> dict[str, Any] | None:
    """The checkpoint that the parameter `resume` asks for, if there is one yet."""
    if resume is False:
        return None
    paths = [callback.param_vals.path for callback in callbacks if isinstance(callback, Checkpoint)]
    if isinstance(resume, Path):
        return read_latest(resume.expanduser(), may_be_new=resume in paths)
    if len(paths) != 1 or callable(paths[0]):
        raise ParamError(
            'resume=True needs one t_clbk("checkpoint") with a fixed path. Or give the folder: resume=path.'
        )
    return read_latest(paths[0].expanduser(), may_be_new=True)
