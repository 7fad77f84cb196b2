"""The ready-made learners. Importing them registers them."""

from torchpipes.learners.presets import (
    featureless,
    ft_transformer,
    mlp,
    module,
    ramp_mlp,
    realmlp,
    tab_resnet,
    tabm,
    vision,
)

__all__ = ["featureless", "ft_transformer", "mlp", "module", "ramp_mlp", "realmlp", "tab_resnet", "tabm", "vision"]
