"""Keeps other sites' pages away from a server with no keys, which a visitor's browser can reach.

`Host` alone decides nothing, since a proxy may pass on any. Programs send no `Origin`.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.types import Scope

from caravan.server.errors import ApiError

_OF_BROWSERS_AND_PROXIES = (
    *(b"origin", b"referer", b"sec-fetch-site"),
    *(b"forwarded", b"via", b"x-forwarded-for", b"x-real-ip"),
)


def check_origin(scope: Scope, listed: list[str]) -> None:
    headers = dict(scope["headers"])
    host = headers.get(b"host", b"").decode("latin-1").lower()
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    # A page's GET to its own site, as under a rebound host name, has a Referer but no Origin.
    site = "/".join(headers.get(b"referer", b"").decode("latin-1").lower().split("/")[:3])
    origin = origin or (site if site.endswith(f"://{host}") else "")
    if not origin or origin in listed or "*" in listed:
        return
    address = (scope.get("server") or ("",))[0]
    # A rebound name can reach us only by plain HTTP, for which a browser sends no Sec-Fetch-Site.
    # Beyond loopback the server has names that it does not know, and is open to anyone anyway.
    is_own_page = (
        headers.get(b"sec-fetch-site") == b"same-origin"
        or origin == f"https://{host}"
        or (origin == f"http://{host}" and not _is_loopback(address))
    )
    if not (is_own_page or _is_this_machine(origin, address)):
        raise ApiError(
            f"A page from {origin[:200]} may not call a server that has no API key. "
            "To allow it, list it in cors_origins (--cors-origins)",
            status=403,
            code="origin_not_allowed",
        )


def is_local_program(scope: Scope) -> bool:
    """Whether the caller is on this machine, and is neither a browser nor behind a proxy."""
    headers = dict(scope["headers"])
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()
    client = (scope.get("client") or ("",))[0]
    is_direct = headers.keys().isdisjoint(_OF_BROWSERS_AND_PROXIES)
    return is_direct and _is_loopback(client) and _is_this_machine(f"http://{host}", "localhost")


def _is_this_machine(origin: str, address: str) -> bool:
    try:
        scheme, name = urlsplit(origin).scheme, urlsplit(origin).hostname or ""
    except ValueError:
        return False
    if scheme not in ("http", "https"):
        return bool(scheme)  # an installed application or extension; any page can be "null"
    own = socket.gethostname().lower()
    names = "localhost", own, f"{own}.local", address
    return name in names or name.endswith(".localhost") or _is_loopback(name)


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
