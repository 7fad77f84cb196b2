"""Which step a fit gets. The choice rests on the settings, the device and the callbacks alone."""

from torchpipes.errors import ParamError
from torchpipes.training.context import Context
from torchpipes.training.steps.cuda_graph import CudaGraphStep
from torchpipes.training.steps.distributed import DistributedStep
from torchpipes.training.steps.fast import FastStep
from torchpipes.training.steps.plain import PlainStep, needs_closure

_STEP_STAGES = ("on_batch_begin", "on_after_backward", "on_batch_end")


def choose_step(ctx: Context) -> PlainStep:
    """The step for a fit whose callbacks have begun."""
    if ctx.is_distributed:
        return DistributedStep(ctx)
    if ctx.settings.step == "plain":
        return PlainStep(ctx)
    if ctx.settings.step == "cuda_graph":
        if obstacle := _against_capturing(ctx):
            raise ParamError(f'step="cuda_graph" cannot be used: {obstacle}.')
        return CudaGraphStep(ctx)
    obstacle = _against_shortcuts(ctx) or ("" if ctx.device.type == "cpu" else f"the device is {ctx.device}")
    return PlainStep(ctx, obstacle) if obstacle else FastStep(ctx)


def _against_shortcuts(ctx: Context) -> str:
    for id, callback in ctx.callbacks.items():
        if not callback.is_passive and any(map(callback.hook, _STEP_STAGES)):
            return f"the callback {id} takes part in each step"
    if needs_closure(ctx.optimizer):
        return f"{ctx.job.optimizer.id} evaluates the loss itself"
    return "compile=True" if ctx.settings.compile else ""


def _against_capturing(ctx: Context) -> str:
    if ctx.device.type != "cuda":
        return f"the device is {ctx.device}"
    if ctx.settings.accumulate > 1 or ctx.settings.batch_sampler or ctx.settings.precision != "float32":
        return "accumulate, batch_sampler or precision is set"
    active = [id for id, callback in ctx.callbacks.items() if not callback.is_passive]
    return f"the callback {active[0]} may change the network" if active else _against_shortcuts(ctx)
