"""Checks and decodes the images and sounds that clients send."""
