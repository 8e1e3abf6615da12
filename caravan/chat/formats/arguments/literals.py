"""Arguments in a notation like JSON, but with bare keys and other quotes.

Python:  city='Oslo', days=[1, 2], place={'open': True})
Gemma:   city:<|"|>Oslo<|"|>,days:[1,2],place:{open:true}}

The opening bracket is part of the call's head.
"""

import re
from dataclasses import dataclass
from typing import Any

from caravan.chat.formats.arguments.notation import escaping
from caravan.chat.formats.arguments.python_strings import python_string_grammar, read_python_string
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.numbers import number_grammar
from caravan.chat.grammar.rules import Separators, ValueRules, members_grammar, spellings
from caravan.chat.grammar.schema.shapes import (
    Array,
    Constant,
    Numeric,
    Record,
    Shape,
    String,
    Value,
)
from caravan.chat.grammar.values import Schema, as_json, quoted
from caravan.chat.output.reader import Reader, Reading, Sink

_SEPARATORS = re.compile(r"[\s,]*")
_PLAIN_KEY = r"[A-Za-z0-9_.$-]+"  # the grammar quotes any other


@dataclass(frozen=True)
class LiteralArguments:
    """The defaults are Python's."""

    closer: str = ")"
    assign: str = "="  # after an argument's key
    colon: str = ": "  # after a key inside a value
    comma: str = ", "
    fence: str = ""  # if given, strings stand unescaped between two of it, and all keys are bare
    is_sorted: bool = False  # the template shows keys to the model in alphabetical order
    unescaped_quote: str = ""  # the template puts this around an argument, and escapes nothing
    start = ""

    @property
    def markup(self) -> str:
        return self.fence

    def read(
        self, reader: Reader, sink: Sink, schema: Schema, ends: tuple[str, ...]
    ) -> Reading[None]:
        """It keeps its own stack, so that no depth overflows Python's."""
        bare_key = re.compile(rf"[^:,}}\]<{re.escape(self.assign + self.closer)}]*")
        bare_value = re.compile(rf"[^,}}\]<{re.escape(self.closer)}]*")
        brackets = {"{": "}", "[": "]"} | ({} if self.fence else {"(": "]"})
        sink("{")
        closers = ["}"]
        is_first = True
        while closers:
            yield from reader.span(_SEPARATORS)
            if (yield from reader.take("}", "]", self.closer)):
                sink(closers.pop())
                is_first = False
                continue
            if (yield from reader.sees(*ends)):
                sink("".join(reversed(closers)))
                return
            if not (yield from reader.peek()):
                return
            sink("" if is_first else ", ")
            if closers[-1] == "}":
                if not (yield from self._read_string(reader, sink, is_argument=False)):
                    sink(quoted((yield from reader.span(bare_key)).strip()))
                if not (yield from reader.take_after_blanks(":", self.assign)):
                    return
                sink(": ")
                yield from reader.blanks()
            bracket = yield from reader.take(*brackets)
            is_first = bool(bracket)
            if bracket:
                sink("{" if bracket == "{" else "[")
                closers.append(brackets[bracket])
            elif not (yield from self._read_string(reader, sink, is_argument=len(closers) == 1)):
                if not (word := (yield from reader.span(bare_value))):
                    return
                sink(as_json(word.strip(), set()))

    def _read_string(self, reader: Reader, sink: Sink, is_argument: bool) -> Reading[bool]:
        if not self.fence:
            return (yield from read_python_string(reader, sink, is_argument))
        if (yield from reader.take(self.fence)):
            sink('"')
            if (yield from reader.until((self.fence,), escaping(sink))):
                sink('"')
            return True
        if (yield from reader.peek()) == '"':
            yield from reader.json_value(sink)
            return True
        return False

    def grammar(self, lark: Lark, arguments: list[Record]) -> str:
        rules = LiteralRules(lark, self)
        variants = [rules.members(one, self.assign, True) for one in arguments]
        return f"{either(variants)} {quote(self.closer)}"

    def escaped(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to give the template, so that what it writes means what they do."""
        if not (mark := self.unescaped_quote):
            return arguments
        return {
            key: re.sub(rf"[\\{mark}]", r"\\\g<0>", value) if isinstance(value, str) else value
            for key, value in arguments.items()
        }


class LiteralRules(ValueRules):
    def __init__(self, lark: Lark, notation: LiteralArguments) -> None:
        super().__init__(lark)
        self._notation = notation
        self._comma = quote(notation.comma)

    def shape(self, shape: Shape) -> str:
        lark, fence = self.lark, self._notation.fence
        match shape:
            case Constant(str(text)) if fence:
                return f"{lark.markup(fence)} {lark.text_then(text, fence)}"
            case Constant(str(text)):
                return either([quote(repr(text)), quote(quoted(text))])
            case Constant(value):
                return either(list(map(quote, spellings(value))))
            case Numeric():
                return number_grammar(lark, shape)
            case String() if fence:
                return f"{lark.markup(fence)} {lark.text_through(fence, shape)}"
            case String():
                return python_string_grammar(lark, shape)
            case Array():
                return f'"[" {self.items(shape, self._comma)} "]"'
        return f'"{{" {self.members(shape, self._notation.colon, bool(fence))} "}}"'

    def members(self, record: Record, colon: str, has_bare_keys: bool) -> str:
        def member(key: str | String, value: Value) -> str:
            return f"{self._key(key, colon, has_bare_keys)} {self.value(value)}"

        separators = Separators("", self._comma)
        return members_grammar(self.lark, record, member, separators, self._notation.is_sorted)

    def _key(self, key: str | String, colon: str, is_bare: bool) -> str:
        if isinstance(key, str):
            if is_bare and re.fullmatch(_PLAIN_KEY, key):
                return quote(key + colon)
            return f"{self.shape(Constant(key))} {quote(colon)}"
        limits = self.lark.limits(key)
        bare = [self.lark.terminal(" & ".join([f"/{_PLAIN_KEY}/", *limits]))] if is_bare else []
        may_need_quotes = key.patterns or not is_bare
        return f"{either([*bare, self.shape(key)] if may_need_quotes else bare)} {quote(colon)}"
