"""The encoder actor, and an ingress's calls to it."""
