"""Finds how a model writes, by comparing turns that its template renders."""
