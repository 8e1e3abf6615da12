"""Splits a model's reply into thinking, content and tool calls while it streams."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from caravan.chat.output.reader import Reader, Reading


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next piece of a call's arguments, which join to a JSON object."""

    index: int
    text: str


Delta = Content | Reasoning | CallStart | CallArguments


class ReplyBuilder:
    """Collects what a format's reader finds.

    Blanks that only set thinking or calls apart are dropped; all other text is kept exactly.
    """

    def __init__(self, tools: Mapping[str, Any], parallel: bool) -> None:
        self.tools = tools  # the schema of each tool's parameters, by name
        self._parallel = parallel
        self._deltas: list[Delta] = []
        self._calls = 0
        self._has_content = False
        self._has_reasoning = False
        self._content_blanks: list[str] = []
        self._reasoning_blanks: list[str] = []

    def reasoning(self, text: str) -> None:
        text = text if self._has_reasoning else text.lstrip()
        if text := _hold_blanks(text, self._reasoning_blanks):
            self._has_reasoning = True
            self._deltas.append(Reasoning(text))

    def content(self, text: str) -> None:
        if self._calls and not self._has_content:
            text = text.lstrip()
        if self.tools:
            text = _hold_blanks(text, self._content_blanks)
        if text:
            self._has_content = True
            self._deltas.append(Content(text))

    def call(self, name: str) -> None:
        self._content_blanks.clear()
        self._calls += 1
        if self._parallel or self._calls == 1:
            self._deltas.append(CallStart(self._calls - 1, name))

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self._calls == 1):
            self._deltas.append(CallArguments(self._calls - 1, text))

    def end(self) -> None:
        if not self._calls and (blanks := "".join(self._content_blanks)):
            self._deltas.append(Content(blanks))
        self._content_blanks.clear()

    def drain(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas if len(deltas) < 2 else merged(deltas)


Read = Callable[[Reader, ReplyBuilder], Reading[None]]


class ReplyParser:
    """Parses one reply. However the text is cut into chunks, the deltas join to the same result."""

    def __init__(self, read: Read, tools: Mapping[str, Any], parallel: bool = True) -> None:
        self._reader = Reader()
        self._reply = ReplyBuilder(tools, parallel)
        self._reading = read(self._reader, self._reply)

    def feed(self, text: str) -> list[Delta]:
        self._reader.add(text)
        next(self._reading, None)
        return self._reply.drain()

    def finish(self) -> list[Delta]:
        """Gives up what was held back because it might have become a tag."""
        self._reader.end()
        next(self._reading, None)
        self._reply.end()
        return self._reply.drain()


def merged(deltas: list[Delta]) -> list[Delta]:
    """Joins neighbours that continue one another."""
    result: list[Delta] = []
    for _, group in groupby(deltas, type):
        run = list(group)
        if isinstance(run[0], CallStart):
            result += run
        else:
            text = "".join(delta.text for delta in run if not isinstance(delta, CallStart))
            result.append(replace(run[0], text=text))
    return result


def _hold_blanks(text: str, held: list[str]) -> str:
    """Moves trailing blanks into `held`, which is released when other text follows it."""
    solid = text.rstrip()
    released = ""
    if solid:
        released = "".join(held) + solid
        held.clear()
    held.append(text[len(solid) :])
    return released
