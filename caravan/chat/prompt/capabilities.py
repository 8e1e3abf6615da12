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
from caravan.chat.formats.harmony import HARMONY
from caravan.chat.output.layout import AnswerTags, ThinkTags
from caravan.chat.prompt.call_text import CallText, render_with_text_inserted
from caravan.chat.prompt.template import Template
from caravan.chat.request import ChatError, Message, Tool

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
    call_text: CallText  # how the text of a message with calls is shown
    shows_history: bool  # it shows earlier questions and answers, and the last question
    needs_question: bool  # it refuses or loses what follows the system message, but for a user's
    empty_answer: bool  # it takes an earlier answer that has no text
    lone_result: bool  # it shows a tool's result that follows no call
    root_schemas: bool  # it shows parameters that are behind a union or a reference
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
    template = _with_needed_parts(template)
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
    # Some templates refuse an earlier answer without this key.
    bare, thought = answer | {"content": ""}, {"reasoning_content": ""}
    history = _render(template, [user, answer | thought, again])
    lone = _calls(1)[1] | {"name": ""}
    cut_histories = ([user, lone], [lone, answer | thought, again])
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
        needs_reasoning=not _render(template, [user, answer, again]) and bool(history),
        call_text=_call_text(template, form, answer_tags) if form.shows_calls else "shown",
        shows_history=all(message["content"] in history for message in (user, answer, again)),
        needs_question=first_system and _needs_question(template, form),
        empty_answer=bool(_render(template, [user, bare | thought, again])),
        lone_result=all(RESULT in _render(template, m, tools=SAMPLE_TOOLS) for m in cut_histories),
        root_schemas=KEY in _render(template, [user], tools=[_in_union(SAMPLE_TOOLS[0])]),
        efforts=_efforts(template, user),
    )


def _with_needed_parts(template: Template) -> Template:
    """A template for images may loop over a message's parts, and find no text in a string."""
    user, (call, result) = _says("user", QUESTION), _calls(1)
    system, answer = _says("system", "probe_system"), model_message((), ANSWER)
    for message, messages in (
        (user, [user]),
        (system, [system, user]),
        (answer, [user, answer, user]),
        (result, [user, call, result]),
    ):
        in_parts = template.with_parts(message["role"])
        tools = {"tools": SAMPLE_TOOLS} if message is result else {}
        text = message["content"]
        if text not in _render(template, messages, **tools):
            template = in_parts if text in _render(in_parts, messages, **tools) else template
    return template


def _needs_question(template: Template, form: ToolFormat) -> bool:
    system = _says("system", "probe_system")
    alone = _render(template, [system], tools=SAMPLE_TOOLS)
    if not alone or (form.shows_tools and DESCRIPTION_OF_TOOL not in alone):
        return True
    called = _render(template, [system, *_calls(1)], tools=SAMPLE_TOOLS)
    return form.shows_calls and VALUE not in called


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


def _call_text(template: Template, form: ToolFormat, answer: AnswerTags) -> CallText:
    """A template may refuse text beside calls, drop one of them, or show it after the result."""

    def render(messages: list[Message]) -> str:
        return _render(template, messages, tools=SAMPLE_TOOLS)

    user = _says("user", QUESTION)
    messages = [user, *_calls(1, ANSWER, THOUGHT)]
    text = render(messages)
    if VALUE in text and ANSWER in text.partition(RESULT)[0]:
        return "shown"
    if (openers := form.syntax.openers) and not answer.header:
        text = render_with_text_inserted(render, messages, openers)
        # The mark in the call's name must have come through the template as it was.
        if ANSWER in text.partition(QUESTION)[2]:
            return "inserted"
    # Harmony defines such text as thinking. Elsewhere that serves only if later turns keep it.
    later = [user, *_calls(1, "", THOUGHT), model_message((), ANSWER), user]
    return "thinking" if form.name == HARMONY.name or THOUGHT in render(later) else "apart"


def _in_union(tool: Tool) -> Tool:
    parameters = {"type": "object", "anyOf": [tool["function"]["parameters"]]}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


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
