"""What another Serve deployment may call on the ingress's handle.

A call goes to the same service as a POST, so it has the same fields, limits, errors and log line.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from caravan.deploy.sdk import calls
from caravan.deploy.sdk.calls import Json, TextOrChat
from caravan.errors import ClusterError
from caravan.server.errors import ApiError

if TYPE_CHECKING:
    from caravan.server.service import Service


class HandleMethods:
    _service: "Service"  # the ingress sets it

    async def generate(self, prompt: TextOrChat, **fields: Any) -> str:
        """The text that continues a string, or that answers a list of messages."""
        return calls.text_of(await self._whole(*calls.text_request(prompt, fields, stream=False)))

    async def stream(self, prompt: TextOrChat, **fields: Any) -> AsyncIterator[str]:
        """The same text in pieces. Call it on `handle.options(stream=True)`."""
        path, body = calls.text_request(prompt, fields, stream=True)
        async with aclosing(self._post(path, body)) as writes:
            async for data in writes:  # a write holds whole events
                events = filter(None, map(calls.read_event, data.split(b"\n")))
                if text := "".join(map(calls.text_of, events)):
                    yield text

    async def request(self, path: str, body: Json) -> Any:
        """The whole reply to any POST of the HTTP API."""
        return await self._whole(*calls.whole_request(path, body))

    async def _whole(self, path: str, body: Json) -> Any:
        writes = [data async for data in self._post(path, body)]
        return calls.read_reply(b"".join(writes), may_be_list=True)

    async def _post(self, path: str, body: Json) -> AsyncGenerator[bytes]:
        """Closing this ends the request."""
        try:
            async with aclosing(self._service.call(path, json.dumps(body).encode())) as chunks:
                async for chunk in chunks:
                    yield chunk
        except ApiError as error:
            from caravan.server.dialects.endpoints import error_body

            data = json.dumps(error_body(error, path)).encode()  # each API has its own wording
            raise ClusterError(calls.error_message(error.status, data), error.status) from None
