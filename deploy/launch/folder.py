"""Where a node keeps its sockets and Ray's logs while it runs."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_MAX_TEMP_PATH = 24  # Ray adds 80 characters for its sockets, whose paths end at 104


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    too_long = len(os.fsencode(parent)) + len("/caravan-12345678") > _MAX_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="caravan-", dir="/tmp" if too_long else parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
