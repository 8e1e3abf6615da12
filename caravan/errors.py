"""Errors that are the user's to mend."""


class UserError(Exception):
    """Its message is one line that names the cause; the command prints it with no traceback."""
