"""The ops that turn a task into a task. They learn from the training rows alone."""
