"""The page's files. They hold no data, so they load without a key."""

from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def shell_routes() -> list[Route]:
    routes = []
    for file in (files(__package__) / "static").iterdir():
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/dashboard/static/{file.name}"
            response = Response(file.read_bytes(), 200, _HEADERS, media_type)
            routes.append(Route(path, response, methods=["GET"], include_in_schema=False))
    return routes
