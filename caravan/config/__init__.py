"""The settings of a cluster: their schema, their file, their errors, and API keys."""
