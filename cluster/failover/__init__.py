"""How a sequence's events reach its ingress, and what happens when its target is lost."""
