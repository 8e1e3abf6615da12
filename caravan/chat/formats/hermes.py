"""Hermes and Qwen: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from dataclasses import replace

from caravan.chat.formats.common import ToolFormat, Tools, series
from caravan.chat.formats.json_calls import call_object, read_call_object
from caravan.chat.grammar.lark import Lark
from caravan.chat.output.layout import CallSyntax
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading


def _grammar(lark: Lark, tools: Tools, parallel: bool) -> str:
    call = f'"\\n" {call_object(lark, tools, "arguments")} ' + lark.markup("}\n</tool_call>")
    return series(lark, call, "\n<tool_call>", parallel)


def _read_call(reader: Reader, reply: ReplyBuilder, opener: str) -> Reading[bool]:
    if not (yield from read_call_object(reader, reply)):
        return False
    yield from reader.blanks()
    yield from reader.take("}")  # one too many is a common slip
    yield from reader.blanks()
    yield from reader.take("</tool_call>")
    return True


HERMES = ToolFormat(
    "hermes",
    r'<tool_call>\s*\{"name": "probe_tool", "arguments": \{"probe_key"',
    CallSyntax(("<tool_call>",), _read_call),
    _grammar,
    trigger="<tool_call>",
    markers="</tool_call>",
)
# We teach it to models whose templates have no tools, or have them in a format that we do not know.
GENERIC = replace(HERMES, name="generic", is_native=False)
UNRECOGNISED = replace(GENERIC, name="unrecognised")
