"""The draft actor, and a target's link to it."""
