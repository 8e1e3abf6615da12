"""A value or an error as a whole response. An error has the shape of the API that was called."""

from starlette.responses import Response
from starlette.types import Scope

from caravan.server.errors import as_api_error
from caravan.server.generation.writers import encode

RECORD = "caravan.record"  # the place of a POST's `RequestRecord` in the scope


def json_response(
    content: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    known = scope[RECORD].fail(error) if RECORD in scope else as_api_error(error)
    # Both APIs have /v1/models, so there the client's own header decides.
    is_anthropic = "/v1/messages" in scope["path"] or (
        "/v1/models" in scope["path"] and b"anthropic-version" in dict(scope["headers"])
    )
    body = known.for_anthropic() if is_anthropic else known.for_openai()
    return json_response(body, known.status, known.headers)
