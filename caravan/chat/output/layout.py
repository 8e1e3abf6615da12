"""The shape that most replies share: optional thinking, then content with calls among it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading

NAME = re.compile(r"[\w.:/-]*")  # of a tool

# Where the prompt leaves the model: free to open its thinking, inside it, past it, or (when a
# message is continued) already in its answer.
Start = Literal["may_think", "thinking", "thought", "answering"]


@dataclass(frozen=True)
class ThinkTags:
    open: str
    close: str
    gap: str = ""  # what the model writes between `close` and its answer


@dataclass(frozen=True)
class CallSyntax:
    """`read` gets the opener just read. It returns False, having reported nothing, on no call."""

    openers: tuple[str, ...]
    read: Callable[[Reader, ReplyBuilder, str], Reading[bool]]
    bare: bool = False  # a JSON object at the very start may be a call, without any opener


@dataclass(frozen=True)
class Layout:
    """What one reply may hold."""

    start: Start
    tags: ThinkTags | None
    calls: CallSyntax | None
    constrained: bool  # the answer follows the user's grammar, so nothing in it is a tag


def read_reply(layout: Layout, reader: Reader, reply: ReplyBuilder) -> Reading[None]:
    yield from _read_thinking(layout, reader, reply)
    calls = layout.calls
    if calls is not None:
        called = yield from _read_leading_call(calls, reader, reply)
        if called or not layout.constrained:
            while opener := (yield from reader.until(calls.openers, reply.content)):
                yield from _read_call(calls, opener, reader, reply)
    yield from reader.until((), reply.content)


def _read_thinking(layout: Layout, reader: Reader, reply: ReplyBuilder) -> Reading[None]:
    tags = layout.tags
    if tags is None or layout.start == "answering":
        return
    if layout.start != "thinking":
        if layout.constrained and layout.start == "thought":
            return
        blanks = "" if layout.constrained else (yield from reader.blanks())
        if not (yield from reader.take(tags.open)):
            reply.content(blanks)
            return
    yield from reader.until((tags.close,), reply.reasoning)
    yield from reader.take(tags.gap) if layout.constrained else reader.blanks()


def _read_leading_call(calls: CallSyntax, reader: Reader, reply: ReplyBuilder) -> Reading[bool]:
    reply.content((yield from reader.blanks()))
    opener = yield from reader.take(*calls.openers)
    if opener or (calls.bare and (yield from reader.peek()) == "{"):
        return (yield from _read_call(calls, opener, reader, reply))
    return False


def _read_call(
    calls: CallSyntax, opener: str, reader: Reader, reply: ReplyBuilder
) -> Reading[bool]:
    reader.recorded()
    called = yield from calls.read(reader, reply, opener)
    if not called:
        reply.content(opener + reader.recorded())
    return called
