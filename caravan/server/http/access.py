"""Lets a request in, or answers 401, 403 or 429 before its body is read."""

from hmac import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caravan.cluster.gateway import Gateway
from caravan.config.access import AccessConfig
from caravan.config.keys import digest
from caravan.server.catalog import Catalog
from caravan.server.errors import ApiError
from caravan.server.generation.job import Tenant
from caravan.server.http.admin_routes import ADMIN_PATHS, NOT_ADMIN, PULL_PATH
from caravan.server.http.caller import Caller
from caravan.server.http.origins import check_origin, is_local_program
from caravan.server.http.transport import TENANT, error_response, route_path

OPEN_PATH = "/health"


class AccessMiddleware:
    def __init__(
        self, app: ASGIApp, catalog: Catalog, open_pages: set[str], cluster: Gateway | None
    ) -> None:
        """With a `cluster`, the limits hold for all of its ingresses together."""
        self._app, self._catalog, self._cluster = app, catalog, cluster
        self._open_paths = {OPEN_PATH, f"/v1{OPEN_PATH}", *open_pages}
        self._access = catalog.access
        self._callers: dict[bytes, Caller] = {}
        self._follow(catalog.access)

    def _follow(self, access: AccessConfig) -> None:
        """A key that stays keeps its counts, unless the limits change."""
        same = access.model_dump() == self._access.model_dump()
        kept, several = self._callers if same else {}, len(access.key_digests) > 1
        self._callers = {}
        for key in access.key_digests or [b""]:
            key_id = digest(key).hex()[:32] if key else ""
            tenant = Tenant(key_id if several else "", "" if access.share_cache else key_id, key_id)
            self._callers[key] = kept.get(key) or Caller(tenant, access, self._cluster)
            self._callers[key].tenant = tenant
        self._access, self._anonymous = access, self._callers.get(b"")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_open(scope):
            return await self._app(scope, receive, send)
        if self._catalog.access is not self._access:
            self._follow(self._catalog.access)
        if (path := route_path(scope).rstrip("/")) in (*ADMIN_PATHS, PULL_PATH):
            try:
                self._check_admin(scope)
            except ApiError as error:
                if path != PULL_PATH:
                    return await error_response(error, scope)(scope, receive, send)
                scope[NOT_ADMIN] = error
            else:
                return await self._app(scope, receive, send)
        counted = scope["method"] == "POST"
        try:
            if self._anonymous:
                check_origin(scope, self._access.cors_origins)
            caller = self._anonymous or self._identify(scope)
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
            counts_open = self._access.concurrent_requests is not None
            return await self._app(scope, receive, send_and_end if counts_open else send)
        finally:
            await end()

    def _is_open(self, scope: Scope) -> bool:
        return scope["method"] != "POST" and route_path(scope) in self._open_paths

    def _check_admin(self, scope: Scope) -> None:
        if admins := self._access.admin_digests:
            offered = map(digest, _offered_keys(scope))
            if any(compare_digest(known, key) for key in offered for known in admins):
                return
            cause = "needs the server's admin key"
        elif not self._anonymous:
            cause = "on a server with API keys needs an admin key: start it with --admin-key"
        elif is_local_program(scope):
            return
        else:
            cause = "is for programs on the server's own machine, unless it has an --admin-key"
        message = f"Changing models {cause}"
        if self._anonymous or self._known(_offered_keys(scope)):
            raise ApiError(message, status=403, code="admin_only")
        raise _unauthorized(message)

    def _identify(self, scope: Scope) -> Caller:
        """Either header will do: Anthropic's clients may send a placeholder in the other."""
        offered = _offered_keys(scope)
        if caller := self._known(offered):
            return caller
        raise _unauthorized(
            "The API key is not valid"
            if offered
            else "An API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        )

    def _known(self, offered: list[bytes]) -> Caller | None:
        for key in map(digest, offered):
            # Digests are of one length, and all are compared, so the time tells nothing.
            if found := [known for known in self._callers if compare_digest(known, key)]:
                return self._callers[found[0]]
        return None


def _unauthorized(message: str) -> ApiError:
    headers = {"www-authenticate": "Bearer"}
    return ApiError(message, status=401, code="invalid_api_key", headers=headers)


def _offered_keys(scope: Scope) -> list[bytes]:
    """One for each header, so that a request cannot try many."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return [key for given in keys if (key := given.strip())]
