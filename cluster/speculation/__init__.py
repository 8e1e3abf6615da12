"""Guessing tokens, deciding how many guesses pay, and verifying them."""
