"""Llama 3: `{"name": "f", "parameters": {...}}`. Only the name tells it from an answer in JSON."""

from caravan.chat.formats.common import ToolFormat, Tools, series
from caravan.chat.formats.json_calls import call_object, read_call_objects
from caravan.chat.grammar.lark import Lark
from caravan.chat.output.layout import CallSyntax
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading


def _grammar(lark: Lark, tools: Tools, parallel: bool) -> str:
    return series(lark, call_object(lark, tools, "parameters") + ' "}"', "; ", parallel)


def _read_call(reader: Reader, reply: ReplyBuilder, opener: str) -> Reading[bool]:
    return (yield from read_call_objects(reader, reply, known_only=True))


LLAMA3 = ToolFormat(
    "llama3",
    r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe_tool", "parameters": ',
    CallSyntax(("<|python_tag|>",), _read_call, bare=True),
    _grammar,
    markers="<|python_tag|>",
)
