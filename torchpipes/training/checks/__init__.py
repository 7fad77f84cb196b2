"""Checks on a few rows before the first step. They change neither weights nor random state."""
