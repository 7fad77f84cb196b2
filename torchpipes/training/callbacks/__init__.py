"""The built-in callbacks. Importing them registers them."""

from torchpipes.training.callbacks import checkpoint, recipes, reporting, schedulers, triangle, unfreeze

__all__ = ["checkpoint", "recipes", "reporting", "schedulers", "triangle", "unfreeze"]
