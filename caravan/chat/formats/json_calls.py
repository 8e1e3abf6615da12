"""Reads the calls whose arguments are JSON: Hermes, Llama 3 and Mistral."""

import json
import re

from caravan.chat.output.layout import NAME, CallSyntax
from caravan.chat.output.parser import Reply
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


def _read_hermes(reader: Reader, reply: Reply, opener: str) -> Reading[bool]:
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`"""
    if not (yield from _read_call_object(reader, reply)):
        return False
    yield from reader.blanks()
    yield from reader.take("}")  # one too many is a common slip
    yield from reader.blanks()
    yield from reader.take("</tool_call>")
    return True


def _read_llama3(reader: Reader, reply: Reply, opener: str) -> Reading[bool]:
    """`{"name": "f", "parameters": {...}}`. Only the name tells it from an answer in JSON."""
    return (yield from _read_call_objects(reader, reply, known_only=True))


def _read_mistral(reader: Reader, reply: Reply, opener: str) -> Reading[bool]:
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}]`, or `[TOOL_CALLS]f[ARGS]{...}`"""
    yield from reader.blanks()
    if (yield from reader.take("[")):
        called = yield from _read_call_objects(reader, reply, known_only=False)
        yield from reader.take("]")
        return called
    name = yield from reader.span(NAME)
    if (yield from reader.take("[CALL_ID]")):
        yield from reader.span(NAME)
    if not name or not ((yield from reader.take("[ARGS]")) or (yield from reader.peek()) == "{"):
        return False
    reply.call(name)
    yield from read_arguments(reader, reply.arguments)
    return True


def _read_call_objects(reader: Reader, reply: Reply, known_only: bool) -> Reading[bool]:
    if not (yield from _read_call_object(reader, reply, known_only)):
        return False
    while True:
        yield from reader.span(_SEPARATORS)
        reader.recorded()
        if not (yield from _read_call_object(reader, reply, known_only)):
            reply.content(reader.recorded())
            return True


def _read_call_object(reader: Reader, reply: Reply, known_only: bool = False) -> Reading[bool]:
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


HERMES = CallSyntax(("<tool_call>",), _read_hermes)
LLAMA3 = CallSyntax(("<|python_tag|>",), _read_llama3, bare=True)
MISTRAL = CallSyntax(("[TOOL_CALLS]",), _read_mistral)
