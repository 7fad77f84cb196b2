"""Importing this module registers every built-in learner."""

from torchpipes.learners import auto, presets

__all__ = ["auto", "presets"]
