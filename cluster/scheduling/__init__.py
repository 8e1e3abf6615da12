"""What a target decodes next, and what its KV cache holds."""
