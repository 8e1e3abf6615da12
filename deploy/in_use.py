"""Lets one process see that another is serving a file, even while that model sleeps."""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def mark_in_use(path: Path) -> BinaryIO:
    """Until the result is closed."""
    file = path.open("rb")
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return file


def is_in_use(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
