"""Arguments as XML all the way down, as MiniMax M3 writes them.

    <days><item>1</item><item>2</item></days><place><open>true</open></place>

Only the schema tells a number from a string, or an empty list from an empty string.
"""

from dataclasses import dataclass
from typing import Any

from caravan.chat.formats.arguments.notation import escaping, recorded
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
from caravan.chat.grammar.values import (
    Schema,
    alternatives,
    as_json,
    item_schemas,
    narrowed,
    property_schemas,
    quoted,
)
from caravan.chat.output.reader import Reader, Reading, Sink, discard

_ITEM = "item"
_EMPTY_VALUES = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass(frozen=True)
class NestedArguments:
    """They include the marker before the call's own closing tag."""

    markup: str  # the marker that stands before every tag

    @property
    def start(self) -> str:
        return f"{self.markup}<"

    def read(
        self, reader: Reader, sink: Sink, schema: Schema, ends: tuple[str, ...]
    ) -> Reading[None]:
        closing = f"{self.start}/"
        sink("{")
        stack = [_Open("}", alternatives(schema, schema))]
        while tag := (yield from reader.take_after_blanks(closing, self.start)):
            outer = stack[-1]
            if tag == closing and len(stack) == 1:
                reader.unread("</")
                sink("}")
                return
            parts: list[str] = []
            if not (yield from reader.until((">",), parts.append)):
                return
            if tag == closing:
                sink(stack.pop().closer)
                continue
            key, separator = "".join(parts), ", " if outer.length else ""
            if outer.closer == "]":
                inner = item_schemas(outer.length, outer.schemas, schema)
                sink(separator)
            else:
                inner = property_schemas(key, outer.schemas, schema)
                sink(f"{separator}{quoted(key)}: ")
            outer.length += 1
            types = {one.get("type") for one in inner}
            following = yield from reader.sees(closing, f"{self.start}{_ITEM}>", self.start)
            value: list[str] = []
            if following not in ("", closing):
                is_list = following != self.start and ("array" in types or "object" not in types)
                sink("[" if is_list else "{")
                stack.append(_Open("]" if is_list else "}", inner))
            elif (yield from _read_scalar(reader, recorded(sink, value), types, closing)):
                yield from reader.until((">",), discard)
                outer.schemas = narrowed(outer.schemas, key, "".join(value), schema)

    def grammar(self, lark: Lark, arguments: list[Record]) -> str:
        return either(list(map(_NestedRules(lark, self.markup).shape, arguments)))


@dataclass
class _Open:
    """An array or an object that is being read."""

    closer: str
    schemas: list[Schema]
    length: int = 0


def _read_scalar(reader: Reader, sink: Sink, types: set[Any], closing: str) -> Reading[str]:
    if types == {"string"}:
        sink('"')
        end = yield from reader.until((closing,), escaping(sink))
        sink('"' if end else "")
        return end
    parts: list[str] = []
    end = yield from reader.until((closing,), parts.append)
    if text := "".join(parts):
        sink(as_json(text, types))
    else:
        sink(next((empty for kind, empty in _EMPTY_VALUES.items() if kind in types), '""'))
    return end


class _NestedRules(ValueRules):
    """Each value includes the marker that follows it, because that is what ends a string."""

    def __init__(self, lark: Lark, marker: str) -> None:
        super().__init__(lark)
        self._marker = marker
        self._alone = lark.exactly(marker)

    def shape(self, shape: Shape) -> str:
        match shape:
            case Constant(value):
                texts = [value] if isinstance(value, str) else spellings(value)
                return either([self.lark.text_then(text, self._marker) for text in texts])
            case String():
                return self.lark.text_through(self._marker, shape)
            case Numeric():
                inside = number_grammar(self.lark, shape)
            case Array():
                inside = self.items(shape, "", lambda item: self._element(_ITEM, item))
            case Record():
                inside = members_grammar(self.lark, shape, self._element, Separators("", ""))
        return f"{inside} {self._alone}"

    def _element(self, key: str | String, value: Value) -> str:
        if isinstance(key, str):
            opening, closing = quote(f"<{key}>"), quote(f"</{key}>")
        else:
            name = " & ".join([r"/[^<>\/\n][^<>\n]*/", *self.lark.limits(key)])
            opening, closing = self.lark.terminal(f'"<" ({name}) ">"'), r"/<\/[^<>\n]+>/"
        return f"{self._alone} {opening} {self.value(value)} {closing}"
