"""The one training loop, with its steps, optimizers and callbacks. Knows modules and tensors, not ops."""
