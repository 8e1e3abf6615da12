"""Mistral: `[TOOL_CALLS]f[ARGS]{...}`, or `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`."""

from dataclasses import replace
from functools import partial

from caravan.chat.formats.common import ToolFormat, Tools, series
from caravan.chat.formats.json_calls import call_object, read_arguments, read_call_objects
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.output.layout import NAME, CallSyntax
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading

_CALL_ID = "/[a-zA-Z0-9]{9}/"


def _list_grammar(lark: Lark, tools: Tools, parallel: bool) -> str:
    call_id = " ".join([quote(', "id": "'), _CALL_ID, quote('"')])
    call = f'{call_object(lark, tools, "arguments")} ({call_id})? "}}"'
    return f'" "? "[" {series(lark, call, ", ", parallel)} "]"'


def _grammar(lark: Lark, tools: Tools, parallel: bool, *, has_id: bool = False) -> str:
    call_id = f"({lark.markup('[CALL_ID]')} {_CALL_ID})?" if has_id else ""
    calls = [
        f"{quote(name)} {call_id} {lark.markup('[ARGS]')} {lark.json(schema)}"
        for name, schema in tools.items()
    ]
    return series(lark, either(calls), "[TOOL_CALLS]", parallel)


def _read_call(reader: Reader, reply: ReplyBuilder, opener: str) -> Reading[bool]:
    yield from reader.blanks()
    if (yield from reader.take("[")):
        called = yield from read_call_objects(reader, reply, known_only=False)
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


MISTRAL = ToolFormat(
    "mistral",
    r"\[TOOL_CALLS\]probe_tool\[ARGS\]",
    CallSyntax(("[TOOL_CALLS]",), _read_call),
    _grammar,
    trigger="[TOOL_CALLS]",
    markers="[CALL_ID] [ARGS]",
    short_ids=True,
)
MISTRAL_WITH_IDS = replace(
    MISTRAL,
    signature=r"\[TOOL_CALLS\]probe_tool\[CALL_ID\]",
    grammar=partial(_grammar, has_id=True),
)
MISTRAL_LIST = replace(
    MISTRAL, signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe_tool"', grammar=_list_grammar
)
