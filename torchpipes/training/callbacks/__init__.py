"""The built-in callbacks. Importing them registers them."""

from torchpipes.training.callbacks import checkpoint, reporting, schedulers, unfreeze

__all__ = ["checkpoint", "reporting", "schedulers", "unfreeze"]
