"""What `generate` and `stream` ask of the HTTP API, and how its answers are read."""

import json
import warnings
from typing import Any

from caravan.errors import ClusterError, did_you_mean

Json = dict[str, Any]
TextOrChat = str | list[Json]  # text to continue, or the messages of a chat

_MAX_QUOTED_CHARS = 300
_USERS_FRAME = 4  # above the warning's function, the request's and the method that was called


def text_request(prompt: TextOrChat, fields: Json, *, stream: bool) -> tuple[str, Json]:
    """The path and the body."""
    if "stream" in fields:
        raise ClusterError("stream is not a field here: call generate() or stream()")
    if fields.get("n", 1) != 1:
        raise ClusterError("n must be 1 for one text; request() returns every choice")
    if fields.get("tool_choice") not in (None, "auto", "none"):
        raise _no_text("tool_choice asks for a tool call")
    is_text = isinstance(prompt, str)
    path, name = ("/v1/completions", "prompt") if is_text else ("/v1/chat/completions", "messages")
    if name in fields:
        raise ClusterError(f"{name} is given twice: it is the first argument")
    _warn_of_unknown(path, fields)
    return path, fields | {name: prompt, "stream": stream}


def whole_request(path: str, body: Json) -> tuple[str, Json]:
    if body.get("stream"):
        raise ClusterError("request() returns a whole reply: leave out stream, or call stream()")
    _warn_of_unknown(path, body)
    # Ollama's routes stream unless they are told not to.
    return path, body | {"stream": False} if path.startswith("/api/") else body


def _warn_of_unknown(path: str, fields: Json) -> None:
    """The API ignores them, since clients send other servers' fields. Here they are mistakes."""
    if not fields:
        return
    from caravan.server.dialects.endpoints import ENDPOINTS  # slow, and not every script needs it

    for body in (endpoint.body for endpoint in ENDPOINTS if endpoint.path == path):
        known = (*body.__struct_encode_fields__, *body.synonyms)
        for name in fields:
            if name not in (*known, *body.refused):
                hint = did_you_mean(str(name), known)
                message = f"{name} is not a field of {path}, and is ignored{hint}"
                warnings.warn(message, stacklevel=_USERS_FRAME)


def _no_text(cause: str) -> ClusterError:
    return ClusterError(
        f'{cause}, which is not text: request("/v1/chat/completions", body) returns tool calls'
    )


def text_of(reply: Json) -> str:
    """The text of a completion or a chat, whole or one chunk."""
    for choice in reply.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        if message.get("tool_calls"):
            raise _no_text("the model made a tool call")
        return str(choice.get("text") or message.get("content") or "")
    return ""


def read_reply(data: bytes, *, may_be_list: bool = False) -> Any:
    """A JSON object. Some of llama-server's routes answer with a list instead."""
    try:
        reply = json.loads(data)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, (dict, list) if may_be_list else dict):
        raise ClusterError(f"the reply is not a JSON object: {_quoted(data)}")
    return reply


def read_event(line: bytes) -> Json | None:
    """One line of a stream of server-sent events. Most lines hold none."""
    if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
        return None
    event: Json = read_reply(data)
    if event.get("error"):
        raise ClusterError(error_message(500, data), 500)
    return event


def error_message(status: int, data: bytes) -> str:
    try:
        error = json.loads(data)["error"]
        return error if isinstance(error, str) else str(error["message"])  # Ollama's is plain text
    except (ValueError, TypeError, KeyError, RecursionError):
        return f"HTTP {status}: {_quoted(data)}".removesuffix(": ")


def _quoted(data: bytes) -> str:
    return " ".join(data[:_MAX_QUOTED_CHARS].decode(errors="replace").split())
