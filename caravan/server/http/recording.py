"""Opens a record for each POST, and at its end counts, logs and traces it."""

from collections.abc import Awaitable, Callable
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caravan.server.http.access import route_path
from caravan.server.http.request_id import REQUEST_ID
from caravan.server.monitoring.record import RECORD, RequestRecord
from caravan.server.monitoring.recorder import Recorder

Observer = Callable[[RequestRecord, Scope], None]

_PATH_CHARACTERS = 200
_CLIENT_LEFT = 499


class RecordingMiddleware:
    def __init__(self, app: ASGIApp, recorder: Recorder, observers: list[Observer]) -> None:
        self._app = app
        self._recorder = recorder
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Probes, scrapes and dashboards poll with GET, and would drown the rest.
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        path = route_path(scope)[:_PATH_CHARACTERS]
        record = scope[RECORD] = RequestRecord(scope[REQUEST_ID], path)

        def end() -> None:
            if not record.ended_s:
                record.ended_s = monotonic()
                record.status = record.status or _CLIENT_LEFT
                self._recorder.end(record)

        def send_and_note(message: Message) -> Awaitable[None]:
            if "status" in message:
                record.status = message["status"]
            elif not message.get("more_body"):
                end()  # before the last bytes leave, so that whoever has a reply finds it counted
            return send(message)

        self._recorder.begin(record)
        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            record.status = record.status or 500
            raise
        finally:
            end()
            for observe in self._observers:
                observe(record, scope)
