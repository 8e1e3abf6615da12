"""What another Serve deployment may call on the ingress's handle.

A call goes to the same service as a POST, so it has the same fields, limits, errors and log line.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from caravan.deploy.sdk import calls
from caravan.deploy.sdk.calls import Json, Prompt
from caravan.errors import ClusterError
from caravan.server.errors import ApiError

if TYPE_CHECKING:
    from caravan.server.service import Service


class HandleMethods:
    _service: "Service"  # the ingress sets it

    async def generate(self, prompt: Prompt, **fields: Any) -> str:
        """The text that continues a string, or that answers a list of messages."""
        return calls.text_of(await self._whole(*calls.text_request(prompt, fields, stream=False)))

    async def stream(self, prompt: Prompt, **fields: Any) -> AsyncIterator[str]:
        """The same text in pieces. Call it on `handle.options(stream=True)`."""
        path, body = calls.text_request(prompt, fields, stream=True)
        async with aclosing(self._post(path, body)) as writes:
            async for data in writes:  # a write holds whole events
                events = filter(None, map(calls.read_event, data.split(b"\n")))
                if text := "".join(map(calls.text_of, events)):
                    yield text

    async def request(self, path: str, body: Json) -> Json:
        """The whole reply to any POST of the HTTP API."""
        return await self._whole(*calls.whole_request(path, body))

    async def _whole(self, path: str, body: Json) -> Json:
        writes = [data async for data in self._post(path, body)]
        return calls.read_reply(200, b"".join(writes))

    async def _post(self, path: str, body: Json) -> AsyncGenerator[bytes]:
        """Closing this ends the request."""
        try:
            async with aclosing(self._service.call(path, json.dumps(body).encode())) as chunks:
                async for chunk in chunks:
                    yield chunk
        except ApiError as error:
            body = error.for_anthropic() if "/v1/messages" in path else error.for_openai()
            raise ClusterError(body["error"]["message"], error.status) from None
