"""A string's limits as Lark terminals, bare or between quotes.

A regular expression of llguidance cannot look ahead, but its terminals can be intersected and
negated. A look-ahead becomes a condition on the rest of the string.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from llguidance import regex_to_lark

from caravan.chat.grammar.expressions import (
    ANY_CHAR,
    NO_MATCH,
    Chars,
    Expression,
    Options,
    Repeat,
    Series,
    class_regex,
    literal,
    merged,
    quantifier,
    regex_text,
)
from caravan.chat.grammar.schema.patterns import Anchor, Lookahead, holds, parse_pattern
from caravan.chat.grammar.schema.shapes import String

_SHORT_ESCAPES = {"\b": "b", "\t": "t", "\n": "n", "\f": "f", "\r": "r", "\\": r"\\"}
_CONTROLS = [*map(chr, range(0x20)), "\x7f"]
_ASSERTIONS = (Anchor, Lookahead)


@lru_cache(4096)
def spelled(chars: Chars, mark: str) -> str:
    """The regular expression of a character between these quotes, with JSON's escapes.

    Each character has one spelling, so negating the spelled text negates the string.
    """
    if not mark:
        return class_regex(chars)
    special = [*_CONTROLS, "\\", mark]
    escapes = [
        _SHORT_ESCAPES.get(one, one if one == mark else f"u{ord(one):04x}")
        for one in special
        if one in chars
    ]
    if not escapes:
        return class_regex(chars)
    codes = [ord(one) for one in special]
    unescaped = class_regex(Chars(merged(zip(codes, codes, strict=True)), is_negated=True))
    plain = unescaped if chars == ANY_CHAR else f"[{class_regex(chars)}&&{unescaped}]"
    return rf"(?:{plain}|\\(?:{'|'.join(escapes)}))"


@dataclass(frozen=True)
class StringTerminals:
    define: Callable[[str], str]  # names a terminal
    mark: str = ""  # the quote that the string stands between, if any

    def limits(self, text: String) -> list[str]:
        """Terminals that the string must all match; none if it may be anything."""
        if text.regex:
            return [f"/{regex_to_lark(text.regex, 'dw')}/"]
        limits = [self._search(pattern) for pattern in text.patterns]
        avoided = [self._search(pattern) for pattern in text.avoided_patterns]
        if text.avoided_texts:
            avoided.append(self._regex(Options(tuple(map(literal, text.avoided_texts)))))
        # A negation alone would match bytes that spell no string.
        if text.min_length or text.max_length is not None or (avoided and not limits):
            limits.append(self.characters(text.min_length, text.max_length))
        return limits + [f"~{terminal}" for terminal in avoided]

    def characters(self, low: int = 0, high: int | None = None) -> str:
        return self.define(f"/{spelled(ANY_CHAR, self.mark)}{quantifier(low, high)}/")

    def _regex(self, node: Expression) -> str:
        return self.define(f"/{regex_text(node, lambda chars: spelled(chars, self.mark))}/")

    def _search(self, pattern: str) -> str:
        """A schema's pattern may match anywhere, unless it is anchored."""
        node, anything = parse_pattern(pattern), self.characters()
        at_start = self._then(node, anything, True)
        if isinstance(node, Series) and node.items[:1] == (Anchor(is_start=True),):
            return at_start
        return self.define(f"{at_start} | {anything} {self._then(node, anything, False)}")

    def _then(self, node: Expression, rest: str, is_at_start: bool) -> str:
        """The terminal of `node` followed by `rest`, which reaches to the end of the string."""
        match node:
            case Anchor(is_start=True):
                return rest if is_at_start else f"/{NO_MATCH}/"
            case Anchor():
                return self.define('""' if rest == self.characters() else f'"" & {rest}')
            case Lookahead(body, is_negated):
                ahead = self._then(body, self.characters(), is_at_start)
                return self.define(f"{rest} & {'~' * is_negated}{ahead}")
            case Series(items) if holds(node, _ASSERTIONS):
                return self._series(items, rest, is_at_start)
            case Options(items) if holds(node, _ASSERTIONS):
                return self.define(" | ".join(self._then(one, rest, is_at_start) for one in items))
            case Repeat(item, low, high) if high != 0 and holds(item, _ASSERTIONS):
                options = [rest] if low == 0 else []
                if low <= 1:
                    options.append(self._then(item, rest, is_at_start))
                if high != 1:
                    # An anchor can hold only in the first round or the last.
                    middle = self._regex(Repeat(item, max(low - 2, 0), high and high - 2))
                    later = self.define(f"{middle} {self._then(item, rest, False)}")
                    options.append(self._then(item, later, is_at_start))
                return self.define(" | ".join(options))
        return self.define(f"{self._regex(node)} {rest}")

    def _series(self, items: tuple[Expression, ...], rest: str, is_at_start: bool) -> str:
        leading = [*(isinstance(item, _ASSERTIONS) for item in items), False].index(False)
        end = len(items)
        for at in reversed(range(end)):
            if holds(items[at], _ASSERTIONS):
                if plain := items[at + 1 : end]:
                    rest = self._then(Series(plain), rest, False)
                rest, end = self._then(items[at], rest, is_at_start and at <= leading), at
        return self._then(Series(items[:end]), rest, False) if end else rest
