"""A stage's two TCP connections: from the stage before it, and to the next.

Each has a thread, so a stage computes while it transfers. It always reads, whatever it has yet to
send, so full buffers all round the ring cannot block each other.
"""

import contextlib
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice

from caravan.actors.stage.frames import HEARTBEAT_FRAME, frame_of, read_frame
from caravan.actors.worker import clock_ms
from caravan.cluster.stages.messages import StageMessage

_HEARTBEAT_S = 1.0
_SILENCE_S = 6.0
_BUFFERS_PER_SEND = 64


class StageLinks:
    """When either link breaks, both are closed, so the news goes round the ring.

    `on_message` is told when the message arrived, and `on_break` is called once, with the cause.
    """

    def __init__(
        self,
        before: socket.socket,
        after: socket.socket,
        on_message: Callable[[StageMessage, float], None],
        on_break: Callable[[Exception], None],
    ) -> None:
        self._before, self._after = before, after
        self._on_message, self._on_break = on_message, on_break
        self._unsent: deque[memoryview] = deque()
        self._sending = threading.Condition()
        self._is_broken = False
        before.settimeout(_SILENCE_S)
        after.setblocking(False)
        after.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for name, run in (("link reader", self._read), ("link writer", self._write)):
            threading.Thread(target=run, name=name, daemon=True).start()

    def send(self, message: StageMessage) -> None:
        """Never waits. What the socket takes at once does not have to wait for a thread to run."""
        frame = frame_of(message)
        with self._sending:
            if not self._is_broken:
                self._unsent.extend(frame)
                self._flush()
                if self._unsent:
                    self._sending.notify()

    def _flush(self) -> None:
        try:
            while self._unsent:
                sent = self._after.sendmsg(list(islice(self._unsent, _BUFFERS_PER_SEND)))
                while sent and sent >= len(self._unsent[0]):
                    sent -= len(self._unsent.popleft())
                if sent:
                    self._unsent[0] = self._unsent[0][sent:]
        except BlockingIOError:
            pass
        except OSError as error:
            self._break(error)

    def _write(self) -> None:
        with self._after, selectors.DefaultSelector() as writable:
            writable.register(self._after, selectors.EVENT_WRITE)
            while not self._is_broken:
                with self._sending:
                    if not self._unsent and not self._sending.wait(_HEARTBEAT_S):
                        self._unsent.append(HEARTBEAT_FRAME)
                    self._flush()
                if self._unsent:
                    writable.select(_HEARTBEAT_S)

    def _read(self) -> None:
        with self._before:
            try:
                while True:
                    if message := read_frame(self._before):
                        self._on_message(message, clock_ms())
            except TimeoutError:
                self._break(TimeoutError(f"the stage before was silent for {_SILENCE_S:g} s"))
            except Exception as error:
                self._break(error)

    def _break(self, cause: Exception) -> None:
        with self._sending:
            self._unsent.clear()
            if self._is_broken:
                return
            self._is_broken = True
            self._sending.notify()
            for connection in (self._before, self._after):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self._on_break(cause)
