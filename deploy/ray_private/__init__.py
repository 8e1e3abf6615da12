"""The only code that uses Ray's private API."""
