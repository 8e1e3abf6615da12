"""Every route that takes a body. The application and its OpenAPI spec are both made from this."""

from caravan.server.dialects.anthropic.routes import ANTHROPIC_ENDPOINTS
from caravan.server.dialects.llama_server.routes import LLAMA_SERVER_ENDPOINTS
from caravan.server.dialects.ollama.routes import OLLAMA_ENDPOINTS
from caravan.server.dialects.openai.routes import OPENAI_ENDPOINTS
from caravan.server.errors import ApiError, Json

ENDPOINTS = [*OPENAI_ENDPOINTS, *ANTHROPIC_ENDPOINTS, *LLAMA_SERVER_ENDPOINTS, *OLLAMA_ENDPOINTS]


def error_body(error: ApiError, path: str, *, has_anthropic_header: bool = False) -> Json:
    """In the shape of the API that the path belongs to, whether or not it is a route."""
    if path.startswith("/api/"):
        return error.for_ollama()
    # Both APIs have /v1/models, so there the client's own header decides.
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and has_anthropic_header):
        return error.for_anthropic()
    return error.for_openai() if path.startswith("/v1/") else error.for_llama_server()
