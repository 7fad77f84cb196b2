"""PipeOps, graphs of them, and the networks that they describe."""
