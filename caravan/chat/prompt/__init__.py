"""Rendering a conversation with a model's chat template."""
