"""What rendering cannot tell us: formats' names, their models' slips, and tags never rendered.

A template that matches nothing here has its format and tags derived from what it renders.
"""

import re
from dataclasses import replace

from caravan.chat.formats.arguments.literals import LiteralArguments
from caravan.chat.formats.arguments.nested import NestedArguments
from caravan.chat.formats.arguments.tagged import TaggedArguments
from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.harmony import HARMONY, HARMONY_THINKING
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.output.layout import AnswerTags, ThinkTags

_OBJECT_HEAD = '{"name": "«name»", "arguments": '

HERMES = ToolFormat(
    "hermes",
    CallSyntax(
        f"<tool_call>\n{_OBJECT_HEAD}",
        tail="}\n</tool_call>",
        joint="\n",
        triggers=("<tool_call>",),
    ),
)
# We teach it to models whose templates have no tools, or have them in a format that we cannot read.
GENERIC = replace(HERMES, name="generic", shows_tools=False, shows_calls=False)
UNRECOGNISED = replace(GENERIC, name="unrecognised")

_QWEN_CALL = CallSyntax(
    "<tool_call>\n<function=«name»>",
    TaggedArguments("<parameter=", ">\n", "\n</parameter>", first="\n", joint="\n"),
    tail="\n</function>\n</tool_call>",
    joint="\n",
    triggers=("<tool_call>", "<function="),
)
# Qwen3-Coder often leaves out the first tag.
_QWEN_SLIP = replace(_QWEN_CALL, head="<function=«name»>", known_only=True)
QWEN_XML = ToolFormat("qwen-xml", replace(_QWEN_CALL, variants=(_QWEN_SLIP,)))

_LLAMA_CALL = CallSyntax('{"name": "«name»", "parameters": ', tail="}", joint="; ", known_only=True)
_LLAMA_TAGGED = replace(_LLAMA_CALL, opening="<|python_tag|>", triggers=("<|python_tag|>",))
LLAMA3 = ToolFormat("llama3", replace(_LLAMA_CALL, variants=(_LLAMA_TAGGED,)))

_MISTRAL_CALL = CallSyntax("[TOOL_CALLS]«name»[ARGS]", joint="", triggers=("[TOOL_CALLS]",))
_MISTRAL_WITH_ID = replace(_MISTRAL_CALL, head="[TOOL_CALLS]«name»⟦[CALL_ID]«short_id»⟧[ARGS]")
_MISTRAL_LIST = replace(
    _MISTRAL_CALL,
    opening="[TOOL_CALLS]⟦ ⟧[",
    head=_OBJECT_HEAD,
    tail='⟦, "id": "«short_id»"⟧}',
    joint=", ",
    closing="]",
)
_MISTRAL_SLIP = replace(_MISTRAL_CALL, head="[TOOL_CALLS]«name»⟦[CALL_ID]«id»⟧")


def _mistral(syntax: CallSyntax) -> ToolFormat:
    variants = (_MISTRAL_WITH_ID, _MISTRAL_LIST, _MISTRAL_SLIP)
    return ToolFormat("mistral", replace(syntax, variants=variants), short_ids=True)


MISTRAL = _mistral(_MISTRAL_CALL)

GEMMA = ToolFormat(
    "gemma",
    CallSyntax(
        "<|tool_call>call:«name»{",
        LiteralArguments("}", ":", ":", ",", fence='<|"|>', is_sorted=True),
        tail="<tool_call|>",
        joint="",
        triggers=("<|tool_call>",),
    ),
)

_MINIMAX = "]<]minimax[>["
NESTED = ToolFormat(
    "nested",
    CallSyntax(
        f'{_MINIMAX}<invoke name="«name»">',
        NestedArguments(_MINIMAX),
        tail="</invoke>\n",
        opening=f"{_MINIMAX}<tool_call>\n",
        joint="",
        closing=f"{_MINIMAX}</tool_call>",
        triggers=(f"{_MINIMAX}<tool_call>",),
    ),
)

# Each format, by a pattern for how its templates write the call `probe_tool(probe_key=...)`.
_BY_RENDERED_CALL = {
    r'<tool_call>\s*\{"name": "probe_tool", "arguments": \{"probe_key"': HERMES,
    r"<tool_call>\s*<function=probe_tool>\s*<parameter=probe_key>": QWEN_XML,
    r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe_tool", "parameters": ': LLAMA3,
    r"\[TOOL_CALLS\]probe_tool\[ARGS\]": MISTRAL,
    r"\[TOOL_CALLS\]probe_tool\[CALL_ID\]": _mistral(_MISTRAL_WITH_ID),
    r'\[TOOL_CALLS\] ?\[\{"name": "probe_tool"': _mistral(_MISTRAL_LIST),
    r"to=functions\.probe_tool ?<\|channel\|>commentary": HARMONY,
    r"<\|tool_call>call:probe_tool\{probe_key:": GEMMA,
    re.escape(f'<invoke name="probe_tool">{_MINIMAX}<probe_key>'): NESTED,
}

# The rest are known by a phrase of the template's source, because it never renders them.
_LFM2_CALLS = CallSyntax(
    "«name»(",
    LiteralArguments(),
    opening="<|tool_call_start|>[",
    joint=", ",
    closing="]<|tool_call_end|>",
    triggers=("<|tool_call_start|>",),
)
_GRANITE_CALLS = CallSyntax(
    _OBJECT_HEAD,
    tail="}",
    opening="<|tool_call|>[",
    joint=", ",
    closing="]",
    triggers=("<|tool_call|>",),
)
_UNRENDERED_FORMATS = {
    '"List of tools: ': ToolFormat("python", _LFM2_CALLS, shows_calls=False),
    "<|tool_call|> followed by a JSON list": ToolFormat("json", _GRANITE_CALLS, shows_calls=False),
}
_THINK = ThinkTags("<think>", "</think>", gap="\n\n")
_SEED_THINK = ThinkTags("<seed:think>", "</seed:think>")
_THINK_TAGS = {
    HARMONY_THINKING.open: HARMONY_THINKING,
    "<|channel>thought": ThinkTags("<|channel>thought", "<channel|>"),
    "<think>": _THINK,
    "</think>": _THINK,  # some templates name only the closing tag, to cut old thinking out
    "<seed:think>": _SEED_THINK,
    "</seed:think>": _SEED_THINK,
    "[THINK]": ThinkTags("[THINK]", "[/THINK]"),
    "<|inner_prefix|>": ThinkTags("<|inner_prefix|>", "<|inner_suffix|>", ends_at_call=True),
    "[BEGIN FINAL RESPONSE]": ThinkTags(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", gap="\n"
    ),
    "<beginning_of_sentence>ai name=": _THINK,  # MiniMax M1
}
_ANSWER_TAGS = {
    "<response></response>": AnswerTags(other_headers=("<response>",), ends=("</response>",)),
    "[BEGIN FINAL RESPONSE]": AnswerTags(ends=("[END FINAL RESPONSE]",)),
}


def named_format(rendered_call: str) -> ToolFormat | None:
    return next(
        (f for sign, f in _BY_RENDERED_CALL.items() if re.search(sign, rendered_call)), None
    )


def unrendered_format(source: str) -> ToolFormat | None:
    return next((form for phrase, form in _UNRENDERED_FORMATS.items() if phrase in source), None)


def mentioned_think_tags(source: str) -> ThinkTags | None:
    return next((tags for phrase, tags in _THINK_TAGS.items() if phrase in source), None)


def mentioned_answer_tags(source: str) -> AnswerTags:
    return next((tags for phrase, tags in _ANSWER_TAGS.items() if phrase in source), AnswerTags())


def without_thinking(content: str) -> str:
    """What is left of an earlier answer in a template that cuts its thinking out."""
    for tags in _THINK_TAGS.values():
        content = content.rpartition(tags.close)[2]
    return content
