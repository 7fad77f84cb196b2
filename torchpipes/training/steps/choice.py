"""Which step a fit gets. The choice rests on the settings, the device and the callbacks alone."""

from torchpipes.errors import ParamError
from torchpipes.training.context import Context
from torchpipes.training.steps.cuda_graph import CudaGraphStep
from torchpipes.training.steps.distributed import DistributedStep
from torchpipes.training.steps.fast import FastStep
from torchpipes.training.steps.plain import PlainStep, needs_closure

_STREAMED = "lazy tensors are read batch by batch"


def choose_step(ctx: Context) -> PlainStep:
    """The step for a fit whose callbacks have begun."""
    if ctx.plan.is_distributed and ctx.settings.step != "cuda_graph":
        return DistributedStep(ctx)
    if ctx.settings.step == "plain":
        return PlainStep(ctx)
    if ctx.settings.step == "cuda_graph":
        if obstacle := _against_capturing(ctx):
            raise ParamError(f'step="cuda_graph" cannot be used: {obstacle}.')
        return CudaGraphStep(ctx)
    if ctx.settings.compile or ctx.device.type != "cpu":
        return PlainStep(ctx, "compile=True" if ctx.settings.compile else f"the device is {ctx.device}")
    return FastStep(ctx)


def _against_capturing(ctx: Context) -> str:
    if ctx.plan.is_distributed:
        return "several processes share the fit"
    if ctx.device.type != "cuda":
        return f"the device is {ctx.device}"
    if ctx.plan.train.stream is not None:
        return _STREAMED
    settings = ctx.settings
    if settings.accumulate > 1 or settings.batch_sampler or settings.compile or settings.precision != "float32":
        return "accumulate, batch_sampler, compile or precision is set"
    if needs_closure(ctx.optimizer):
        return f"{ctx.plan.job.optimizer.id} evaluates the loss itself"
    return "a callback may change the network" if ctx.watched_stages() else ""


def against_stacking(ctx: Context) -> str:
    """Why a fit cannot join a stack, or nothing if it can."""
    settings = ctx.settings
    if ctx.plan.is_distributed or ctx.device.type != "cpu" or settings.step != "auto" or settings.compile:
        return "only the fast step stacks"
    if settings.sampler or settings.batch_sampler:
        return "a sampler draws the rows"
    if ctx.plan.train.stream is not None:
        return _STREAMED
    if ctx.plan.job.checkpoint is not None:
        return "the fit resumes"
    for callback in ctx.plan.job.callbacks:
        if callback.is_writer or not callback.is_passive:
            return f"the callback {callback.id} needs the fit to itself"
    step = FastStep(ctx)
    shortcuts = step.take_shortcuts()
    step.release()
    if not shortcuts.replays:
        return "the last layer, the loss or a setting needs autograd"
    if not shortcuts.gradient.stacks:
        return "the loss may depend on the training rows"
    return "" if shortcuts.adam else "only Adam and AdamW stack"
