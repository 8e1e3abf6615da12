"""Tokens to text: incremental decoding, stop strings, reasoning and tool calls."""
