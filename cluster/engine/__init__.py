"""A target's step: who runs, what is decoded, and which tokens are kept."""
