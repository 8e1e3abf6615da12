"""Reads a JSON schema into the shapes of its values, from which each notation writes a grammar."""
