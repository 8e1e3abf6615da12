"""The tool-call formats and thinking tags that we know, and how to recognise them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from caravan.chat.formats import call_grammars, gemma, json_calls, qwen_xml
from caravan.chat.formats.harmony import read_harmony
from caravan.chat.grammar.lark import Lark
from caravan.chat.output.layout import CallSyntax, Layout, ThinkTags, read_reply
from caravan.chat.output.parser import Reply
from caravan.chat.output.reader import Reader, Reading


@dataclass(frozen=True)
class Format:
    name: str
    signature: str  # a pattern for how its templates write the call `probe_tool(probe_key=...)`
    syntax: CallSyntax | None
    grammar: Callable[[Lark, call_grammars.Tools, bool], str]
    trigger: str = ""  # the text after which `grammar` applies
    lead: str = ""  # what a well-formed first call has before the trigger
    markers: str = ""  # its other tags, some of which may be control tokens
    answer_header: str = ""
    read: Callable[[Layout, Reader, Reply], Reading[None]] = read_reply
    is_native: bool = True  # the template shows tools and calls; otherwise we write them as text
    short_ids: bool = False  # the template demands call ids of nine letters and digits
    calls_exclude_content: bool = False  # its template can show only thinking before a call


_HERMES = Format(
    "hermes",
    r'<tool_call>\s*\{"name": "probe_tool", "arguments": \{"probe_key"',
    json_calls.HERMES,
    call_grammars.hermes,
    trigger="<tool_call>",
    markers="</tool_call>",
)
_MISTRAL = Format(
    "mistral",
    r"\[TOOL_CALLS\]probe_tool\[ARGS\]",
    json_calls.MISTRAL,
    call_grammars.mistral,
    trigger="[TOOL_CALLS]",
    markers="[CALL_ID] [ARGS]",
    short_ids=True,
)
_NATIVE_FORMATS = (
    _HERMES,
    Format(
        "qwen-xml",
        r"<tool_call>\s*<function=probe_tool>\s*<parameter=probe_key>",
        qwen_xml.QWEN_XML,
        call_grammars.qwen_xml,
        trigger="<function=",
        lead="<tool_call>\n",
        markers="</tool_call>",
    ),
    Format(
        "llama3",
        r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe_tool", "parameters": ',
        json_calls.LLAMA3,
        call_grammars.llama3,
        markers="<|python_tag|>",
    ),
    _MISTRAL,
    replace(
        _MISTRAL,
        signature=r"\[TOOL_CALLS\]probe_tool\[CALL_ID\]",
        grammar=partial(call_grammars.mistral, has_id=True),
    ),
    replace(
        _MISTRAL,
        signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe_tool"',
        grammar=call_grammars.mistral_list,
    ),
    Format(
        "harmony",
        r"to=functions\.probe_tool ?<\|channel\|>commentary",
        None,
        call_grammars.harmony,
        markers="<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        answer_header="<|channel|>final<|message|>",
        read=read_harmony,
        calls_exclude_content=True,
    ),
    Format(
        "gemma",
        r"<\|tool_call>call:probe_tool\{probe_key:",
        gemma.GEMMA,
        call_grammars.gemma,
        trigger="<|tool_call>",
        markers=f"<tool_call|> {gemma.QUOTE}",
        calls_exclude_content=True,
    ),
)
GENERIC = replace(_HERMES, name="generic", is_native=False)
UNRECOGNISED = replace(GENERIC, name="unrecognised")

_THINK_TAGS = (
    ThinkTags("<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant"),
    ThinkTags("<|channel>thought", "<channel|>"),
    ThinkTags("<think>", "</think>", gap="\n\n"),
    ThinkTags("<seed:think>", "</seed:think>"),
    ThinkTags("[THINK]", "[/THINK]"),
)


def native_format(rendered_call: str) -> Format | None:
    return next((one for one in _NATIVE_FORMATS if re.search(one.signature, rendered_call)), None)


def think_tags(template_source: str) -> ThinkTags | None:
    for tags in _THINK_TAGS:
        # Some templates name only the closing tag, to cut old thinking out.
        closes = "think" in tags.close and tags.close in template_source
        if closes or tags.open in template_source:
            return tags
    return None


def without_thinking(content: str) -> str:
    """What is left of an earlier answer in a template that cuts its thinking out."""
    for tags in _THINK_TAGS:
        content = content.rpartition(tags.close)[2]
    return content
