"""From what the user names to a GGUF file: inspection, download, conversion and the cache."""
