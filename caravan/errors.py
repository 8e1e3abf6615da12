"""Errors that are the user's to mend."""


class UserError(Exception):
    """Its message is one line that names the cause; the command prints it with no traceback."""


class ClusterError(UserError):
    """A cluster did not start, or refused or failed a request. `status` is its HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class HubOutageError(UserError):
    """The hub is away or busy. Unlike the others, this may pass by itself."""
