"""The HTTP API. Each dialect translates to one `Job`, and back from one `Generation`."""
