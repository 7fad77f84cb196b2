"""Importing this module registers every built-in output and loss."""

from torchpipes.outputs import classes, cross_entropy, numbers

__all__ = ["classes", "cross_entropy", "numbers"]
