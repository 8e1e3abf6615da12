"""gpt-oss: a reply is a series of messages, each with a header that says what it is.

<|channel|>analysis<|message|>thinking<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}
<|start|>assistant<|channel|>final<|message|>content
"""

import re

from caravan.chat.formats.common import ToolFormat, Tools
from caravan.chat.formats.json_calls import (
    read_arguments,
)
from caravan.chat.grammar.lark import Lark, either
from caravan.chat.output.layout import Layout
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading, discard

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([\w.:/-]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


def _read_reply(layout: Layout, reader: Reader, reply: ReplyBuilder) -> Reading[None]:
    answer_ends = () if layout.constrained else _ENDS
    if layout.start == "thinking":
        yield from reader.until(_ENDS, reply.reasoning)
    elif layout.start == "answering":
        yield from reader.until(answer_ends, reply.content)
    while True:
        parts: list[str] = []
        is_whole = yield from reader.until(("<|message|>",), parts.append)
        header = "".join(parts)
        recipient = _RECIPIENT.search(header)
        if not is_whole:
            # Either a header that was cut short, or an answer that the model gave none.
            reply.content("" if recipient or "<|" in header else header)
            return
        if recipient and reply.tools and (recipient[1] or recipient[2] in reply.tools):
            reply.call(recipient[2])
            yield from read_arguments(reader, reply.arguments)
            yield from reader.until(_ENDS, discard)
        elif recipient or _ANALYSIS.search(header):
            yield from reader.until(_ENDS, reply.reasoning)
        else:
            yield from reader.until(answer_ends, reply.content)


def _grammar(lark: Lark, tools: Tools, parallel: bool) -> str:
    """A call ends the model's turn, so there is only ever one."""
    calls = []
    for name, schema in tools.items():
        headers = [
            lark.markup(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"),
            lark.markup(f" to=functions.{name}<|channel|>commentary json<|message|>"),
        ]
        calls.append(f"{either(headers)} {lark.json(schema)}")
    return either(calls)


HARMONY = ToolFormat(
    "harmony",
    r"to=functions\.probe_tool ?<\|channel\|>commentary",
    None,
    _grammar,
    markers="<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
    answer_header="<|channel|>final<|message|>",
    read=_read_reply,
    calls_exclude_content=True,
)
