"""Callbacks: the base class with its stages, and making one from functions."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torchpipes import params
from torchpipes.errors import ParamError, listing, suggestion
from torchpipes.registry.lookups import t_clbk

if TYPE_CHECKING:
    from torchpipes.training.context import Context


class TorchCallback(params.Configurable):
    """Code that runs during a fit. Override any of the `on_` methods, and read `self.ctx` there.

    Each fit works on its own copy. Callbacks run by ascending `weight`, then in the order given.
    What `state_dict` returns is kept in checkpoints, and in `learner.model.callbacks` by id.

    Example:
        >>> class Count(tp.TorchCallback):
        ...     def on_epoch_end(self):
        ...         print("epoch", self.ctx.epoch)
        >>> learner = tp.lrn("classif.mlp", epochs=1, callbacks=Count()).train(tp.tsk("iris"))
        epoch 1
    """

    ctx: Context
    weight: float = 0
    steers: ClassVar[bool] = False  # it changes the training, so a fit cannot resume with other values of it
    needs_validation: ClassVar[bool] = False
    is_writer: ClassVar[bool] = False  # of several processes that share a fit, only the first runs it

    @property
    def is_passive(self) -> bool:
        """Whether it keeps its hands off the network, the batches and the gradients. Steps can then be faster."""
        return False

    def on_begin(self) -> None:
        """The network and the optimizer exist."""

    def on_epoch_begin(self) -> None:
        """`ctx.epoch` is counted up; the first is 1."""

    def on_batch_begin(self) -> None:
        """`ctx.batch` is there, and `ctx.step` and `ctx.global_step` are counted up; the first is 1."""

    def on_after_backward(self) -> None:
        """The gradients, not yet clipped, and `ctx.last_loss` are those of this batch."""

    def on_batch_end(self) -> None:
        """The optimizer has stepped."""

    def on_before_valid(self) -> None:
        """`ctx.last_scores_train` is set. Runs in every epoch."""

    def on_batch_valid_begin(self) -> None:
        """`ctx.batch` holds validation rows, and the network is in eval mode."""

    def on_batch_valid_end(self) -> None:
        """`ctx.y_hat` is the output for them."""

    def on_valid_end(self) -> None:
        """`ctx.last_scores_valid` is set."""

    def on_epoch_end(self) -> None:
        """The epoch is in `ctx.history`. Setting `ctx.terminate` makes it the last."""

    def on_end(self) -> None:
        """Training ended normally, and the network has its final weights."""

    def on_exit(self) -> None:
        """Training ended, perhaps by an error."""

    def state_dict(self) -> Any:
        """What to keep of this callback: numbers, text, tensors, and lists and dicts of them."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` returned, after `on_begin`, when a fit is resumed."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _require_stages([name for name in vars(cls) if name.startswith("on_")])

    def for_fit(self, ctx: Context) -> Self:
        """A copy that shares no state with other fits."""
        twin = self.clone()
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in _FROM_CLONE}))
        twin.ctx = ctx
        return twin

    def hook(self, stage: str) -> Callable[[], None] | None:
        """What to call at a stage, or None if there is nothing to do."""
        method: Callable[[], None] = getattr(self, stage)
        return None if getattr(method, "__func__", None) is getattr(TorchCallback, stage) else method


STAGES = [name for name in vars(TorchCallback) if name.startswith("on_")]
_FROM_CLONE = frozenset(vars(TorchCallback()))
STEP_STAGES = frozenset({"on_batch_begin", "on_after_backward", "on_batch_end"})


def _require_stages(names: list[str]) -> None:
    for name in names:
        if name not in STAGES:
            raise ParamError(f"A callback has no stage {name!r}. {suggestion(name, STAGES)}")


class FunctionCallback(TorchCallback):
    """A callback whose stages are functions of the context."""

    class Config(params.Params):
        functions: dict[str, Callable[..., Any]]

    def hook(self, stage: str) -> Callable[[], None] | None:
        function = self.config.functions.get(stage)
        return None if function is None else lambda: function(self.ctx)

    def state_dict(self) -> Any:
        function = self.config.functions.get("state_dict")
        return None if function is None else function(self.ctx)

    def load_state_dict(self, state: Any) -> None:
        if function := self.config.functions.get("load_state_dict"):
            function(self.ctx, state)


def torch_callback(id: str, *, weight: float = 0, **functions: Callable[..., Any]) -> TorchCallback:
    """A callback from functions that take the fit's context.

    Args:
        id: Its name, which must differ from those of the fit's other callbacks.
        weight: Callbacks run by ascending weight.
        functions: By stage, as in `TorchCallback`; also `state_dict(ctx)` and `load_state_dict(ctx, state)`.

    Returns:
        The callback, to pass as `callbacks=`.

    Example:
        >>> log = tp.torch_callback("log", on_epoch_end=lambda ctx: print("epoch", ctx.epoch))
        >>> learner = tp.lrn("classif.mlp", epochs=1, callbacks=log).train(tp.tsk("iris"))
        epoch 1
    """
    _require_stages([name for name in functions if name not in ("state_dict", "load_state_dict")])
    callback = FunctionCallback(functions, id=id)
    callback.weight = weight
    return callback


def as_torch_callback(callback: Any, **values: Any) -> TorchCallback:
    """Convert to a callback.

    Args:
        callback: A key, a `TorchCallback`, or its class.
        values: Its parameters, and `id`.

    Returns:
        A new callback.

    Example:
        >>> tp.as_torch_callback("progress", digits=2).param_set["digits"]
        2
    """
    if isinstance(callback, type) and issubclass(callback, TorchCallback):
        return callback(**values)
    return t_clbk(callback, **values)


def as_torch_callbacks(callbacks: Any) -> list[TorchCallback]:
    """One or several callbacks as a list, with distinct ids."""
    listed = [as_torch_callback(one) for one in (callbacks if isinstance(callbacks, list | tuple) else [callbacks])]
    ids = [callback.id for callback in listed]
    if len(set(ids)) < len(ids):
        raise ParamError(f"Callbacks need distinct ids, got {listing(ids)}. Pass id= to t_clbk().")
    return listed
