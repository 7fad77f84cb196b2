"""Every use of torch's private functions. tests/runtime/test_internals.py pins what each is taken to do."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

Tensors = Sequence[torch.Tensor]

_ONE = torch.ones((), dtype=torch.float32, device="cpu")

MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))  # torch's bookkeeping, which every module has
ONNX_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"


def change_count(tensor: torch.Tensor) -> int:
    """A count of the changes in place, which all views of one memory share."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a view looks at."""
    return tensor if tensor._base is None else tensor._base


def is_saved_for_backward(tensor: torch.Tensor) -> bool:
    """Whether autograd has saved this result for the backward pass, as it does for relu."""
    return hasattr(type(tensor.grad_fn), "_saved_result")


def new_optimizer(kind: Any, groups: list[dict[str, Any]], values: Mapping[str, Any]) -> torch.optim.Optimizer:
    """`kind(groups, **values)`, without importing torch's compiler, which takes over a second."""
    optimizer: Any = kind.__new__(kind)
    optimizer.add_param_group = inspect.unwrap(kind.add_param_group).__get__(optimizer)
    optimizer.__init__(groups, **values)
    del optimizer.add_param_group
    return optimizer  # type: ignore[no-any-return]


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell schedulers that the optimizer steps, although its method is not called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def fused_adam(group: Mapping[str, Any], weights: Tensors, grads: Tensors, *state: Tensors) -> None:
    """One kernel for Adam or AdamW. `state` has both moments, the largest second ones, and the step counts."""
    kernel: Callable[..., None] = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    kernel(
        weights,
        grads,
        *state,
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it lists a module that occurs twice under both names."""
    return dict(module._modules)


def n_forward_hooks(module: torch.nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


def is_watched(module: torch.nn.Module) -> bool:
    """Whether calling the module, or computing its weights' gradients, runs someone's hook."""
    common = torch.nn.modules.module
    hooks = (
        *(module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks),
        *(common._global_forward_hooks, common._global_forward_pre_hooks),
        *(common._global_backward_hooks, common._global_backward_pre_hooks),
        *(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in module.parameters(recurse=False)),
    )
    return any(hooks)


def is_step_customised(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer's step runs someone's hook, or was replaced by anyone but a scheduler."""
    common = sys.modules[torch.optim.Optimizer.__module__]
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    step = vars(optimizer).get("step")
    is_replaced = step is not None and not getattr(step, "_wrapped_by_lr_sched", False)
    return is_replaced or any((*hooks, common._global_optimizer_pre_hooks, common._global_optimizer_post_hooks))


def without_function_modes() -> Any:
    """A context in which no `TorchFunctionMode` sees torch's calls, and so none slows them."""
    return torch._C.DisableTorchFunction()


def call_drawing_from(generator: torch.Generator, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function whose kernels take this generator in place of the global one of the CPU."""
    _push_mode(_WithGenerator(generator))  # `with` would also set flags that all threads share
    try:
        return function(*args, **kwargs)
    finally:
        _pop_mode()


class _WithGenerator(TorchDispatchMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        twin = _taking_a_generator(func)
        if twin is not None and not any(isinstance(one, torch.Generator) for one in (*args, *kwargs.values())):
            device = kwargs.get("device") or next((one.device for one in args if isinstance(one, torch.Tensor)), None)
            if device is None or device.type == "cpu":
                return twin(*args, **{**kwargs, "generator": self._generator})
        return func(*args, **kwargs)


@cache
def _taking_a_generator(kernel: Any) -> Any:
    """The overload that has a kernel's arguments and a generator, if there is one."""

    def arguments(overload: Any) -> set[tuple[str, str]]:
        return {(one.name, str(one.type)) for one in overload._schema.arguments}

    wanted = arguments(kernel) | {("generator", "Optional[Generator]")}
    overloads = (getattr(kernel.overloadpacket, name) for name in kernel.overloadpacket.overloads())
    return next((one for one in overloads if arguments(one) == wanted), None)


def count_up(counts: Tensors) -> None:
    """Add 1 to each tensor, in one call."""
    torch._foreach_add_(list(counts), _ONE, alpha=1)
