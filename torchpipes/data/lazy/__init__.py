"""Columns of tensors that are loaded only when a batch needs them."""
