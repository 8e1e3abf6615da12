"""The two ways to write a generation out, whole or as a stream, in any API's words."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from caravan.server.errors import ApiError
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation

_INLINE_VALUES = 4096  # a larger body of logprobs or vectors is written in a thread

encode = msgspec.json.Encoder().encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


class Formatter(ABC):
    """One API's words for a generation. Only a stream uses more than `whole`."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def whole(self, updates: list[Update]) -> object:
        """The unstreamed body, from one update for each choice that holds all of it."""

    def opening(self) -> bytes:
        """Sent with the first update or heartbeat."""
        return b""

    def events(self, update: Update) -> bytes:
        raise NotImplementedError

    def closing(self) -> bytes:
        return b""

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.for_openai())


async def write_whole(formatter: Formatter) -> bytes:
    generation = formatter.generation
    merged = [Update(choice, [], [], choice.tokens) for choice in generation.choices]
    async with aclosing(generation.updates()) as updates:
        async for update in updates:
            if update:
                merged[update.choice.index].deltas += update.deltas
                merged[update.choice.index].scored += update.scored
    values = sum(len(choice.embedding) for choice in generation.choices) // 16
    if (alternatives := generation.job.logprobs) is not None:
        values += (generation.completion_tokens + generation.prompt_tokens) * (1 + alternatives)
    if values <= _INLINE_VALUES:
        return encode(formatter.whole(merged))
    return await asyncio.to_thread(lambda: encode(formatter.whole(merged)))


class StreamWriter:
    """Server-sent events, in one chunk for each batch of updates."""

    def __init__(self, formatter: Formatter) -> None:
        self.ended = False  # the last chunk is out, or an error was raised
        self._formatter = formatter
        self._started = self._opened = False

    async def chunks(self) -> AsyncGenerator[bytes]:
        """An error is raised if nothing has been sent, and is the last event otherwise."""
        formatter, generation = self._formatter, self._formatter.generation
        pending: list[bytes] = []
        try:
            async with aclosing(generation.updates()) as updates:
                async for update in updates:
                    if update:
                        pending.append(self._opening() + formatter.events(update))
                    elif any(pending) or not self._started:
                        self._started, chunk, pending = True, b"".join(pending), []
                        yield chunk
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
