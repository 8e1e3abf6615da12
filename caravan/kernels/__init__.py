"""Caravan's own CPU kernels for matrix products and attention, and what plugs them into ggml."""
