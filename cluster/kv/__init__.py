"""What a KV cache holds, how prefixes are shared, and what is evicted."""
