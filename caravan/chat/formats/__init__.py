"""Tool-call formats. One file holds one format's markers, grammar and parser."""
