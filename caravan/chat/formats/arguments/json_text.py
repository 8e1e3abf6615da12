"""Arguments as a JSON object."""

import json
from dataclasses import dataclass

from caravan.chat.grammar.json_rules import JsonRules
from caravan.chat.grammar.lark import Lark
from caravan.chat.grammar.schema.shapes import Record, Value
from caravan.chat.grammar.values import Schema
from caravan.chat.output.reader import Reader, Reading, Sink


@dataclass(frozen=True)
class JsonArguments:
    comma: str = ", "
    colon: str = ": "
    is_ascii: bool = False  # the template writes every other character as an escape
    start = "{"
    markup = ""

    def read(
        self, reader: Reader, sink: Sink, schema: Schema, ends: tuple[str, ...]
    ) -> Reading[None]:
        return read_json_arguments(reader, sink)

    def grammar(self, lark: Lark, arguments: list[Record]) -> str:
        return JsonRules(lark, self.comma, self.colon, self.is_ascii).value(Value([*arguments]))


def read_json_arguments(reader: Reader, sink: Sink) -> Reading[None]:
    yield from reader.blanks()
    first = yield from reader.peek()
    if first == "{":
        yield from reader.json_value(sink)
    elif first:
        # Models that learned from OpenAI's replies put the object inside a string.
        sink((yield from read_json_string(reader)) or "{}")


def read_json_string(reader: Reader) -> Reading[str]:
    """Reads any JSON value. The result is empty unless that is a string."""
    parts: list[str] = []
    yield from reader.json_value(parts.append)
    text = "".join(parts)
    try:
        value: str = json.loads(text, strict=False) if text.startswith('"') else ""
    except ValueError:
        return ""
    return value.encode(errors="replace").decode()
