"""Putting the actors and the server on Ray."""
