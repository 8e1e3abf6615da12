"""Something that starts in steps, and undoes however many of them it has taken."""

import contextlib
from abc import ABC, abstractmethod
from typing import Self


class Lifetime(ABC):
    """Runs from `__enter__` on, and leaves nothing behind at `__exit__`."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _start(self) -> None:
        """Registers what undoes each step with `_cleanup`."""
