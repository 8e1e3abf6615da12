"""The router actor, and its clients in the ingresses and in the other actors."""
