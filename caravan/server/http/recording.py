"""Gives every request an id, the caller's `x-request-id` or a new one, and every POST a record."""

import re
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caravan.server.http.transport import RECORD, route_path
from caravan.server.monitoring.record import RequestRecord, new_request_id
from caravan.server.monitoring.recorder import Recorder

_PLAIN = re.compile(r"[\x21-\x7e]{1,200}")
_READ_HEADERS = (b"x-request-id", b"traceparent", b"tracestate")


class RecordingMiddleware:
    def __init__(self, app: ASGIApp, recorder: Recorder, behind_serve: bool) -> None:
        self._app = app
        self._recorder = recorder
        # Anthropic's clients read the second name. Serve appends the first to every response, and
        # a client would join two into one value.
        self._names = [b"request-id"] if behind_serve else [b"x-request-id", b"request-id"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = {
            name.decode(): value.decode("latin-1")
            for name, value in reversed(scope["headers"])
            if name in _READ_HEADERS
        }
        if not _PLAIN.fullmatch(request_id := given.pop("x-request-id", "")):
            request_id = new_request_id()
        record = RequestRecord(request_id, route_path(scope), trace_headers=given)

        def send_and_note(message: Message) -> Awaitable[None]:
            if "status" in message:
                record.status = message["status"]
                ids = [(name, request_id.encode()) for name in self._names]
                message["headers"] = [*message.get("headers", ()), *ids]
            elif RECORD in scope and not message.get("more_body"):
                self._recorder.end(record)  # so that whoever has a reply finds it counted
            return send(message)

        # Probes, scrapes and dashboards poll with GET, and would drown the rest.
        if scope["method"] != "POST":
            return await self._app(scope, receive, send_and_note)
        scope[RECORD] = record
        with self._recorder.recording(record):
            return await self._app(scope, receive, send_and_note)
