"""The one training loop, with its losses, optimizers and callbacks. Knows modules and tensors, not ops."""
