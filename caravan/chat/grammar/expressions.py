"""Regular expressions as trees, which schemas' patterns and GBNF's rules are both read into."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted and apart

NO_MATCH = r"[^\s\S]"
MAX_PROPERTIES = 64  # different ones in a pattern, as each is compiled in this process
_SURROGATES = (0xD800, 0xDFFF)


class Expression:
    """A node of the tree. Patterns and grammars each add their own kinds of leaf."""


@dataclass(frozen=True)
class Chars(Expression):
    """One character of a set."""

    ranges: Ranges
    properties: tuple[str, ...] = ()  # such as \p{L}; their tables are llguidance's
    is_negated: bool = False

    def __contains__(self, character: str) -> bool:
        code = ord(character)
        is_listed = any(low <= code <= high for low, high in self.ranges) or any(
            _has_property(character, name) for name in self.properties
        )
        return is_listed != self.is_negated


@dataclass(frozen=True, eq=False)
class Series(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Options(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Repeat(Expression):
    item: Expression
    low: int
    high: int | None


ANY_CHAR = Chars((), is_negated=True)


@lru_cache(4096)
def char(code: int) -> Chars:
    return Chars(((code, code),))


def literal(text: str) -> Series:
    return Series(tuple(char(ord(character)) for character in text))


def parts(node: Expression) -> tuple[Expression, ...]:
    if isinstance(node, Series | Options):
        return node.items
    return (node.item,) if isinstance(node, Repeat) else ()


def quantifier(low: int, high: int | None) -> str:
    """In the notation that Lark and regular expressions share."""
    short = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    return short.get((low, high), f"{{{low},{'' if high is None else high}}}")


@lru_cache(4096)
def class_regex(chars: Chars) -> str:
    # No text has surrogates, so no range may end at one. A range is not split around them either,
    # as Rust negates the two halves wrongly.
    first, last = _SURROGATES
    ranges = merged(
        (last + 1 if low == first else low, first - 1 if high == last else high)
        for low, high in merged([*chars.ranges, _SURROGATES])
    )
    spans = [_escaped(a) if a == b else f"{_escaped(a)}-{_escaped(b)}" for a, b in ranges]
    if listed := "".join([*spans, *chars.properties]):
        is_one = len(ranges) == 1 and listed == _escaped(ranges[0][0]) and not chars.is_negated
        return listed if is_one else f"[{'^' * chars.is_negated}{listed}]"
    return r"[\s\S]" if chars.is_negated else NO_MATCH


def regex_text(node: Expression, spell: Callable[[Chars], str]) -> str:
    """In Rust's syntax. A leaf other than `Chars` matches nothing."""
    match node:
        case Chars():
            return spell(node)
        case Series(items):
            return "".join(regex_text(item, spell) for item in items) or "(?:)"
        case Options(items) if items:
            return f"(?:{'|'.join(regex_text(item, spell) for item in items)})"
        case Repeat(item, low, high):
            return f"(?:{regex_text(item, spell)}){quantifier(low, high)}"
    return NO_MATCH


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(span for span in ranges if span[0] <= span[1]):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def complement(ranges: Ranges, last: int = sys.maxunicode) -> Ranges:
    """The numbers from 0 to `last` that are in none of the ranges."""
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(min(low - 1, last) for low, _ in ranges), last]
    return merged(zip(starts, ends, strict=True))


@lru_cache(4096)
def _has_property(character: str, name: str) -> bool:
    """Python has no table of scripts, or of most other properties."""
    tokens = list(character.encode())
    return _property_matcher(name).deep_copy().validate_tokens(tokens) == len(tokens)


@lru_cache(4 * MAX_PROPERTIES)
def _property_matcher(name: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), f"start: /{name}/", log_level=0)


def _escaped(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"
