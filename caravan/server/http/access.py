"""Lets a request in, or answers 401, 403 or 429 before its body is read."""

from hmac import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caravan.cluster.gateway import Gateway
from caravan.config.keys import digest
from caravan.config.schema import AccessConfig
from caravan.server.errors import ApiError
from caravan.server.http.caller import Caller
from caravan.server.http.origins import check_origin
from caravan.server.http.transport import TENANT, error_response, route_path

OPEN_PATH = "/health"


class AccessMiddleware:
    def __init__(
        self, app: ASGIApp, access: AccessConfig, open_pages: set[str], cluster: Gateway | None
    ) -> None:
        """With a `cluster`, the limits hold for all of its ingresses together."""
        self._origins = access.cors_origins
        self._app = app
        self._open_paths = {OPEN_PATH, *open_pages}
        several = len(access.key_digests) > 1
        self._callers = [
            (key, Caller(digest(key).hex()[:32] if several else "", access, cluster))
            for key in access.key_digests
        ]
        self._anyone = None if self._callers else Caller("", access, cluster)
        self._counts_open = access.concurrent_requests is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_open(scope):
            return await self._app(scope, receive, send)
        counted = scope["method"] == "POST"
        try:
            if self._anyone:
                check_origin(scope, self._origins)
            caller = self._anyone or self._identify(scope)
            scope[TENANT] = caller.tenant
            if counted:
                await caller.begin()
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)

        async def end() -> None:
            nonlocal counted
            if counted:
                counted = False
                await caller.end()

        async def send_and_end(message: Message) -> None:
            # Before the last bytes leave, or the client's next request could come too soon.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await end()
            await send(message)

        try:
            return await self._app(scope, receive, send_and_end if self._counts_open else send)
        finally:
            await end()

    def _is_open(self, scope: Scope) -> bool:
        return scope["method"] != "POST" and route_path(scope) in self._open_paths

    def _identify(self, scope: Scope) -> Caller:
        """Either header will do: Anthropic's clients may send a placeholder in the other."""
        offered = _offered_keys(scope)
        for key in map(digest, offered):
            # Digests are of one length, and all are compared, so the time tells nothing.
            if found := [caller for known, caller in self._callers if compare_digest(known, key)]:
                return found[0]
        raise ApiError(
            "The API key is not valid"
            if offered
            else "An API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            status=401,
            code="invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )


def _offered_keys(scope: Scope) -> list[bytes]:
    """One for each header, so that a request cannot try many."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return [key for given in keys if (key := given.strip())]
