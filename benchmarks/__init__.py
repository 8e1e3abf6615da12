"""Caravan beside its peers, on the same kernels, model, cores and KV memory."""
