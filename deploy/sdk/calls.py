"""What `generate` and `stream` ask of the HTTP API, and how its answers are read."""

import json
from typing import Any

from caravan.errors import ClusterError

Json = dict[str, Any]
Prompt = str | list[Json]  # text to continue, or the messages of a chat

_MAX_QUOTED_CHARS = 300


def text_request(prompt: Prompt, fields: Json, *, stream: bool) -> tuple[str, Json]:
    """The path and the body."""
    if "stream" in fields:
        raise ClusterError("stream is not a field here: call generate() or stream()")
    if fields.get("n", 1) != 1:
        raise ClusterError("n must be 1 for one text; request() returns every choice")
    if isinstance(prompt, str):
        return "/v1/completions", fields | {"prompt": prompt, "stream": stream}
    return "/v1/chat/completions", fields | {"messages": prompt, "stream": stream}


def whole_request(body: Json) -> Json:
    if body.get("stream"):
        raise ClusterError("request() returns a whole reply: leave out stream, or call stream()")
    return body


def text_of(reply: Json) -> str:
    """Of a completion or a chat, whole or one chunk."""
    for choice in reply.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        return str(choice.get("text") or message.get("content") or "")
    return ""


def read_reply(status: int, data: bytes) -> Json:
    if status != 200:
        raise ClusterError(error_message(status, data), status)
    try:
        reply = json.loads(data)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict):
        raise ClusterError(f"the reply is not a JSON object: {_quoted(data)}")
    return reply


def read_event(line: bytes) -> Json | None:
    """One line of a stream of server-sent events. Most lines hold none."""
    if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
        return None
    event = read_reply(200, data)
    if event.get("error"):
        raise ClusterError(error_message(500, data), 500)
    return event


def error_message(status: int, data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return f"HTTP {status}: {_quoted(data)}".removesuffix(": ")


def _quoted(data: bytes) -> str:
    return " ".join(data[:_MAX_QUOTED_CHARS].decode(errors="replace").split())
