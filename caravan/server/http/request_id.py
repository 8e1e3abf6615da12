"""Every response carries the caller's `x-request-id`, or a new one."""

import re
import secrets

from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID = "caravan.request_id"  # its place in the scope
_PLAIN = re.compile(rb"[\x21-\x7e]{1,200}")


class RequestIdMiddleware:
    def __init__(self, app: ASGIApp, behind_serve: bool) -> None:
        self._app = app
        # Anthropic's clients read the second name. Serve appends the first to every response, and
        # a client would join two into one value.
        self._names = [b"request-id"] if behind_serve else [b"x-request-id", b"request-id"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = given if _PLAIN.fullmatch(given) else b"req_" + secrets.token_hex(12).encode()
        scope[REQUEST_ID] = request_id.decode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(name, request_id) for name in self._names]
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        return await self._app(scope, receive, send_with_id)
