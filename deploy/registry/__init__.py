"""The models that a cluster serves, which change while it runs."""
