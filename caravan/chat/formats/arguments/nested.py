"""Arguments as XML all the way down, as MiniMax M3 writes them.

    <days><item>1</item><item>2</item></days><place><open>true</open></place>

Only the schema tells a number from a string, or an empty list from an empty string.
"""

from dataclasses import dataclass
from typing import Any

from caravan.chat.formats.arguments.notation import Separators, items_grammar, members_grammar
from caravan.chat.formats.arguments.value_rules import ValueRules, json_value_grammar, spellings
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.values import (
    Schema,
    alternatives,
    as_json,
    object_variants,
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
        stack = [("}", alternatives(schema, schema))]  # each open value's closer and schemas
        separator = ""
        while tag := (yield from reader.take_after_blanks(closing, self.start)):
            closer, outer = stack[-1]
            if tag == closing and len(stack) == 1:
                reader.unread("</")
                sink("}")
                return
            parts: list[str] = []
            if not (yield from reader.until((">",), parts.append)):
                return
            if tag == closing:
                sink(stack.pop()[0])
                separator = ", "
                continue
            if closer == "]":
                inner = [one for s in outer for one in _item_schemas(s, schema)] or [{}]
                sink(separator)
            else:
                inner = property_schemas("".join(parts), outer, schema)
                sink(f"{separator}{quoted(''.join(parts))}: ")
            types = {one.get("type") for one in inner}
            following = yield from reader.sees(closing, f"{self.start}{_ITEM}>", self.start)
            if following not in ("", closing):
                is_list = following != self.start and ("array" in types or "object" not in types)
                sink("[" if is_list else "{")
                stack.append(("]" if is_list else "}", inner))
                separator = ""
            elif (yield from _read_scalar(reader, sink, types, closing)):
                yield from reader.until((">",), discard)
                separator = ", "

    def grammar(self, lark: Lark, root: Schema) -> str:
        rules = _NestedRules(lark, root, self.markup)
        return either([rules.plain(one) for one in object_variants(root)])


def _item_schemas(schema: Schema, root: Schema) -> list[Schema]:
    return alternatives(schema.get("items"), root) if schema.get("type") == "array" else []


def _read_scalar(reader: Reader, sink: Sink, types: set[Any], closing: str) -> Reading[str]:
    if types == {"string"}:
        sink('"')
        end = yield from reader.until((closing,), lambda text: sink(quoted(text)[1:-1]))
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

    def __init__(self, lark: Lark, root: Schema, marker: str) -> None:
        super().__init__(lark, root)
        self._marker = marker
        self._alone = lark.exactly(marker)

    def plain(self, schema: Schema) -> str:
        kind = schema["type"]
        if "const" in schema and kind not in ("array", "object"):
            texts = [schema["const"]] if kind == "string" else spellings(schema["const"])
            return either([self.lark.text_then(text, self._marker) for text in texts])
        if "const" in schema:
            schema = _spelled_out(schema["const"])
        if kind == "string":
            return self.lark.text_through(self._marker, schema)
        if kind == "array":
            inside = items_grammar(schema, lambda item: self._element(_ITEM, item), "")
        elif kind == "object":
            inside = self._members(schema)
        else:
            inside = json_value_grammar(self.lark, schema, self.root)
        return f"{inside} {self._alone}"

    def _members(self, schema: Schema) -> str:
        return members_grammar(self.lark, schema, self._element, Separators("", ""))

    def _element(self, key: str | None, schema: Any) -> str:
        opening, closing = r"/<[^<>\/\n]+>/", r"/<\/[^<>\n]+>/"
        if key is not None:
            opening, closing = quote(f"<{key}>"), quote(f"</{key}>")
        return f"{self._alone} {opening} {self.value(schema)} {closing}"


def _spelled_out(constant: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(constant, list):
        return {"prefixItems": [{"const": item} for item in constant]}
    listed = {key: {"const": value} for key, value in constant.items()}
    return {"properties": listed, "required": list(listed), "additionalProperties": False}
