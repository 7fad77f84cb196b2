"""Every use of torch's private functions. tests/steps/test_internals.py pins what each is taken to do."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]

_ONE = torch.ones((), dtype=torch.float32, device="cpu")

ONNX_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"


def change_count(tensor: torch.Tensor) -> int:
    """A count of the changes in place, which all views of one memory share."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a view looks at."""
    return tensor if tensor._base is None else tensor._base


def is_kept_by_its_maker(tensor: torch.Tensor) -> bool:
    """Whether the gradient of the function that gave a tensor is computed from it, as that of relu is."""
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


def onednn_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`input @ weight.T + bias` through oneDNN, without autograd."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")  # type: ignore[no-any-return]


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


def count_up(counts: Tensors) -> None:
    """Add 1 to each tensor, in one call."""
    torch._foreach_add_(list(counts), _ONE, alpha=1)
