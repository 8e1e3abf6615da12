"""Carries a POST to the service, and its reply back: headers, heartbeats and disconnects."""

import asyncio
from contextlib import aclosing
from time import monotonic
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from caravan.server.dialects.endpoint import AnyEndpoint
from caravan.server.dialects.endpoints import error_body
from caravan.server.errors import as_api_error
from caravan.server.generation.writers import Formatter, StreamWriter, encode, write_whole
from caravan.server.http.bodies import BodyReader
from caravan.server.service import Service

KEEP_ALIVE_S = 10.0  # also how long a stream's headers wait, so that a refusal can be a status

# The places in an ASGI scope of a request's `Tenant`, and of a POST's `RequestRecord`.
TENANT, RECORD = "caravan.tenant", "caravan.record"
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def route_path(scope: Scope) -> str:
    """Without the prefix that Serve may have put the application under."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "").rstrip("/")) or "/"


def json_response(
    content: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    """In the shape of the API that was called."""
    known = scope[RECORD].fail(error) if RECORD in scope else as_api_error(error)
    is_anthropic = b"anthropic-version" in dict(scope["headers"])
    body = error_body(known, route_path(scope), has_anthropic_header=is_anthropic)
    return json_response(body, known.status, known.headers)


async def answer_post(
    service: Service,
    bodies: BodyReader,
    endpoint: AnyEndpoint,
    keep_alive_s: float | None,
    request: Request,
) -> Response:
    scope = request.scope
    try:
        async with bodies.read(request, service.most_bytes(endpoint)) as (data, release):
            reply = await service.prepare(endpoint, data, scope[TENANT], scope[RECORD], release)
    except ClientDisconnect:
        return Response(status_code=499)
    except Exception as error:
        return error_response(error, scope)
    if isinstance(reply, bytes):
        return Response(reply, media_type="application/json")
    return _JobResponse(reply, keep_alive_s or KEEP_ALIVE_S)


class _JobResponse(Response):
    """Runs its job only while it is being sent and the client listens, so none is left running."""

    def __init__(self, reply: Formatter | StreamWriter, keep_alive_s: float) -> None:
        super().__init__()
        self._reply = reply
        self._keep_alive_s = keep_alive_s
        self._started = False
        self._written_s = monotonic()
        self._writing = asyncio.Lock()  # heartbeats come from another task

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(scope, receive, send))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            while not (work.done() or gone.done()):
                timeout_s = await self._keep_alive(scope, send)
                await asyncio.wait((work, gone), timeout=timeout_s, return_when="FIRST_COMPLETED")
            if work.done():
                work.result()
        except OSError:
            pass  # how some servers report a write to a client that has left
        finally:
            gone.cancel()
            if work.cancel():  # the job fills in its record as it ends
                await asyncio.wait([work])

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        try:
            if isinstance(reply, StreamWriter):
                async with aclosing(reply.chunks()) as chunks:
                    async for chunk in chunks:
                        await self._write(scope, send, chunk, more=not reply.ended)
                return
            whole = await write_whole(reply)
            response = Response(whole) if isinstance(whole, bytes) else StreamingResponse(whole)
            response.headers["content-type"] = "application/json"
        except Exception as error:
            if self._started:
                raise
            response = error_response(error, scope)
        response.raw_headers += _job_headers(scope)
        if isinstance(response, StreamingResponse):
            await response.stream_response(send)  # without listening for a disconnect, as we do
        else:
            await response(scope, receive, send)

    async def _keep_alive(self, scope: Scope, send: Send) -> float | None:
        """Returns the seconds until it wants to be called again: one timer for a whole stream."""
        if not isinstance(self._reply, StreamWriter):
            return None
        if (due_s := self._written_s + self._keep_alive_s - monotonic()) > 0:
            return due_s
        if not (self._reply.ended or self._writing.locked()):
            await self._write(scope, send, self._reply.heartbeat(), more=True)
        return self._keep_alive_s

    async def _write(self, scope: Scope, send: Send, data: bytes, *, more: bool) -> None:
        async with self._writing:
            if not self._started:
                assert isinstance(self._reply, StreamWriter)
                kind = b"content-type", self._reply.content_type.encode()
                self._started, headers = True, [kind, *_STREAM_HEADERS, *_job_headers(scope)]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if data or not more:
                self._written_s = monotonic()
                await send({"type": "http.response.body", "body": data, "more_body": more})


def _job_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    record = scope[RECORD]
    replicas = [quote(placement.replica, safe="/:@#") for placement in record.placements[-1:]]
    headers = [(b"x-caravan-replica", replica.encode()) for replica in replicas]
    cut = [(b"x-caravan-truncated", record.truncated.encode())] if record.truncated else []
    return headers + cut


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
