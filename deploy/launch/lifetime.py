"""The one way in which a node starts, runs, and stops on a signal with nothing left behind."""

import contextlib
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

from caravan.config.keys import ADMIN_KEYS_VARIABLE, KEYS_VARIABLE
from caravan.errors import UserError

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Interrupts:
    """Ctrl-C, SIGTERM or a closed terminal raises KeyboardInterrupt inside `allowed()`.

    Outside, where the clean-up runs, it is kept for the next `allowed()`.
    """

    def __init__(self) -> None:
        self._allowed = False
        self._pending = False
        self._raised = False
        for number in _STOPPING:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        cleaning_up = isinstance(sys.exception(), KeyboardInterrupt | UserError)
        self._pending = cleaning_up or not self._allowed
        if not self._pending:
            self._raised = True
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed, self._raised = True, False
        try:
            if self._pending:
                self._on_signal()
            yield
            self._pending |= self._raised  # a library swallowed it
        except Exception:
            if self._raised:  # a library turned it into an error of its own, as an import may
                raise KeyboardInterrupt from None
            raise
        finally:
            self._allowed = False


class Lifetime(ABC):
    """Runs from `__enter__` on, and leaves nothing behind at `__exit__`."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.push(self._cleanup)
            self._start()
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _start(self) -> None:
        """Registers what undoes each step with `_cleanup`."""

    @abstractmethod
    def stay(self) -> None:
        """Blocks while all is well. Returns if it should be started again, or raises."""

    @abstractmethod
    def drain(self) -> None:
        """Take no more work, and return when that under way has finished or moved."""


L = TypeVar("L", bound=Lifetime)


def run_until_stopped(
    prepare: Callable[[], L], on_ready: Callable[[L], None] = lambda _: None, *, drain: bool = True
) -> None:
    """The life of `serve`, of `join` and of a `Cluster`'s process, on the main thread.

    A signal during the start undoes it. Later, one signal drains, and a second stops at once.
    """
    interrupts = _Interrupts()
    with interrupts.allowed():
        node = prepare()
    for variable in KEYS_VARIABLE, ADMIN_KEYS_VARIABLE:
        os.environ.pop(variable, None)  # or every process of Ray's would inherit it
    while True:
        with contextlib.ExitStack() as stack:
            with interrupts.allowed():
                stack.enter_context(node)
            with contextlib.suppress(KeyboardInterrupt), interrupts.allowed():
                on_ready(node)
                node.stay()
                continue
            with interrupts.allowed():
                return node.drain() if drain else None
