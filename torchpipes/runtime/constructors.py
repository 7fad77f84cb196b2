"""The constructor arguments of torch's own layers, recovered from their attributes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from torchpipes.params.signature import named_arguments

# Arguments that are not kept under their own name.
_RECOVERED: dict[type, Callable[[Any], dict[str, Any]]] = {
    torch.nn.MultiheadAttention: lambda layer: {"bias": layer.in_proj_bias, "add_bias_kv": layer.bias_k},
    torch.nn.TransformerEncoderLayer: lambda layer: {
        "d_model": layer.linear1.in_features,
        "nhead": layer.self_attn.num_heads,
        "dim_feedforward": layer.linear1.out_features,
        "dropout": layer.dropout.p,
        "layer_norm_eps": layer.norm1.eps,
        "batch_first": layer.self_attn.batch_first,
        "bias": layer.linear1.bias,
    },
}


def constructor_arguments(layer: torch.nn.Module) -> dict[str, Any] | None:
    """The arguments that make an equal layer, less those at their default. None if there are no such."""
    kind = type(layer)
    if getattr(torch.nn, kind.__name__, None) is not kind:
        return None
    signature = named_arguments(torch.nn.RNNBase if isinstance(layer, torch.nn.RNNBase) else kind)
    recovered = _RECOVERED.get(kind, lambda _: {})(layer)
    arguments = {}
    for name, argument in signature.items():
        if isinstance(layer, torch.nn.RNNBase) and name == "mode":
            continue
        value = recovered[name] if name in recovered else getattr(layer, name, argument.default)
        if isinstance(argument.default, bool) and isinstance(value, torch.Tensor | None):
            value = value is not None
        if not _is_default(value, argument):
            arguments[name] = value
    dtypes = {tensor.dtype for tensor in layer.state_dict().values() if tensor.is_floating_point()}
    if "dtype" in signature and dtypes - {torch.float32}:
        arguments["dtype"] = dtypes.pop()
    try:
        with torch.device("meta"):
            twin = kind(**arguments)
    except (TypeError, ValueError, RuntimeError, AssertionError):
        return None
    return arguments if _outline(twin) == _outline(layer) else None


def _is_default(value: Any, argument: inspect.Parameter) -> bool:
    values = value if isinstance(value, tuple) and isinstance(argument.default, int) else [value]
    return not isinstance(value, torch.Tensor) and all(one == argument.default for one in values)


def _outline(layer: torch.nn.Module) -> tuple[Any, ...]:
    sized = {name: one for name, one in layer.state_dict().items() if not torch.nn.parameter.is_lazy(one)}
    return repr(layer), [(name, tensor.shape, tensor.dtype) for name, tensor in sized.items()]
