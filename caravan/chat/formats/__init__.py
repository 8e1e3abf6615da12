"""Tool-call formats as data, with the one parser and the one grammar builder that follow it."""
