"""One streamed chat request, timed. It often shares cores with the server, so it does little."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

_MAX_ERROR_CHARACTERS = 200


class _Details(Struct):
    cached_tokens: int | None = None
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(Struct):
    """Where llama-server reports its drafts."""

    draft_n: int = 0
    draft_n_accepted: int = 0


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class TimedReply:
    """What came back for one request. Times are on the `time.perf_counter` clock."""

    sent_s: float
    ended_s: float = 0.0
    arrivals_s: list[float] = field(default_factory=list)  # of the chunks that held text
    text: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    reusable_tokens: int = 0  # what the turn before left in a cache
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    error: str | None = None


class _Failed(Exception):
    pass


async def stream_chat(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    on_text: Callable[[str], None],
    chunks_are_tokens: bool = False,
) -> TimedReply:
    """Whatever the server or the network does wrong ends up in the reply's `error`."""
    reply = TimedReply(sent_s=time.perf_counter())
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                raise _Failed(f"HTTP {response.status}: {await response.text(errors='replace')}")
            usage, timings = await _read_events(response, reply, on_text)
        if usage is None and not chunks_are_tokens:
            raise _Failed("the stream held no usage, so its tokens cannot be counted")
        _count(reply, usage or _Usage(0, len(reply.arrivals_s)), timings)
    except TimeoutError:
        reply.error = "timed out"
    except (_Failed, aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
        reply.error = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS] or type(error).__name__
    reply.ended_s = time.perf_counter()
    return reply


async def _read_events(
    response: aiohttp.ClientResponse, reply: TimedReply, on_text: Callable[[str], None]
) -> tuple[_Usage | None, _Timings | None]:
    finished = False
    usage = timings = None
    async for line in response.content:
        if line.startswith(b"error:"):
            raise _Failed(line.decode(errors="replace"))
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        try:
            chunk = _decode_chunk(data)
        except msgspec.DecodeError as error:
            raise _Failed(f"unreadable event: {error}") from None
        if chunk.error is not None:
            raise _Failed(f"error event: {chunk.error}")
        usage, timings = chunk.usage or usage, chunk.timings or timings
        for choice in chunk.choices or ():
            finished = finished or choice.finish_reason is not None
            if choice.delta and (text := choice.delta.content or choice.delta.reasoning_content):
                reply.arrivals_s.append(time.perf_counter())
                reply.text += choice.delta.content or ""
                on_text(text)
    if not finished:
        raise _Failed("the stream ended without a finish_reason")
    return usage, timings


def _count(reply: TimedReply, usage: _Usage, timings: _Timings | None) -> None:
    reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
    if usage.prompt_tokens_details:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if drafts := usage.completion_tokens_details:
        reply.accepted_tokens = drafts.accepted_prediction_tokens or 0
        reply.drafted_tokens = reply.accepted_tokens + (drafts.rejected_prediction_tokens or 0)
    if timings and not reply.drafted_tokens:
        reply.drafted_tokens, reply.accepted_tokens = timings.draft_n, timings.draft_n_accepted
