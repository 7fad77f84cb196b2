"""The ready-made learners. Importing them registers them."""

from torchpipes.learners.presets import featureless, mlp, module

__all__ = ["featureless", "mlp", "module"]
