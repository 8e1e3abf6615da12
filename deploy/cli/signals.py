"""Turns Ctrl-C, SIGTERM and a closed terminal into one exception, with no gap in the clean-up."""

import contextlib
import signal
from collections.abc import Iterator

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """A signal raises KeyboardInterrupt inside `allowed()`, once, and is otherwise only noted."""

    def __init__(self) -> None:
        self._allowed = False
        self._pending = False
        for number in _STOPPING:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._pending = not self._allowed
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            if self._pending:
                self._on_signal()
            yield
        finally:
            self._allowed = False
