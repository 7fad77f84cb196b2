"""What a network's output means, and the losses on it."""
