"""Finds out what a template can express, by rendering small conversations with it."""

import re
from dataclasses import dataclass, replace
from typing import Any

from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.derive.style import ToolSupport, derived_style
from caravan.chat.formats.derive.turns import (
    ANSWER,
    DESCRIPTION_OF_TOOL,
    KEY,
    QUESTION,
    RESULT,
    SAMPLE_TOOLS,
    THOUGHT,
    TOOL,
    VALUE,
    Turns,
    model_message,
    results_of,
)
from caravan.chat.output.layout import AnswerTags, ThinkTags
from caravan.chat.prompt.template import Template
from caravan.chat.request import ChatError, Message

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Capabilities:
    template: Template
    format: ToolFormat
    tags: ThinkTags | None
    answer: AnswerTags
    first_system: bool  # it shows a system message that opens the conversation
    system_after_result: bool  # it still does when a tool's result comes last
    later_system: bool  # it shows a later one, where it stands
    alternates: bool  # it refuses two user messages in a row
    several_calls: bool  # it shows more than one call in a message
    needs_reasoning: bool  # it refuses an earlier answer that has not even an empty one
    efforts: dict[str, str]  # for each reasoning effort that it refuses, the nearest that it takes

    def after_prompt(self, prompt: str) -> "Capabilities":
        """A template may open thinking with a tag of its own for each effort: `<think_fast>`."""
        if self.tags is None or not self.tags.close.startswith("</"):
            return self
        stem = re.escape(self.tags.close[2:-1])
        if not (found := re.search(rf"<({stem}\w*)>\s*$", prompt[-100:])):
            return self
        return replace(self, tags=replace(self.tags, open=f"<{found[1]}>", close=f"</{found[1]}>"))


def probe(template: Template) -> Capabilities:
    system, later = _says("system", "probe_system"), _says("system", "probe_later")
    user, again = _says("user", QUESTION), _says("user", "probe_again")
    answer = _says("assistant", ANSWER)
    first_system = "probe_system" in _render(template, [system, user])
    opening = [system, user] if first_system else [user]
    middle = _render(template, [*opening, answer, later, again])
    positions = [middle.find(m["content"]) for m in (*opening, answer, later, again)]
    several = _render(template, [user, *_calls(2)], tools=SAMPLE_TOOLS)
    shows = ToolSupport(
        tools=DESCRIPTION_OF_TOOL in _render(template, [user], tools=SAMPLE_TOOLS),
        results=RESULT in _render(template, [user, *_calls(1)], tools=SAMPLE_TOOLS),
        several_calls=f"{VALUE}_0" in several and f"{VALUE}_1" in several,
    )
    form, tags, answer_tags = derived_style(_turns(template, shows), template.source, shows)
    if form.shows_calls and not _shows_content_with_calls(template, user):
        form = replace(form, calls_exclude_content=True)
    return Capabilities(
        template,
        form,
        tags,
        answer_tags,
        first_system,
        system_after_result="probe_system"
        in _render(template, [system, user, *_calls(1)], tools=SAMPLE_TOOLS),
        later_system=first_system and -1 not in positions and positions == sorted(positions),
        alternates=not _render(template, [user, again]),
        several_calls=shows.several_calls,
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


def _turns(template: Template, shows: ToolSupport) -> Turns:
    """Turns with tools, and with every switch for thinking turned on."""
    variables: dict[str, Any] = {"enable_thinking": True, "thinking": True}
    variables |= {"tools": SAMPLE_TOOLS} if shows.tools else {}
    if _render(template, [_says("user", QUESTION)], reasoning_effort="high", **variables):
        variables["reasoning_effort"] = "high"  # without which some templates show no thinking
    return Turns(
        lambda messages, prompts: _render(
            template, messages, add_generation_prompt=prompts, **variables
        )
    )


def _shows_content_with_calls(template: Template, user: Message) -> bool:
    """A template may refuse such a message, drop its calls, or show its text after the result."""
    text = _render(template, [user, *_calls(1, ANSWER, THOUGHT)], tools=SAMPLE_TOOLS)
    return VALUE in text and ANSWER not in text.partition(RESULT)[2]


def _says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calls(count: int, content: str = "", thought: str = "") -> list[Message]:
    calls = [(TOOL, {KEY: f"{VALUE}_{index}"}) for index in range(count)]
    message = model_message(calls, content, thought)
    return [message, *results_of(message)]


def _render(template: Template, messages: list[Message], **variables: Any) -> str:
    try:
        return template.render({"messages": messages, "add_generation_prompt": True, **variables})
    except ChatError:
        return ""
