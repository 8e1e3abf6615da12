"""Choosing a token from logits, as a pure function of seed and position."""
