"""Reads Gemma's calls: `<|tool_call>call:f{key:<|"|>text<|"|>,list:[1,2]}<tool_call|>`."""

import re

from caravan.chat.grammar.values import as_json, quoted
from caravan.chat.output.layout import NAME, CallSyntax
from caravan.chat.output.parser import Reply
from caravan.chat.output.reader import Reader, Reading, Sink

QUOTE = '<|"|>'

_CLOSERS = {"{": "}", "[": "]"}
_SEPARATORS = re.compile(r"[\s,]*")
_BARE_KEY = re.compile(r"[^:,}\]<]*")
_BARE_VALUE = re.compile(r"[^,}\]<]*")


def _read_call(reader: Reader, reply: Reply, opener: str) -> Reading[bool]:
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


GEMMA = CallSyntax(("<|tool_call>",), _read_call)
