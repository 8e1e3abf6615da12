"""A value or an error as a whole response. An error has the shape of the API that was called."""

import logging
import traceback

from starlette.responses import Response
from starlette.types import Scope

from caravan.cluster.gateway import RefusedError
from caravan.server.errors import ApiError, from_refusal
from caravan.server.generation.generation import encode
from caravan.server.monitoring.record import RECORD, RequestRecord

logger = logging.getLogger(__name__)


def json_response(
    content: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    known, path = as_api_error(error), scope["path"]
    if record := scope.get(RECORD):
        note_error(record, known)
    # Both APIs have /v1/models, so there the client's own header decides.
    is_anthropic = "/v1/messages" in path or (
        "/v1/models" in path and b"anthropic-version" in dict(scope["headers"])
    )
    body = known.for_anthropic() if is_anthropic else known.for_openai()
    return json_response(body, known.status, known.headers)


def note_error(record: RequestRecord, error: ApiError) -> None:
    record.error, record.error_status = error.code or "invalid_request", error.status


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RefusedError):
        return from_refusal(error)
    # Only the type and the place: an exception's message may quote a prompt.
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s\n%s", type(error).__name__, place)
    return ApiError(f"Internal error ({type(error).__name__})", status=500, code="server_error")
