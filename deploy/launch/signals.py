"""Turns Ctrl-C, SIGTERM and a closed terminal into one exception, which spares the clean-up."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from caravan.errors import UserError

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """A signal raises KeyboardInterrupt inside `allowed()`. Outside, it is kept for the next."""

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
