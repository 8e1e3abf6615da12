"""Reads gpt-oss's replies: a series of messages, each with a header that says what it is.

<|channel|>analysis<|message|>thinking<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}
<|start|>assistant<|channel|>final<|message|>content
"""

import re

from caravan.chat.formats.json_calls import read_arguments
from caravan.chat.output.layout import Layout
from caravan.chat.output.parser import Reply
from caravan.chat.output.reader import Reader, Reading, discard

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([\w.:/-]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


def read_harmony(layout: Layout, reader: Reader, reply: Reply) -> Reading[None]:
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
