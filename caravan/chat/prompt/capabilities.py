"""Finds out what a template can express, by rendering small conversations with it."""

from dataclasses import dataclass
from typing import Any

from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.hermes import GENERIC, UNRECOGNISED
from caravan.chat.formats.registry import native_format, think_tags
from caravan.chat.output.layout import ThinkTags
from caravan.chat.prompt.template import Template
from caravan.chat.request import ChatError, Message

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe_tool",
            "description": "probe_description",
            "parameters": {
                "type": "object",
                "properties": {"probe_key": {"type": "string", "description": "A key."}},
                "required": ["probe_key"],
            },
        },
    }
]


@dataclass(frozen=True)
class Capabilities:
    template: Template
    format: ToolFormat
    tags: ThinkTags | None
    first_system: bool  # it shows a system message that opens the conversation
    system_after_result: bool  # it still does when a tool's result comes last
    later_system: bool  # it shows a later one, where it stands
    alternates: bool  # it refuses two user messages in a row
    several_calls: bool  # it shows more than one call in a message
    needs_reasoning: bool  # it refuses an earlier answer that has not even an empty one
    efforts: dict[str, str]  # for each reasoning effort that it refuses, the nearest that it takes


def probe(template: Template) -> Capabilities:
    system, later = _says("system", "probe_system"), _says("system", "probe_later")
    user, again = _says("user", "probe_user"), _says("user", "probe_again")
    answer = _says("assistant", "probe_answer")
    first_system = "probe_system" in _render(template, [system, user])
    opening = [system, user] if first_system else [user]
    middle = _render(template, [*opening, answer, later, again])
    positions = [middle.find(m["content"]) for m in (*opening, answer, later, again)]
    several = _render(template, [user, *_calls(2)], tools=_TOOLS)
    return Capabilities(
        template,
        _format(template, user),
        think_tags(template.source),
        first_system,
        system_after_result="probe_system"
        in _render(template, [system, user, *_calls(1)], tools=_TOOLS),
        later_system=first_system and -1 not in positions and positions == sorted(positions),
        alternates=not _render(template, [user, again]),
        several_calls="probe_value_0" in several and "probe_value_1" in several,
        needs_reasoning=not _render(template, [user, answer, again])
        and bool(_render(template, [user, answer | {"reasoning_content": ""}, again])),
        efforts=_efforts(template, user),
    )


def _efforts(template: Template, user: Message) -> dict[str, str]:
    """Agents send an effort unasked, from a longer scale than most templates have."""
    taken = [
        level
        for level, effort in enumerate(_EFFORTS)
        if _render(template, [user], reasoning_effort=effort, enable_thinking=True, thinking=True)
    ]
    return {
        effort: _EFFORTS[min(reversed(taken), key=lambda other: abs(other - level))]
        for level, effort in enumerate(_EFFORTS)
        if taken and level not in taken
    }


def _format(template: Template, user: Message) -> ToolFormat:
    text = _render(template, [user, *_calls(1)], tools=_TOOLS)
    shows_tools = "probe_description" in _render(template, [user], tools=_TOOLS)
    native = native_format(text)
    if native and shows_tools and "probe_result" in text:
        return native
    return UNRECOGNISED if shows_tools or "probe_value" in text else GENERIC


def _says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calls(count: int) -> list[Message]:
    calls, results = [], []
    for index in range(count):
        call_id = f"probeid0{index}"
        function = {"name": "probe_tool", "arguments": {"probe_key": f"probe_value_{index}"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(
            _says("tool", "probe_result") | {"tool_call_id": call_id, "name": "probe_tool"}
        )
    return [_says("assistant", "") | {"tool_calls": calls}, *results]


def _render(template: Template, messages: list[Message], **variables: Any) -> str:
    try:
        return template.render({"messages": messages, "add_generation_prompt": True, **variables})
    except ChatError:
        return ""
