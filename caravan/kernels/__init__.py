"""Caravan's own CPU kernels for matrix products, attention and sampling, and what loads them."""
