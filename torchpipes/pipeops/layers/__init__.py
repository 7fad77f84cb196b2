"""The ops that are layers of a network, by family."""
