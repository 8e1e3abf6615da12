"""One error for every route, written in the shape of the API that was called."""

import logging
import re
import traceback
from typing import Any

from caravan.chat.request import ChatError
from caravan.cluster.gateway import OverloadedError, RefusedError

Json = dict[str, Any]

_MESSAGE_CHARS = 1000  # a message may quote the request, which may be huge
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        field: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        if field and not re.search(rf"(?<![\w.]){re.escape(field)}(?!\w)", message):
            message = f"{field}: {message}"
        self.message = message[:_MESSAGE_CHARS]
        self.field = field[:_MESSAGE_CHARS] if field else None
        self.status = status
        self.code = code
        self.headers = headers or {}
        super().__init__(self.message)

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}
        }

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def for_llama_server(self) -> Json:
        return self.for_openai()

    def for_ollama(self) -> Json:
        return {"error": self.message}


class TooLongError(ApiError):
    """Agents compact their history when they read this, so each API's wording is its own."""

    def __init__(self, tokens: int, context_tokens: int, field: str, *, exact: bool = True) -> None:
        length = f"{tokens}" if exact else f"about {tokens}"
        super().__init__(
            f"This model's maximum context length is {context_tokens} tokens. However, your "
            f"{field} resulted in {length} tokens"
            + (", which leaves no room for a reply." if tokens == context_tokens else "."),
            field,
            code="context_length_exceeded",
        )
        self._tokens = tokens
        self._context_tokens = context_tokens

    def for_llama_server(self) -> Json:
        lengths = {"n_prompt_tokens": self._tokens, "n_ctx": self._context_tokens}
        error = self.for_openai()["error"] | lengths | {"type": "exceed_context_size_error"}
        return {"error": error}

    def for_anthropic(self) -> Json:
        most = min(self._context_tokens, self._tokens - 1)
        message = f"prompt is too long: {self._tokens} tokens > {most} maximum"
        return ApiError(message).for_anthropic()


def unsupported(field: str, what: str = "this field") -> ApiError:
    return ApiError(f"{field}: {what} is not supported", field, code="unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ChatError):
        return ApiError(str(error), error.field)
    if isinstance(error, RefusedError):
        overloaded = isinstance(error, OverloadedError)
        return ApiError(
            str(error),
            status=429 if overloaded else 503,
            code="rate_limit_exceeded" if overloaded else "server_is_overloaded",
            headers={"retry-after": str(error.retry_after_s)},
        )
    # Only the type and the place: an exception's message may quote a prompt.
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s\n%s", type(error).__name__, place)
    return ApiError(f"Internal error ({type(error).__name__})", status=500, code="server_error")
