"""The one training loop."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from torchpipes.data.measures import Measure
from torchpipes.data.prediction import Prediction
from torchpipes.data.task import Task
from torchpipes.errors import TrainingError, advice, in_a_preset
from torchpipes.outputs.shape import aligned
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.devices import auto_device
from torchpipes.runtime.hardware import flushing_denormals, using_threads
from torchpipes.runtime.modules import evaluating
from torchpipes.runtime.processes import gathered
from torchpipes.runtime.randomness import OwnDraws, seed_for, seeded
from torchpipes.training.batches import Update
from torchpipes.training.checkpoints import restore_progress, restore_state
from torchpipes.training.context import Context, new_fit
from torchpipes.training.fitted import FittedNetwork, joined_outputs
from torchpipes.training.job import Examples, Job
from torchpipes.training.steps.choice import against_stacking, choose_step
from torchpipes.training.steps.plain import PlainStep
from torchpipes.training.steps.stack import Stack, shared_steps


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training, with the network as far as it came."""

    def __init__(self, fitted: FittedNetwork) -> None:
        super().__init__(f"Stopped after {fitted.epochs} epochs. The learner has the model so far.")
        self.fitted = fitted


class _Fit:
    """One job's way through the loop. An error ends it, and no other."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.ctx = new_fit(job, device)
        self.step: PlainStep | None = None
        self.error: Exception | None = None
        self.description = ""  # of its step

    @property
    def goes_on(self) -> bool:
        return self.error is None and self.ctx.epoch < self.ctx.total_epochs and not self.ctx.terminate

    def begin(self) -> None:
        with self:
            _begin(self.ctx)
            self.step = choose_step(self.ctx)

    def settle(self) -> None:
        """Leave the network as an ordinary one, with its best weights."""
        for examples in (self.ctx.plan.train, self.ctx.plan.valid):
            if examples is not None and examples.stream is not None:
                examples.stream.close()
        if self.step is not None:
            self.step.release()
            self.description = self.description or self.step.description
        self.ctx.best.restore(self.ctx.network)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
        return isinstance(error, Exception)


@torch_defaults()
def run_jobs(jobs: Sequence[Job]) -> list[FittedNetwork | Exception]:
    """Train jobs of one `stack_key` as one stack. A job that fails has its error in its place."""
    if not jobs:
        return []
    try:
        with in_a_preset(jobs[0].is_preset):
            return _run(jobs)
    except Exception as error:
        if len(jobs) == 1:
            return [error]
        reason = str(error)  # it is not known whose fault this is, so each job gets its own try
    results = [result for job in jobs for result in run_jobs([job])]
    for result in results:
        if isinstance(result, FittedNetwork):
            result.step += f"; not stacked: {reason}"
    return results


def _run(jobs: Sequence[Job]) -> list[FittedNetwork | Exception]:
    device = auto_device(jobs[0].settings.device)
    borrowing = needed_by(*jobs, torch.compile if jobs[0].settings.compile else None)
    with seeded(seed_for("network", jobs[0].seed), device, borrowing), ExitStack() as during_fit:
        if device.index is not None and device.type != "cpu":
            during_fit.enter_context(torch.accelerator.device_index(device.index))
        fits = [_Fit(jobs[0], device)] if len(jobs) == 1 else [_stacked_fit(job, device) for job in jobs]
        if len(fits) > 1 and (obstacle := against_stacking(fits[0].ctx)):
            raise TrainingError(obstacle)
        during_fit.enter_context(using_threads(fits[0].ctx.plan.n_threads))
        if jobs[0].settings.step != "plain":
            during_fit.enter_context(flushing_denormals())
        for fit in fits:
            during_fit.callback(fit.ctx.fire, "on_exit")
        try:
            _run_epochs(fits)
            for fit in (fit for fit in fits if fit.error is None):
                with fit:
                    fit.ctx.fire("on_end")
                    if fit.ctx.plan.is_distributed:  # no process goes on before the last checkpoint is written
                        torch.distributed.barrier()
        except KeyboardInterrupt:
            if len(fits) > 1 or not fits[0].ctx.has_stepped:  # with nothing trained, an earlier model is worth more
                raise
            raise Interrupted(FittedNetwork.of(fits[0].ctx, fits[0].description)) from None
    return [fit.error or FittedNetwork.of(fit.ctx, fit.description) for fit in fits]


def _stacked_fit(job: Job, device: torch.device) -> _Fit:
    with seeded(seed_for("network", job.seed), device):
        fit = _Fit(job, device)
        fit.ctx.draws = OwnDraws()
    return fit


def _run_epochs(fits: Sequence[_Fit]) -> None:
    stack: Stack | None = None
    try:
        for fit in fits:
            fit.begin()
            fit.description = f"stacked: {len(fits)} fits" if len(fits) > 1 else ""
        while active := [fit for fit in fits if fit.goes_on]:
            steps: list[Any] = [fit.step for fit in active]
            updates = [_begin_epoch(fit.ctx) for fit in active]
            n_shared = shared_steps(updates) if len(active) > 1 else 0
            if n_shared and (stack is None or stack.fits != steps):
                stack = Stack(steps)
            for fit, step, own in zip(active, steps, updates, strict=True):
                step.begin_epoch(own[n_shared:], keeps_outputs=bool(_train_measures(fit.ctx)))
            if n_shared and stack is not None:
                stack.train([own[:n_shared] for own in updates])
            for fit, step, own in zip(active, steps, updates, strict=True):
                with fit, fit.ctx.draws:
                    _finish_epoch(fit.ctx, step, own, n_shared)
    finally:
        for fit in fits:
            fit.settle()


def _begin(ctx: Context) -> None:
    checkpoint = ctx.plan.job.checkpoint
    if checkpoint is not None:
        restore_progress(ctx, checkpoint)
    ctx.fire("on_begin")
    if checkpoint is not None:
        restore_state(ctx, checkpoint)


def _begin_epoch(ctx: Context) -> list[Update]:
    ctx.epoch += 1
    ctx.last_scores_train = ctx.last_scores_valid = None
    ctx.fire("on_epoch_begin")
    ctx.step = 0
    return ctx.batches.epoch()


def _is_evaluated(ctx: Context) -> bool:
    return bool(ctx.epoch % ctx.settings.eval_freq == 0 or ctx.epoch == ctx.total_epochs)


def _train_measures(ctx: Context) -> Sequence[Measure]:
    return ctx.settings.measures_train if _is_evaluated(ctx) else ()


def _finish_epoch(ctx: Context, step: PlainStep, updates: Sequence[Update], n_done: int) -> None:
    for update in updates[n_done:]:
        ctx.count_step()
        step(update)
        if ctx.stops_after_step:
            updates = updates[: ctx.step]
            break
    ctx.last_scores_train = _train_scores(ctx, step, updates)
    ctx.fire("on_before_valid")
    if _is_evaluated(ctx) and ctx.plan.valid is not None:
        ctx.last_scores_valid = _validate(ctx, ctx.plan.valid)
        ctx.fire("on_valid_end")
        _follow_best(ctx)
    scores = {"train": ctx.last_scores_train, "valid": ctx.last_scores_valid or {}}
    named = {f"{part}.{id}": score for part, by_id in scores.items() for id, score in by_id.items()}
    ctx.records.append({"epoch": ctx.epoch, **named})
    ctx.fire("on_epoch_end")
    if ctx.plan.is_distributed:
        ctx.terminate = any(gathered(ctx.terminate))


def _train_scores(ctx: Context, step: PlainStep, updates: Sequence[Update]) -> dict[str, float]:
    measures = _train_measures(ctx)
    loss, outputs = step.end_epoch()
    if not math.isfinite(loss) or (ctx.epoch == ctx.total_epochs and not _has_finite_weights(ctx)):
        raise TrainingError(
            f"The loss or the weights became NaN or infinite in epoch {ctx.epoch}. Likely causes: a learning rate "
            "that is too high (lower opt.lr), a logarithm, root or division in a custom layer or loss, or large values "
            + advice(
                graph='in the inputs (po("respace") >> po("scale") scales a table) or in a target that is not scaled.',
                preset="in a lazy tensor or in a target that is not scaled.",
            )
        )
    if not measures:
        return {"loss": loss}
    seen = torch.cat([rows for update in updates for rows in update]).cpu().numpy()
    return {"loss": loss, **_scores(measures, _prediction(ctx, ctx.task_train.without_features().take(seen), outputs))}


def _validate(ctx: Context, examples: Examples) -> dict[str, float]:
    measures = ctx.settings.measures_valid
    by_part = () if measures else ctx.plan.job.valid_parts  # a part's loss comes from batches of its own
    parts = torch.arange(len(examples), device=ctx.device).split(by_part or len(examples))
    batches = [rows for part in parts for rows in part.split(ctx.plan.batch_size_predict)]
    examples.announce(batches)
    outputs, losses = [], []
    with evaluating(ctx.network):
        for ctx.step_valid, rows in enumerate(batches, start=1):
            ctx.batch = examples.batch(rows)
            ctx.fire("on_batch_valid_begin")
            ctx.y_hats = aligned(ctx.network(*ctx.batch.x), examples.task)
            losses.append((ctx.plan.loss_of(ctx.loss_fn, ctx.y_hats, ctx.batch), len(rows)))
            outputs.append(ctx.y_hat)
            ctx.fire("on_batch_valid_end")
    prediction = _prediction(ctx, examples.task, outputs) if measures or ctx.held_out else None
    if ctx.held_out and prediction:
        ctx.held_out.observe(
            ctx.epoch, prediction, batches, lambda some: ctx.plan.overall_loss([losses[at] for at in some])
        )
    return {"loss": ctx.plan.overall_loss(losses), **_scores(measures, prediction)}


def _prediction(ctx: Context, task: Task, outputs: list[torch.Tensor]) -> Prediction | None:
    output = joined_outputs(outputs)
    return ctx.plan.decoder.prediction(task, output) if output.isfinite().all() else None


def _scores(measures: Sequence[Measure], prediction: Prediction | None) -> dict[str, float]:
    return {measure.id: math.nan if prediction is None else measure.score(prediction) for measure in measures}


def _follow_best(ctx: Context) -> None:
    ctx.best.observe(ctx.epoch, ctx.leading_score * (1 if ctx.minimizes else -1), ctx.network)
    if ctx.is_out_of_patience:
        ctx.terminate = True


def _has_finite_weights(ctx: Context) -> bool:
    return all(parameter.isfinite().all() for parameter in ctx.plan.parameters.values())
