"""Forward and backward passes as recorded kernel calls, which are replayed without autograd."""
