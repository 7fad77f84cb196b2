"""Public checks that an op or a learner behaves as the rest of the package expects."""
