"""What another Serve deployment may call on the ingress's handle.

A call runs through the same ASGI application as an HTTP request, without a socket. So it has the
same fields, limits, errors and log line.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from caravan.deploy.sdk import calls
from caravan.deploy.sdk.calls import Json, Prompt

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message


class HandleMethods:
    _api: "ASGIApp"  # the ingress sets it

    async def generate(self, prompt: Prompt, **fields: Any) -> str:
        """The text that continues a string, or that answers a list of messages."""
        return calls.text_of(await self.request(*calls.text_request(prompt, fields, stream=False)))

    async def stream(self, prompt: Prompt, **fields: Any) -> AsyncIterator[str]:
        """The same text in pieces. Call it on `handle.options(stream=True)`."""
        path, body = calls.text_request(prompt, fields, stream=True)
        async with aclosing(_post(self._api, path, body)) as writes:
            async for data in writes:  # a write holds whole events
                events = filter(None, map(calls.read_event, data.split(b"\n")))
                if text := "".join(map(calls.text_of, events)):
                    yield text

    async def request(self, path: str, body: Json) -> Json:
        """The whole reply to any POST of the HTTP API."""
        writes = [data async for data in _post(self._api, path, calls.whole_request(body))]
        return calls.read_reply(200, b"".join(writes))


async def _post(api: "ASGIApp", path: str, body: Json) -> AsyncGenerator[bytes]:
    """Yields each write of the reply's body. Closing this ends the request."""
    # Not at the top: whoever only builds the application has no use for these.
    from caravan.config.schema import AccessConfig
    from caravan.server.http.access import CALLER
    from caravan.server.http.callers import Caller

    scope = {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-type", b"application/json")],
        # Whoever holds a handle is inside Ray, where keys guard nothing.
        CALLER: Caller("", AccessConfig.model_construct()),
    }
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    outbox: asyncio.Queue[Message | None] = asyncio.Queue()
    answering = asyncio.ensure_future(api(scope, inbox.get, outbox.put))
    answering.add_done_callback(lambda _: outbox.put_nowait(None))
    status, refusal = 500, b""
    try:
        while message := await outbox.get():
            status = message.get("status", status)
            if status == 200:
                yield message.get("body", b"")
            else:
                refusal += message.get("body", b"")
        answering.result()
    finally:
        answering.cancel()
    if status != 200:
        raise calls.ClusterError(calls.error_message(status, refusal), status)
