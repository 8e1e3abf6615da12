"""Reads a schema's `pattern`: JavaScript's syntax, and what pydantic's users take from Rust's."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from caravan.chat.grammar.expressions import (
    ANY_CHAR,
    MAX_PROPERTIES,
    Chars,
    Expression,
    Options,
    Ranges,
    Repeat,
    Series,
    char,
    complement,
    merged,
    parts,
)
from caravan.chat.grammar.scanner import Scanner

MAX_PATTERN_CHARACTERS = 50_000

_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{0,9}))?\})\??")
_GROUP = re.compile(r"\?(?:P?<\w+>|(<?[=!])|([a-zA-Z]*)(?:-([a-z]+))?([:)]))")
_CODE = re.compile(r"[xu]\{([\da-fA-F]{1,6})\}|x([\da-fA-F]{2})|u([\da-fA-F]{4})|U([\da-fA-F]{8})")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][\da-fA-F]{2})")
_PROPERTY = re.compile(r"([pP])(?:\{([\w =:.-]+)\}|([A-Z]))", re.ASCII)
_POSIX_CLASS = re.compile(r"\[:([a-z]+):\]")
# To JavaScript, `[]` and `[^]` are whole classes. To Rust and Python, that `]` is a member.
_LEADING_BRACKET = re.compile(r"(?=\](?:\[\]|(?:\\.|[^\[\]\\])*\]))")
_COMMENT = re.compile(r"(?:\s|#[^\n]*)*")
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "a": 7}
_MAX_FOLDED_RANGE = 128


def _spans(pairs: str) -> Ranges:
    return merged(zip(map(ord, pairs[::2]), map(ord, pairs[1::2]), strict=True))


_CLASSES = {
    "d": _spans("09"),
    "w": _spans("09AZ__az"),
    "s": _spans("\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f")
    + _spans("\u3000\u3000\ufeff\ufeff"),
}
_POSIX_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "digit": "09",
    "cntrl": "\0\x1f\x7f\x7f",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "upper": "AZ",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_DOT = Chars(_spans("\n\n\r\r\u2028\u2029"), is_negated=True)


@dataclass(frozen=True)
class Anchor(Expression):
    is_start: bool


@dataclass(frozen=True, eq=False)
class Lookahead(Expression):
    body: Expression
    is_negated: bool


@lru_cache(64)
def parse_pattern(pattern: str) -> Expression:
    """Raises ValueError, with words that follow the keyword's name in a sentence."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"is over {MAX_PATTERN_CHARACTERS} characters long; shorten it")
    try:
        return _Parser(pattern).whole()
    except RecursionError:
        raise ValueError("is nested too deeply; use fewer groups") from None


def holds(node: Expression, kinds: tuple[type[Expression], ...]) -> bool:
    return isinstance(node, kinds) or any(holds(part, kinds) for part in parts(node))


def is_found(pattern: Expression, text: str, check_time: Callable[[], None]) -> bool:
    """Python's own engine may backtrack for hours on a client's pattern, with no way out."""

    def ends(node: Expression, starts: set[int]) -> set[int]:
        check_time()
        match node:
            case Chars():
                return {at + 1 for at in starts if at < len(text) and text[at] in node}
            case Anchor(is_start):
                return starts & {0 if is_start else len(text)}
            case Lookahead(body, is_negated):
                return {at for at in starts if bool(ends(body, {at})) != is_negated}
            case Options(items):
                return set().union(*(ends(item, starts) for item in items))
            case Repeat(item, low, high):
                for _ in range(min(low, len(text) + 1)):
                    starts = ends(item, starts)
                reached, count = set(starts), low
                while starts and count != high:
                    starts, count = ends(item, starts) - reached, count + 1
                    reached |= starts
                return reached
        for part in parts(node):
            starts = starts and ends(part, starts)
        return starts

    return bool(ends(pattern, set(range(len(text) + 1))))


class _Parser(Scanner):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._flags: set[str] = set()
        self._properties: set[str] = set()

    def whole(self) -> Expression:
        node = self._options()
        if self.peek():
            raise self._malformed("a ) that closes nothing")
        return node

    def _options(self) -> Expression:
        options = [self._series()]
        while self.take("|"):
            options.append(self._series())
        return options[0] if len(options) == 1 else Options(tuple(options))

    def _series(self) -> Expression:
        items: list[Expression] = []
        while True:
            if "x" in self._flags:
                self.match(_COMMENT)
            if self.peek() in ("", "|", ")"):
                return items[0] if len(items) == 1 else Series(tuple(items))
            if not (count := self.match(_QUANTIFIER)):
                items += filter(None, [self._atom()])
            elif items:
                items.append(self._repeat(items.pop(), count))
            else:
                raise self._malformed(f"nothing for {count[0]} to repeat")

    def _repeat(self, item: Expression, count: re.Match[str]) -> Repeat:
        if count[1]:
            low, high = int(count[1] == "+"), 1 if count[1] == "?" else None
        else:
            low = int(count[2])
            high = int(count[4]) if count[4] else None if count[3] else low
        if high is not None and high < low:
            raise self._malformed(f"the count {count[0]}, which runs backwards")
        if high not in (0, 1) and holds(item, (Lookahead,)):
            raise ValueError("repeats a look-ahead; write one look-ahead, before the repeated part")
        return Repeat(item, low, high)

    def _atom(self) -> Expression | None:
        """None for a group that only sets flags."""
        match character := self._next():
            case "(":
                return self._group()
            case "[":
                return self._class()
            case ".":
                return ANY_CHAR if "s" in self._flags else _DOT
            case "^" | "$":
                return Anchor(character == "^")
            case "\\" if anchor := self.take("A", "z", "Z"):
                return Anchor(anchor == "A")
            case "\\" if self.take("b", "B"):
                raise ValueError("has a word boundary; write the characters that may stand there")
            case "\\" if self.take("k", *"123456789"):
                raise ValueError("has a back-reference; write out each text that it may stand for")
            case "\\":
                escaped = self._escape()
                return self._folded(char(escaped)) if isinstance(escaped, int) else escaped
        return self._folded(char(ord(character)))

    def _group(self) -> Expression | None:
        outer_flags = self._flags
        look = None
        if opening := self.match(_GROUP):
            look, added, removed, ending = opening.groups("")
            self._flags = (outer_flags | set(added)) - set(removed)
            if ending == ")":
                return None
            if look.startswith("<"):
                raise ValueError("has a look-behind; match that text itself, or use a look-ahead")
        body = self._options()
        if not self.take(")"):
            raise self._malformed("a ( that is not closed")
        self._flags = outer_flags
        return Lookahead(body, look == "!") if look else body

    def _class(self) -> Chars:
        is_negated = bool(self.take("^"))
        ranges: list[tuple[int, int]] = []
        properties: list[str] = []
        has_bracket = self.match(_LEADING_BRACKET)
        while (has_bracket and not ranges) or not self.take("]"):
            members = [self._member()]
            if self.peek(2) != "-]" and self.take("-"):
                members += [ord("-"), self._member()]
            match members:
                case [int(low), _, int(high)] if low > high:
                    raise self._malformed("a range that runs backwards")
                case [int(low), _, int(high)]:
                    ranges.append((low, high))
                case _:  # as in [\w-.], where the hyphen stands for itself
                    for one in (char(m) if isinstance(m, int) else m for m in members):
                        ranges += one.ranges
                        properties += one.properties
        return self._folded(Chars(merged(ranges), tuple(properties), is_negated))

    def _member(self) -> int | Chars:
        if posix := self.match(_POSIX_CLASS):
            if posix[1] not in _POSIX_CLASSES:
                raise self._malformed("an unknown class")
            return Chars(_spans(_POSIX_CLASSES[posix[1]]))
        if self.take("\\b"):
            return ord("\b")
        return self._escape() if self.take("\\") else ord(self._next())

    def _escape(self) -> int | Chars:
        if digits := self.match(_CODE):
            code = int("".join(digits.groups("")), 16)
            if 0xD800 <= code < 0xDC00 and (low := self.match(_LOW_SURROGATE)):
                return 0x10000 + ((code - 0xD800) << 10) + int(low[1], 16) - 0xDC00
            if code > sys.maxunicode:
                raise self._malformed("a code past the end of Unicode")
            return code
        if name := self.match(_PROPERTY):
            self._properties.add(name[0])
            if len(self._properties) > MAX_PROPERTIES:
                raise ValueError(f"has over {MAX_PROPERTIES} Unicode properties; use wider ones")
            return Chars((), (f"\\{name[1]}{{{name[2] or name[3]}}}",))
        letter = self._next()
        if ranges := _CLASSES.get(letter.lower()):
            return Chars(ranges if letter.islower() else complement(ranges))
        if letter == "c":
            return ord(self._next()) % 32
        if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            raise self._malformed(f"the unknown escape \\{letter}")
        return _CONTROLS.get(letter, ord(letter))

    def _folded(self, chars: Chars) -> Chars:
        if "i" not in self._flags:
            return chars
        codes = (c for a, b in chars.ranges for c in range(a, min(b + 1, a + _MAX_FOLDED_RANGE)))
        others = [ord(other) for code in codes if len(other := chr(code).swapcase()) == 1]
        ranges = merged([*chars.ranges, *zip(others, others, strict=True)])
        return Chars(ranges, chars.properties, chars.is_negated)

    def _next(self) -> str:
        if not self.peek():
            raise self._malformed("a [ or a \\ that is not finished")
        self.at += 1
        return self.text[self.at - 1]

    def _malformed(self, fault: str) -> ValueError:
        return ValueError(
            f"has {fault} near character {self.at}; write a JavaScript regular expression"
        )
