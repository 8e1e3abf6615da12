"""The parser and grammar of calls that are JSON objects, which several formats build on."""

import json
import re

from caravan.chat.formats.common import Tools
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.output.layout import NAME
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading, Sink, discard

_SEPARATORS = re.compile(r"[\s,;]*")


def read_arguments(reader: Reader, sink: Sink) -> Reading[None]:
    yield from reader.blanks()
    first = yield from reader.peek()
    if first == "{":
        yield from reader.json_value(sink)
    elif first:
        # Models that learned from OpenAI's replies put the object inside a string.
        sink((yield from _read_string(reader)) or "{}")


def read_call_objects(reader: Reader, reply: ReplyBuilder, known_only: bool) -> Reading[bool]:
    if not (yield from read_call_object(reader, reply, known_only)):
        return False
    while True:
        yield from reader.span(_SEPARATORS)
        reader.recorded()
        if not (yield from read_call_object(reader, reply, known_only)):
            reply.content(reader.recorded())
            return True


def read_call_object(
    reader: Reader, reply: ReplyBuilder, known_only: bool = False
) -> Reading[bool]:
    yield from reader.blanks()
    if not (yield from reader.take("{")):
        return False
    name = ""
    has_arguments = False
    early_arguments: list[str] = []  # those that come before the name
    while True:
        yield from reader.span(_SEPARATORS)
        if (yield from reader.peek()) != '"':
            break
        key = yield from _read_string(reader)
        yield from reader.blanks()
        yield from reader.take(":")
        yield from reader.blanks()
        if key == "name" and not name:
            name = yield from _read_string(reader)
            if not name or not NAME.fullmatch(name) or (known_only and name not in reply.tools):
                return False
            reply.call(name)
            reply.arguments("".join(early_arguments))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            yield from read_arguments(reader, reply.arguments if name else early_arguments.append)
        elif name or key in ("type", "id"):
            yield from reader.json_value(discard)
        else:
            return False
    if (yield from reader.take("}")) and name and not has_arguments:
        reply.arguments("{}")
    return bool(name)


def _read_string(reader: Reader) -> Reading[str]:
    """Reads any JSON value. The result is empty unless that is a string."""
    parts: list[str] = []
    yield from reader.json_value(parts.append)
    text = "".join(parts)
    try:
        value: str = json.loads(text, strict=False) if text.startswith('"') else ""
    except ValueError:
        return ""
    return value.encode(errors="replace").decode()


def call_object(lark: Lark, tools: Tools, arguments_key: str) -> str:
    """Up to the closing brace. The literals are JSON's own, so a JSON answer can compete."""
    key = " ".join(map(quote, [", ", f'"{arguments_key}"', ": "]))
    calls = [
        f"{quote(json.dumps(n, ensure_ascii=False))} {key} {lark.json(s)}" for n, s in tools.items()
    ]
    return " ".join([*map(quote, ["{", '"name"', ": "]), either(calls)])
