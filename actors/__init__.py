"""The Ray actors. Each one's package also holds the callers' end of its protocol."""
