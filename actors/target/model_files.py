"""Notices a model that is overwritten in place, which changes the weights that are mapped."""

import contextlib
import os
from pathlib import Path

from caravan.actors.worker import RestartError
from caravan.llama.gguf_file import shard_paths


class ModelFiles:
    """A file that is moved over one of these is no change: the old one stays open."""

    def __init__(self, path: Path) -> None:
        self._opened: list[tuple[Path, int, tuple[int, int]]] = []
        with contextlib.suppress(OSError):  # loading says what is wrong
            for shard in shard_paths(path):
                handle = os.open(shard, os.O_RDONLY)
                self._opened.append((shard, handle, _stamp(handle)))

    def check(self) -> None:
        for path, handle, stamp in self._opened:
            if _stamp(handle) != stamp:
                raise RestartError(f"{path} was overwritten while it was in use")


def _stamp(handle: int) -> tuple[int, int]:
    status = os.fstat(handle)
    return status.st_size, status.st_mtime_ns
