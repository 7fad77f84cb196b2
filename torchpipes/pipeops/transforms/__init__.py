"""The ops that add steps to lazy tensors."""
