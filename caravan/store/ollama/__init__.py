"""The models that Ollama has downloaded, which are used in place and never changed."""
