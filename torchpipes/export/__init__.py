"""Trained learners for other runtimes: ONNX, torch.export, and Python source."""
