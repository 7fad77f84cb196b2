"""Learners: graphs that train and predict, and the presets."""
