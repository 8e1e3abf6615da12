"""uvicorn's HTTP connection, with the limits that it lacks before a request reaches the API."""

import asyncio
import contextlib
import json
import resource
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from caravan.server import limits
from caravan.server.errors import ApiError

_LINGER_S = 2.0  # a client that is still sending can read its answer only if the rest is taken
_BODY_AT_SHUTDOWN_S = 2.0
_MOST_PIPELINED = 16
_WANTED_FILES, _SPARE_FILES = 10_240, 256


def allow_connections() -> None:
    """Raises this process's limit on open files, and keeps some of them for Ray."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    HttpConnection.most = min(soft, wanted) - _SPARE_FILES if soft > 0 else wanted


class HttpConnection(HttpToolsProtocol):
    most: ClassVar[int] = _WANTED_FILES  # beyond it, the one that has been idle longest is closed
    _idle: ClassVar[dict["HttpConnection", None]] = {}  # those with no request in the API

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # since the parser last got anywhere: trailers count too
        self._in_body = self._refused = False
        self._answering: Any = None  # uvicorn keeps only the last of several pipelined requests
        if len(self.connections) > self.most and self._idle:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.transport.close()
        self._idle[self] = None
        self._expect_within(limits.CLIENT_SILENCE_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        self._stop_timer()
        self._unset_keepalive_if_required()
        self.cycle = self._answering
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self in self._idle and self._timer is None:
            self._expect_within(limits.CLIENT_SILENCE_S)
        while data and not (self._refused or self.transport.is_closing()):
            room = limits.HEADER_BYTES - self._header_bytes
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            super().data_received(part)
            if self._header_bytes >= limits.HEADER_BYTES:
                self._refuse(431, f"The headers are over the limit of {limits.HEADER_BYTES} bytes")

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            self._refused = True
            self.transport.close()
            return
        self._header_bytes, self._in_body = 0, True
        self._idle.pop(self, None)
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._in_body = 0, False
        self._stop_timer()
        super().on_message_complete()
        if self.cycle.response_complete:  # it was answered without its body
            self._unset_keepalive_if_required()
            close = self.timeout_keep_alive_handler
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, close)

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._idle[self] = None
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if self._in_body and not self._refused:
            self._expect_within(_BODY_AT_SHUTDOWN_S)

    def _expect_within(self, timeout_s: float) -> None:
        self._stop_timer()
        message = f"The request did not arrive within {timeout_s:g} s"
        self._timer = self.loop.call_later(timeout_s, self._refuse, 408, message)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, message: str) -> None:
        self._refused = True
        self._stop_timer()
        # An answer is due only to a request that has begun, and that has none under way.
        is_due = self._header_bytes and self in self._idle and not self._in_body
        if not is_due or self.transport.is_closing():
            return self.transport.close()
        body = json.dumps(ApiError(message).for_openai()).encode()
        headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
        self.transport.write(STATUS_LINE[status] + headers % len(body) + b"\r\n\r\n" + body)
        with contextlib.suppress(OSError):
            self.transport.write_eof()
        self._timer = self.loop.call_later(_LINGER_S, self.transport.close)
        return None
