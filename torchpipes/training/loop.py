"""The one training loop."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from torchpipes.data.measures import Measure
from torchpipes.data.task import Task
from torchpipes.errors import TrainingError
from torchpipes.training.checkpoints import restore_progress, restore_state
from torchpipes.training.context import Context
from torchpipes.training.fitted import FittedNetwork, evaluating
from torchpipes.training.hardware import flushing_denormals, using_threads
from torchpipes.training.job import Examples, Job
from torchpipes.training.outputs import aligned
from torchpipes.training.randomness import seed_for, seeded
from torchpipes.training.settings import auto_device
from torchpipes.training.steps.choice import choose_step
from torchpipes.training.steps.plain import PlainStep


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training, with the network as far as it came."""

    def __init__(self, fitted: FittedNetwork) -> None:
        super().__init__(f"Stopped after {fitted.epochs} epochs. The learner has the model so far.")
        self.fitted = fitted


def run_jobs(jobs: Sequence[Job]) -> list[FittedNetwork]:
    """Train each job's network. A job's result does not depend on the other jobs."""
    return [_run(job) for job in jobs]


def _run(job: Job) -> FittedNetwork:
    device = auto_device(job.settings.device)
    with seeded(seed_for("network", job.seed), device), torch.enable_grad(), ExitStack() as during_fit:
        if device.index is not None and device.type != "cpu":
            during_fit.enter_context(torch.accelerator.device_index(device.index))
        ctx = Context(job, device)
        during_fit.enter_context(using_threads(ctx.n_threads))
        during_fit.enter_context(flushing_denormals())
        during_fit.callback(ctx.fire, "on_exit")
        try:
            _begin(ctx)
            _run_epochs(ctx, choose_step(ctx))
            ctx.fire("on_end")
            if ctx.is_distributed:  # no process goes on before the last checkpoint is written
                torch.distributed.barrier()
        except KeyboardInterrupt:
            if not ctx.step:  # nothing is trained yet, so an earlier model is worth more
                raise
            raise Interrupted(FittedNetwork.of(ctx)) from None
    return FittedNetwork.of(ctx)


def _run_epochs(ctx: Context, step: PlainStep) -> None:
    try:
        while ctx.epoch < ctx.total_epochs and not ctx.terminate:
            _run_epoch(ctx, step)
    finally:
        step.release()
        ctx.step_description = step.description
        ctx.best.restore(ctx.network)


def _begin(ctx: Context) -> None:
    checkpoint = ctx.job.checkpoint
    if checkpoint is not None:
        restore_progress(ctx, checkpoint)
    ctx.fire("on_begin")
    if checkpoint is not None:
        restore_state(ctx, checkpoint)


def _run_epoch(ctx: Context, step: PlainStep) -> None:
    ctx.epoch += 1
    ctx.last_scores_train = ctx.last_scores_valid = None
    is_evaluated = ctx.epoch % ctx.settings.eval_freq == 0 or ctx.epoch == ctx.total_epochs
    ctx.fire("on_epoch_begin")
    ctx.last_scores_train = _train(ctx, step, ctx.settings.measures_train if is_evaluated else ())
    ctx.fire("on_before_valid")
    if is_evaluated and ctx.valid is not None:
        ctx.last_scores_valid = _validate(ctx, ctx.valid)
        ctx.fire("on_valid_end")
        _follow_best(ctx)
    scores = {"train": ctx.last_scores_train, "valid": ctx.last_scores_valid or {}}
    named = {f"{part}.{id}": score for part, by_id in scores.items() for id, score in by_id.items()}
    ctx.records.append({"epoch": ctx.epoch, **named})
    ctx.fire("on_epoch_end")


def _train(ctx: Context, step: PlainStep, measures: Sequence[Measure]) -> dict[str, float]:
    updates = ctx.batches.epoch()
    step.begin_epoch(updates, keeps_outputs=bool(measures))
    for ctx.step, update in enumerate(updates, start=1):
        ctx.global_step += 1
        step(update)
    loss, outputs = step.end_epoch()
    if not math.isfinite(loss) or (ctx.epoch == ctx.total_epochs and not _has_finite_weights(ctx)):
        raise TrainingError(
            f"The loss or the weights became NaN or infinite in epoch {ctx.epoch}. Likely causes: a learning "
            'rate that is too high (lower opt.lr, or set clip_norm), features that are not scaled (add po("scale")), '
            "or a logarithm, root or division in a custom layer or loss."
        )
    if not measures:
        return {"loss": loss}
    seen = torch.cat([rows for update in updates for rows in update]).cpu().numpy()
    return {"loss": loss, **_scores(ctx, measures, ctx.task_train.without_features().take(seen), outputs)}


def _validate(ctx: Context, examples: Examples) -> dict[str, float]:
    batches = torch.arange(len(examples), device=ctx.device).split(ctx.batch_size_predict)
    outputs, losses = [], []
    with evaluating(ctx.network):
        for ctx.step_valid, rows in enumerate(batches, start=1):
            ctx.batch = examples.batch(rows)
            ctx.fire("on_batch_valid_begin")
            ctx.y_hats = aligned(ctx.network(*ctx.batch.x), examples.task)
            losses.append((ctx.loss_of(ctx.y_hats, ctx.batch), len(rows)))
            outputs.append(ctx.y_hat)
            ctx.fire("on_batch_valid_end")
    loss = ctx.overall_loss(losses)
    return {"loss": loss, **_scores(ctx, ctx.settings.measures_valid, examples.task, outputs)}


def _scores(ctx: Context, measures: Sequence[Measure], task: Task, outputs: list[torch.Tensor]) -> dict[str, float]:
    if not measures:
        return {}
    output = torch.cat(outputs)
    if not output.isfinite().all():
        return {measure.id: math.nan for measure in measures}
    prediction = ctx.decoder.prediction(task, output)
    return {measure.id: measure.score(prediction) for measure in measures}


def _follow_best(ctx: Context) -> None:
    ctx.best.observe(ctx.epoch, ctx.leading_score * (1 if ctx.minimizes else -1), ctx.network)
    if 0 < ctx.settings.patience <= ctx.best.evaluations_since:
        ctx.terminate = True


def _has_finite_weights(ctx: Context) -> bool:
    return all(parameter.isfinite().all() for parameter in ctx.parameters.values())
