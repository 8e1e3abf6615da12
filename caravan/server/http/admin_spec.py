"""For the spec alone: the bodies of the routes that change models, which read their own."""

from msgspec import Struct

from caravan.server.errors import Json
from caravan.server.http.admin_routes import (
    DELETE_PATH,
    LOAD_PATH,
    PULL_PATH,
    RELOAD_PATH,
    UNLOAD_PATH,
)


class LoadBody(Struct):
    """Any other setting of a model in the config file may be given too: see docs/config.md."""

    model: str
    name: str | None = None
    stream: bool = False


class UnloadBody(Struct, forbid_unknown_fields=True):
    model: str
    stream: bool = False


class ReloadBody(Struct, forbid_unknown_fields=True):
    stream: bool = False


class OllamaPullBody(Struct):
    model: str
    stream: bool = True


class OllamaDeleteBody(Struct):
    model: str


_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By path and method, each with an example.
ADMIN_BODIES: dict[tuple[str, str], tuple[type[Struct], Json]] = {
    (LOAD_PATH, "post"): (LoadBody, {"model": _MODEL, "name": "tiny"}),
    (UNLOAD_PATH, "post"): (UnloadBody, {"model": "tiny"}),
    (RELOAD_PATH, "post"): (ReloadBody, {"stream": False}),
    (PULL_PATH, "post"): (OllamaPullBody, {"model": _MODEL, "stream": False}),
    (DELETE_PATH, "delete"): (OllamaDeleteBody, {"model": _MODEL}),
}
