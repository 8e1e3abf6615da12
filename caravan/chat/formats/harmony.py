"""gpt-oss: a reply is a series of messages, each with a header that says what it is.

<|channel|>analysis<|message|>thinking<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}
<|start|>assistant<|channel|>final<|message|>content
"""

import re

from caravan.chat.formats.arguments.json_text import read_json_arguments
from caravan.chat.formats.call_grammar import CallsGrammar, Tools
from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.patterns import NAME_SLOT
from caravan.chat.formats.reply import Layout
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.grammar.lark import Lark, either
from caravan.chat.output.layout import AnswerTags, ThinkTags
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
            yield from read_json_arguments(reader, reply.arguments)
            yield from reader.until(_ENDS, discard)
        elif recipient or _ANALYSIS.search(header):
            yield from reader.until(_ENDS, reply.reasoning)
        else:
            yield from reader.until(answer_ends, reply.content)


def _grammar(lark: Lark, syntax: CallSyntax, tools: Tools, parallel: bool) -> CallsGrammar:
    """The recipient may come before the channel or after it."""
    calls = []
    for name, arguments in tools.items():
        heads = [one.head.replace(NAME_SLOT, name) for one in (syntax, *syntax.variants)]
        head = either(list(map(lark.markup, heads)))
        calls.append(f"{head} {syntax.arguments.grammar(lark, arguments)}")
    call = lark.rule(either(calls))
    more = f"({lark.markup(syntax.joint)} {call})*" if parallel and syntax.joint else ""
    return CallsGrammar("", f"{call} {more}")


HARMONY_THINKING = ThinkTags("<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant")
HARMONY_ANSWER = AnswerTags("<|channel|>final<|message|>", ends=("<|end|>",), restart="<|start|>")
HARMONY = ToolFormat(
    "harmony",
    CallSyntax(
        "<|channel|>commentary to=functions.«name» <|constrain|>json<|message|>",
        variants=(
            CallSyntax(" to=functions.«name»<|channel|>commentary json<|message|>"),
            CallSyntax(" to=functions.«name»<|channel|>commentary <|constrain|> json<|message|>"),
        ),
    ),
    read=_read_reply,
    grammar=_grammar,
)
