"""Gemma: `<|tool_call>call:f{key:<|"|>text<|"|>,list:[1,2]}<tool_call|>`."""

import json
import re
from typing import Any

from caravan.chat.formats.common import ToolFormat, Tools, object_variants, series
from caravan.chat.grammar.lark import Lark, bounds, either, quote
from caravan.chat.grammar.schemas import part_of
from caravan.chat.grammar.values import Schema, alternatives, as_json, properties, quoted
from caravan.chat.output.layout import NAME, CallSyntax
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading, Sink

QUOTE = '<|"|>'

_CLOSERS = {"{": "}", "[": "]"}
_SEPARATORS = re.compile(r"[\s,]*")
_BARE_KEY = re.compile(r"[^:,}\]<]*")
_PLAIN_KEY = r"[A-Za-z0-9_.$-]+"  # the grammar quotes any other
_BARE_VALUE = re.compile(r"[^,}\]<]*")


def _read_call(reader: Reader, reply: ReplyBuilder, opener: str) -> Reading[bool]:
    yield from reader.blanks()
    if not (yield from reader.take("call:")):
        return False
    name = yield from reader.span(NAME)
    if not name or not (yield from reader.take("{")):
        return False
    reply.call(name)
    yield from _read_object(reader, reply.arguments)
    yield from reader.blanks()
    yield from reader.take("<tool_call|>")
    return True


def _read_object(reader: Reader, sink: Sink) -> Reading[None]:
    """Rewrites an object, whose brace has been read, as JSON. No depth overflows the stack."""
    sink("{")
    closers = ["}"]
    is_first = True
    while closers:
        yield from reader.span(_SEPARATORS)
        if (yield from reader.take("}", "]")):
            sink(closers.pop())
            is_first = False
            continue
        if (yield from reader.take("<tool_call|>")):
            sink("".join(reversed(closers)))
            return
        if not (yield from reader.peek()):
            return
        sink("" if is_first else ", ")
        if closers[-1] == "}":
            if not (yield from _read_string(reader, sink)):
                sink(quoted((yield from reader.span(_BARE_KEY)).strip()))
            yield from reader.blanks()
            if not (yield from reader.take(":")):
                return
            sink(": ")
            yield from reader.blanks()
        bracket = yield from reader.take(*_CLOSERS)
        is_first = bool(bracket)
        if bracket:
            sink(bracket)
            closers.append(_CLOSERS[bracket])
        elif not (yield from _read_string(reader, sink)):
            if not (word := (yield from reader.span(_BARE_VALUE))):
                return
            sink(as_json(word.strip(), set()))


def _read_string(reader: Reader, sink: Sink) -> Reading[bool]:
    if (yield from reader.take(QUOTE)):
        sink('"')
        if (yield from reader.until((QUOTE,), lambda text: sink(quoted(text)[1:-1]))):
            sink('"')
        return True
    if (yield from reader.peek()) == '"':
        yield from reader.json_value(sink)
        return True
    return False


def _grammar(lark: Lark, tools: Tools, parallel: bool) -> str:
    calls = []
    for name, root in tools.items():
        values = _Values(lark, root)
        arguments = either([values.plain(variant) for variant in object_variants(root)])
        calls.append(f"{quote(f'call:{name}')} {arguments}")
    return series(lark, f"{either(calls)} {lark.markup('<tool_call|>')}", "<|tool_call>", parallel)


class _Values:
    """Gemma's notation is JSON with bare keys, and strings between quote tokens, unescaped."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._quote = lark.markup(QUOTE)
        self._rules: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._lark.new_name()  # named first: schemas may recurse
            options = [self.plain(one) for one in alternatives(schema, self._root)]
            self._lark.define(name, self._lark.rule(either(options)))
        return self._rules[key]

    def plain(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        match schema.get("type"):
            case None:
                return self.value(
                    {"type": ["string", "number", "boolean", "null", "array", "object"]}
                )
            case "string":
                return f"{self._quote} {self._lark.text_through(QUOTE, schema)}"
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
        return self._lark.json(part_of(self._root, schema))

    def _items(self, schema: Schema) -> str:
        if isinstance(fixed := schema.get("prefixItems"), list):
            return ' "," '.join(map(self.value, fixed))
        low, high = bounds(schema, "minItems", "maxItems")
        if high == 0:
            return ""
        item = self.value(schema.get("items", {}))
        more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
        return f"({item} {'' if high == 1 else more}){'' if low else '?'}"

    def _members(self, schema: Schema) -> str:
        listed = properties(schema)
        others = schema.get("additionalProperties", {})
        if not listed and others is not False:
            member = f"/{_PLAIN_KEY}:/ {self.value(others)}"
            return f'({member} ("," {member})*)?'
        # From the last key back: what may come here as the first member, and as a later one.
        first = later = '""'
        # Sorted, as the template shows keys to the model.
        for key in sorted(listed, key=str.lower, reverse=True):
            member = f"{self._key(key)} {self.value(listed[key][0])}"
            required = listed[key][1]
            first = self._lark.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return first

    def _key(self, key: str) -> str:
        return quote(f"{key}:") if re.fullmatch(_PLAIN_KEY, key) else f'{self._constant(key)} ":"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {self._lark.text_then(value, QUOTE)}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return quote(json.dumps(value))


GEMMA = ToolFormat(
    "gemma",
    r"<\|tool_call>call:probe_tool\{probe_key:",
    CallSyntax(("<|tool_call>",), _read_call),
    _grammar,
    trigger="<|tool_call>",
    markers=f"<tool_call|> {QUOTE}",
    calls_exclude_content=True,
)
