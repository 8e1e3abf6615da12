"""Ownership of native memory."""

import weakref
from collections.abc import Callable
from typing import Self

from caravan.llama.errors import ClosedError


class Native:
    """A pointer that is freed when the last reference to this object goes.

    Closing only drops a reference. So a call in progress on another thread, or an array that views
    the memory, delays the release and never sees freed memory.
    """

    def __init__(
        self, pointer: int, free: Callable[[int], None], parent: "Native | None" = None
    ) -> None:
        self.pointer = pointer
        release = weakref.finalize(self, _release, free, pointer, parent)
        # A daemon thread may still be inside llama.cpp at exit.
        release.atexit = False


def _release(free: Callable[[int], None], pointer: int, parent: Native | None) -> None:
    """Being an argument keeps the parent alive until its child is freed, in a cycle too."""
    free(pointer)


class Closeable:
    def close(self) -> None:
        """Frees the native memory, if it has any."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Owner(Closeable):
    """Holds native memory until `close()`, the end of a `with` block, or collection."""

    _native: Native | None = None

    def close(self) -> None:
        self._native = None

    @property
    def closed(self) -> bool:
        return self._native is None

    def _hold(self) -> Native:
        """Keep the result in a variable for as long as its pointer is in use."""
        native = self._native
        if native is None:
            raise ClosedError(f"this {type(self).__name__} is closed")
        return native

    def __getstate__(self) -> object:
        raise TypeError(f"a {type(self).__name__} holds native memory and cannot be copied")
