"""The target actor, and an ingress's channel to it."""
