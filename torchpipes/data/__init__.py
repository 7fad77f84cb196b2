"""Tasks, their columns, splits, predictions and measures."""
