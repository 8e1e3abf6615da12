"""Reads GBNF as llama.cpp's `llama-grammar.cpp` does. Names may also hold `_` and any letter."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from caravan.chat.grammar.expressions import (
    ANY_CHAR,
    Chars,
    Expression,
    Options,
    Ranges,
    Repeat,
    Series,
    char,
    merged,
)
from caravan.chat.grammar.scanner import Scanner

MAX_GBNF_RULES = 1000

_MAX_REPEATS = 1_000_000  # no reply is this long, so a larger maximum limits nothing
_BLANKS = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_RULE_NAME = re.compile(r"[\w-]+")
_COUNT = re.compile(r"[0-9]{1,20}")
_ESCAPE = re.compile(
    r"""\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([trn\\"\[\]-]))"""
)
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,10}(?:-[0-9]{1,10})?(?:,[0-9]{1,10}(?:-[0-9]{1,10})?)*)\]>")
_TOKEN_TEXT = re.compile(r"<(?!\[)[^>]*>")
_SHORT_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Reference(Expression):
    name: str


@dataclass(frozen=True)
class TokenSet(Expression):
    """One whole token, by its id."""

    ids: Ranges
    is_negated: bool = False


def parse_gbnf(text: str, tokenize: Callable[[str], list[int]]) -> dict[str, Expression]:
    """The rules by name. Raises ValueError, with the line and the column."""
    return _Parser(text, tokenize).rules()


class _Parser(Scanner):
    def __init__(self, text: str, tokenize: Callable[[str], list[int]]) -> None:
        super().__init__(text)
        self._tokenize = tokenize
        self._first_uses: dict[str, int] = {}

    def rules(self) -> dict[str, Expression]:
        rules = {}
        self.match(_BLANK_LINES)
        while self.peek():
            name = self._expect(_RULE_NAME, "the name of a rule")[0]
            self.match(_BLANKS)
            if not self._opens("::=", _BLANK_LINES):
                raise self._error("expected ::=")
            rules[name] = self._options(_BLANKS)
            if self.peek() not in ("", "\r", "\n"):
                raise self._error("expected the end of the line")
            self.match(_BLANK_LINES)
        if len(rules) > MAX_GBNF_RULES:
            raise ValueError(f"it has {len(rules)} rules; the limit is {MAX_GBNF_RULES}")
        for name, at in self._first_uses.items():
            if name not in rules:
                self.at = at
                raise self._error(f"the rule {name[:100]!r} is not defined")
        if "root" not in rules:
            raise ValueError("it has no rule named root, where a reply starts")
        return rules

    def _options(self, blanks: re.Pattern[str]) -> Expression:
        """A line break ends a rule, except inside brackets and after a bar."""
        options = [self._series(blanks)]
        while self._opens("|", _BLANK_LINES):
            options.append(self._series(blanks))
        return options[0] if len(options) == 1 else Options(tuple(options))

    def _series(self, blanks: re.Pattern[str]) -> Expression:
        items: list[Expression] = []
        while True:
            if counts := self._counts(blanks):
                if not items:
                    raise self._error("expected something to repeat")
                items.append(Repeat(items.pop(), *counts))
            elif item := self._item():
                items.append(item)
            else:
                return items[0] if len(items) == 1 else Series(tuple(items))
            self.match(blanks)

    def _counts(self, blanks: re.Pattern[str]) -> tuple[int, int | None] | None:
        for mark, counts in _SHORT_REPEATS.items():
            if self.take(mark):
                return counts
        if not self._opens("{", blanks):
            return None
        low = high = int(self._expect(_COUNT, "a count")[0])
        self.match(blanks)
        if self._opens(",", blanks):
            high = int(digits[0]) if (digits := self.match(_COUNT)) else _MAX_REPEATS
            self.match(blanks)
        if not self.take("}"):
            raise self._error("expected }")
        if low > min(high, _MAX_REPEATS - 1):
            raise self._error("the least count is above the most, or too large")
        return low, high if high < _MAX_REPEATS else None

    def _item(self) -> Expression | None:
        start = self.at
        if self.take('"'):
            characters = []
            while not self.take('"'):
                characters.append(char(self._code('"')))
            return characters[0] if len(characters) == 1 else Series(tuple(characters))
        if self.take("["):
            return self._class()
        if self.take("."):
            return ANY_CHAR
        if self._opens("(", _BLANK_LINES):
            group = self._options(_BLANK_LINES)
            if not self.take(")"):
                raise self._error("expected )")
            return group
        if self.peek() in ("<", "!"):
            is_negated = bool(self.take("!"))
            return TokenSet(self._token_ids(), is_negated)
        if name := self.match(_RULE_NAME):
            self._first_uses.setdefault(name[0], start)
            return Reference(name[0])
        return None

    def _class(self) -> Expression:
        is_negated = bool(self.take("^"))
        ranges = []
        while not self.take("]"):
            low = high = self._code("]")
            if self.peek(2) != "-]" and self.take("-"):
                high = self._code("]")
            ranges.append((low, high))
        # To llama.cpp, brackets with nothing in them are no item at all.
        return Chars(merged(ranges), is_negated=is_negated) if ranges else Series(())

    def _code(self, closer: str) -> int:
        if not self.peek():
            raise self._error(f"expected {closer}")
        if self.peek() != "\\":
            self.at += 1
            return ord(self.text[self.at - 1])
        *digits, letter = self._expect(
            _ESCAPE, r"one of the escapes \t \r \n \\ \" \[ \] \- \xXX \uXXXX \UXXXXXXXX"
        ).groups("")
        if letter:
            return ord({"t": "\t", "r": "\r", "n": "\n"}.get(letter, letter))
        return min(int("".join(digits), 16), sys.maxunicode + 1)

    def _token_ids(self) -> Ranges:
        if listed := self.match(_TOKEN_IDS):
            spans = [span.split("-") for span in listed[1].split(",")]
            ranges = [(int(span[0]), int(span[-1])) for span in spans]
            if any(low > high for low, high in ranges):
                raise self._error("a range of tokens runs backwards")
            return merged(ranges)
        text = self._expect(_TOKEN_TEXT, "a token, as in <think> or <[1000,1005-1010]>")[0]
        if len(tokens := self._tokenize(text)) != 1:
            raise self._error(f"{text[:100]} is not one token of this model; put it in quotes")
        return ((tokens[0], tokens[0]),)

    def _opens(self, mark: str, blanks: re.Pattern[str]) -> bool:
        return bool(self.take(mark) and self.match(blanks))

    def _expect(self, regex: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.match(regex):
            return found
        raise self._error(f"expected {what}")

    def _error(self, fault: str) -> ValueError:
        lines = self.text[: self.at].split("\n")
        return ValueError(f"line {len(lines)}, column {len(lines[-1]) + 1}: {fault}")
