"""The ready-made learners that are one network."""
