"""Keyed dictionaries and the look-ups on them. Knows nothing of what they hold."""
