"""Where the `caravan` logger's records go from Ray's workers.

On a Ray that we start, they are relayed to the process that started it. Ray's own way is a process
that polls every log file, and it brings Ray's lines along. Elsewhere they go to the replica's log.
"""

import contextlib
import json
import logging
import queue
import socket
import sys
import threading
from pathlib import Path

REQUESTS_LOGGER = "caravan.requests"

_MAX_CHARACTERS = 8000
_MAX_BYTES = 1 << 17
_MAX_WAITING_REQUESTS = 10_000


class _Sender(logging.Handler):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(0.05)  # a terminal that is not read must not hold up serving
        # The socket holds as few as ten, and a batch of requests ends in one step.
        self._requests: queue.Queue[bytes] = queue.Queue(_MAX_WAITING_REQUESTS)
        self._thread = threading.Thread(target=self._send_requests, name="log relay", daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        fields = [record.name, record.levelno, self.format(record)[-_MAX_CHARACTERS:]]
        data = json.dumps(fields).encode()
        with contextlib.suppress(OSError, queue.Full):
            if record.name != REQUESTS_LOGGER:  # it may be this process's last words
                self._socket.sendto(data, self._address)
                return
            if self._thread.ident is None:
                self._thread.start()
            self._requests.put_nowait(data)

    def _send_requests(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            while True:
                with contextlib.suppress(OSError):
                    sender.sendto(self._requests.get(), self._address)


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


class _ToServe(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.log_to_stderr = False  # Serve's prefix would spoil a line of JSON there
        logging.getLogger("ray.serve").handle(record)


def log_to_replica() -> None:
    """Does nothing where the records already have somewhere to go, as in `caravan serve`."""
    logger = logging.getLogger("caravan")
    if not logger.handlers:
        logger.setLevel(logging.INFO)
        # The real stream: Serve may have turned `sys.stderr` into a way to its own log.
        logger.addHandler(logging.StreamHandler(sys.__stderr__))
        logger.addHandler(_ToServe())
        logger.propagate = False


def silence_ray() -> None:
    for name in ("ray", "ray.serve"):
        logging.getLogger(name).addFilter(lambda _: False)
    logging.getLogger("ray").setLevel(logging.CRITICAL)
