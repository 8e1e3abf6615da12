"""The logic of the distributed system. It does no I/O, so it is tested without Ray or a model."""
