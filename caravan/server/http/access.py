"""Lets a request in, or answers 401 or 429 before its body is read."""

import math
from hmac import compare_digest
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caravan.config.keys import digest
from caravan.config.schema import AccessConfig
from caravan.server.errors import ApiError
from caravan.server.generation.job import Tenant
from caravan.server.http.transport import TENANT, error_response, route_path

OPEN_PATH = "/health"


class Caller:
    """Whoever holds one key, and their allowance."""

    def __init__(self, name: str, access: AccessConfig) -> None:
        self.tenant = Tenant(name, "" if access.share_cache else name)
        self._most_open = access.concurrent_requests or math.inf
        self._per_minute = access.requests_per_minute
        self._open = 0
        self._credit = 60.0 * (self._per_minute or 0)  # a request costs 60
        self._refilled_s = monotonic()

    def begin(self) -> None:
        """Count a request, or raise a 429, which costs nothing."""
        if self._open >= self._most_open:
            raise _over_limit(f"{self._most_open} requests at once", 1)
        if per_minute := self._per_minute:
            now_s = monotonic()
            earned = (now_s - self._refilled_s) * per_minute
            self._credit, self._refilled_s = min(60 * per_minute, self._credit + earned), now_s
            if self._credit < 60:
                wait_s = math.ceil((60 - self._credit) / per_minute)
                raise _over_limit(f"{per_minute} requests a minute", wait_s)
            self._credit -= 60
        self._open += 1

    def end(self) -> None:
        self._open -= 1


def _over_limit(limit: str, wait_s: int) -> ApiError:
    return ApiError(
        f"You are over your limit of {limit}. Try again in {wait_s}s.",
        status=429,
        code="rate_limit_exceeded",
        headers={"retry-after": str(wait_s)},
    )


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: AccessConfig, open_pages: set[str]) -> None:
        self._app = app
        self._open_paths = {OPEN_PATH, *open_pages}
        several = len(access.key_digests) > 1
        self._callers = [
            (key, Caller(digest(key).hex()[:32] if several else "", access))
            for key in access.key_digests
        ]
        self._anyone = None if self._callers else Caller("", access)
        self._counts_open = access.concurrent_requests is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_open(scope):
            return await self._app(scope, receive, send)
        counted = scope["method"] == "POST"
        try:
            caller = self._anyone or self._identify(scope)
            scope[TENANT] = caller.tenant
            if counted:
                caller.begin()
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)

        def end() -> None:
            nonlocal counted
            if counted:
                counted = False
                caller.end()

        async def send_and_end(message: Message) -> None:
            # Before the last bytes leave, or the client's next request could come too soon.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                end()
            await send(message)

        try:
            return await self._app(scope, receive, send_and_end if self._counts_open else send)
        finally:
            end()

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
