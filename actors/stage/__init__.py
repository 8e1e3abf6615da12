"""The actors of a line of stages, and the links between them."""
