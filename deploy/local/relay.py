"""Carries the `caravan` logger's records from Ray's workers to the process that started them.

Ray's own way is a process that polls every log file, and it brings Ray's lines along.
"""

import contextlib
import json
import logging
import socket
import threading
from pathlib import Path

REQUESTS_LOGGER = "caravan.requests"

_MAX_CHARACTERS = 8000
_MAX_BYTES = 1 << 17


class _Sender(logging.Handler):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def emit(self, record: logging.LogRecord) -> None:
        fields = [record.name, record.levelno, self.format(record)[-_MAX_CHARACTERS:]]
        # A terminal that is not read must not hold up serving, least of all for every request.
        self._socket.settimeout(0 if record.name == REQUESTS_LOGGER else 0.05)
        with contextlib.suppress(OSError):
            self._socket.sendto(json.dumps(fields).encode(), self._address)


def send_logs(folder: Path) -> None:
    logger = logging.getLogger("caravan")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Sender(str(folder / "log")))
    logger.propagate = False


class LogReceiver:
    """Logs each record again in this process, under its own logger's name."""

    def __init__(self, folder: Path) -> None:
        self._address = str(folder / "log")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self._address)
        self._thread = threading.Thread(target=self._receive, name="log relay", daemon=True)
        self._thread.start()

    def _receive(self) -> None:
        with self._socket:
            while data := self._socket.recv(_MAX_BYTES):
                name, level, message = json.loads(data)
                logging.getLogger(name).log(level, "%s", message)

    def close(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            with contextlib.suppress(OSError):
                sender.sendto(b"", self._address)
        self._thread.join(1)
