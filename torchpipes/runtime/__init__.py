"""What a fit needs of its process: random state, devices, threads, and torch's internals."""
