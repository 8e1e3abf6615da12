"""The files of the dashboard and of the API's page. They hold no data, so they need no key."""

from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_PAGES = {"index.html": "/", "docs.html": "/docs"}
_SWAGGER_FILES = "swagger-ui-bundle.js", "swagger-ui.css"
_OWN_SERVER_ONLY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
)
# The playground's images and Swagger UI's icons are data URLs. Swagger UI renders Markdown as HTML.
_DOCS_POLICY = _OWN_SERVER_ONLY + "img-src 'self' data:"
_POLICY = _DOCS_POLICY + "; require-trusted-types-for 'script'; trusted-types 'none'"
_HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def shell_routes() -> list[Route]:
    swagger = [files("fastapi_offline") / "static" / name for name in _SWAGGER_FILES]
    routes = []
    for file in (*(files(__package__) / "static").iterdir(), *swagger):
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = _PAGES.get(file.name, f"/dashboard/static/{file.name}")
            policy = {"content-security-policy": _DOCS_POLICY if path == "/docs" else _POLICY}
            response = Response(file.read_bytes(), 200, _HEADERS | policy, media_type)
            routes.append(Route(path, response, methods=["GET"], include_in_schema=False))
    return routes
