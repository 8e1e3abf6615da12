"""The two ways to write a generation out, whole or as a stream, in any API's words."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from typing import ClassVar

import msgspec

from caravan.server.errors import ApiError
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation, PromptProgress

_INLINE_VALUES = 4096  # a larger body of tokens, logprobs or vectors is written in a thread
_PIECE_BYTES = 1 << 20
DONE_EVENT = b"data: [DONE]\n\n"

encode = msgspec.json.Encoder().encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


class Formatter(ABC):
    """One API's words for a generation. Only a stream uses more than `whole` and `conclude`."""

    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def whole(self, updates: list[Update]) -> object:
        """The unstreamed body, from one update for each choice that holds all of it.

        It, or a value of it, may be an iterator, which is written as a list, an item at a time.
        """

    async def conclude(self) -> None:  # noqa: B027
        """What has to be done before the client has the end of a reply that did not fail.

        It comes after `whole`, or before `closing`.
        """

    def is_large(self, update: Update) -> bool:
        """Whether its events take so long to write that they need a thread."""
        return False

    def opening(self) -> bytes:
        """Sent with the first update or heartbeat."""
        return b""

    def events(self, update: Update) -> bytes:
        raise NotImplementedError

    def progress(self, progress: PromptProgress) -> bytes:
        """Only for a job that has asked for it."""
        raise NotImplementedError

    def closing(self) -> bytes:
        return b""

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.for_openai())


async def write_whole(formatter: Formatter) -> bytes | AsyncIterator[bytes]:
    """A large body comes in pieces, each made when the last has been taken."""
    generation = formatter.generation
    merged = [Update(choice, [], [], choice.tokens) for choice in generation.choices]
    async with aclosing(generation.updates()) as updates:
        async for update in updates:
            if isinstance(update, Update):
                merged[update.choice.index].deltas += update.deltas
                merged[update.choice.index].scored += update.scored
    job = generation.job
    tokens = generation.completion_tokens + job.n * generation.prompt_tokens
    values = tokens // 16 if job.logprobs is None else tokens * (1 + job.logprobs)
    values += sum(4 + len(choice.embedding) // 16 for choice in generation.choices)
    is_small = values <= _INLINE_VALUES
    body = formatter.whole(merged) if is_small else await asyncio.to_thread(formatter.whole, merged)
    await formatter.conclude()
    fragments = _fragments(body)
    if is_small:
        return b"".join(fragments)
    first = await asyncio.to_thread(_piece_of, fragments)  # an error can still be a status
    return first if len(first) < _PIECE_BYTES else _pieces(first, fragments)


def _fragments(value: object) -> Iterator[bytes]:
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index) + encode(item)
        yield b"]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        for index, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(name))
            yield from _fragments(item)
        yield b"}"
    else:
        yield encode(value)


def _piece_of(fragments: Iterator[bytes]) -> bytes:
    piece = bytearray()
    for fragment in fragments:
        piece += fragment
        if len(piece) >= _PIECE_BYTES:
            break
    return bytes(piece)


async def _pieces(piece: bytes, fragments: Iterator[bytes]) -> AsyncIterator[bytes]:
    while piece:
        yield piece
        piece = await asyncio.to_thread(_piece_of, fragments)


class StreamWriter:
    """A stream of events, in one chunk for each batch of updates."""

    def __init__(self, formatter: Formatter) -> None:
        self.ended = False  # the last chunk is out, or an error was raised
        self.content_type = formatter.stream_type
        self._formatter = formatter
        self._started = self._opened = False

    async def chunks(self) -> AsyncGenerator[bytes]:
        """An error is raised if nothing has been sent, and is the last event otherwise."""
        formatter, generation = self._formatter, self._formatter.generation
        pending: list[bytes] = []
        try:
            async with aclosing(generation.updates()) as updates:
                async for update in updates:
                    if isinstance(update, PromptProgress):
                        pending.append(self._opening() + formatter.progress(update))
                    elif update and formatter.is_large(update):
                        large = await asyncio.to_thread(formatter.events, update)
                        pending.append(self._opening() + large)
                    elif update:
                        pending.append(self._opening() + formatter.events(update))
                    elif any(pending) or not self._started:
                        self._started, chunk, pending = True, b"".join(pending), []
                        yield chunk
            await formatter.conclude()
            pending.append(formatter.closing())
        except Exception as error:
            if not self._started:
                raise
            pending.append(self._opening() + formatter.failure(generation.record.fail(error)))
        finally:
            self.ended = True
        yield b"".join(pending)

    def heartbeat(self) -> bytes:
        self._started = True
        return self._opening() + self._formatter.heartbeat()

    def _opening(self) -> bytes:
        opened, self._opened = self._opened, True
        return b"" if opened else self._formatter.opening()
