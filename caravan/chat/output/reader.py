"""Lets a parser read text that has not all arrived, as straight-line code.

A parser is a generator. Each reading method yields while the text so far cannot decide its answer,
so the answer never depends on where the chunks were cut. Text is scanned again only after an
`attempt` that fails, and never because another chunk came.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], None]

_BLANKS = re.compile(r"\s*")
_STRING_BODIES = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_INSIDE_BRACKETS = {quotes: re.compile(rf"[^{quotes}{{}}\[\]<]*") for quotes in ('"', "\"'")}
_SCALAR = re.compile(r"[\w.+-]*")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._attempts = 0  # how many are under way, one inside another
        self._recorded: list[str] = []  # what they have read

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self._ended = True

    def attempt(self, reading: Reading[_T], keep: bool = True) -> Reading[_T]:
        """Runs a reading, and gives back all that it read unless its result is true and kept."""
        mark = len(self._recorded)
        self._attempts += 1
        result = yield from reading
        self._attempts -= 1
        if not (result and keep):
            self.unread("".join(self._recorded[mark:]))
            del self._recorded[mark:]
        elif not self._attempts:
            self._recorded.clear()
        return result

    def unread(self, text: str) -> None:
        """Gives back the text that was read last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def sees(self, *literals: str) -> Reading[str]:
        """The first of `literals` that comes next, left unread; empty if none does."""
        return self.attempt(self.take(*literals), keep=False)

    def take_after_blanks(self, *literals: str) -> Reading[str]:
        """Like `take`, but past any blanks, which stay unread if none of `literals` follows."""

        def reading() -> Reading[str]:
            yield from self.blanks()
            return (yield from self.take(*literals))

        return self.attempt(reading())

    def peek(self) -> Reading[str]:
        """The next character, left unread; empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *literals: str) -> Reading[str]:
        """Reads the first of `literals` that comes next; empty if none does."""
        for literal in literals:
            while self._may_become(literal, self._at):
                yield
            if self._text.startswith(literal, self._at):
                return self._read_to(self._at + len(literal))
        return ""

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Reads a run of one character class, given as `[...]*`."""
        parts: list[str] = []
        yield from self._copy_span(run, parts.append)
        return "".join(parts)

    def blanks(self) -> Reading[str]:
        return self.span(_BLANKS)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on up to a marker, then reads and returns that; empty at the end.

        No marker may occur inside another, except at its end.
        """
        pattern, longest = _any_of(markers), max(map(len, markers), default=0)
        while (found := pattern.search(self._text, self._at)) is None:
            size = len(self._text)
            tail = range(max(self._at, size - longest + 1), size)
            held = (at for at in tail if any(self._may_become(marker, at) for marker in markers))
            sink(self._read_to(next(held, size)))
            if self._ended:
                return ""
            yield
        sink(self._read_to(found.start()))
        return self._read_to(found.end())

    def json_value(self, sink: Sink, quotes: str = '"') -> Reading[None]:
        """Passes on one JSON value as it is written. It finds the value's end and checks no more.

        A `<` outside a string ends it too: the model left out a bracket and went on to a tag.
        With both kinds of `quotes`, it finds the end of a Python literal.
        """
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            if character in quotes:
                yield from self._copy_string(sink, character)
            elif character in "{[" or (depth and character in "}]"):
                depth += 1 if character in "{[" else -1
                sink(self._read_to(self._at + 1))
            else:
                yield from self._copy_span(_INSIDE_BRACKETS[quotes] if depth else _SCALAR, sink)
            if depth == 0:
                return

    def _copy_string(self, sink: Sink, quote: str) -> Reading[None]:
        sink(self._read_to(self._at + 1))
        while True:
            yield from self._copy_span(_STRING_BODIES[quote], sink)
            stop = yield from self.take(quote, "\\")
            sink(stop)
            if stop != "\\" or not (yield from self.peek()):
                return
            sink(self._read_to(self._at + 1))

    def _copy_span(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        while True:
            found = run.match(self._text, self._at)
            assert found is not None
            sink(self._read_to(found.end()))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def _may_become(self, literal: str, at: int) -> bool:
        return (
            not self._ended
            and len(self._text) - at < len(literal)
            and literal.startswith(self._text[at:])
        )

    def _read_to(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        if self._attempts:
            self._recorded.append(text)
        return text


def discard(text: str) -> None:
    """The sink for text that means nothing."""


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
