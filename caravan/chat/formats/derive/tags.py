"""Finds the tags around a model's thinking and around its answer."""

from dataclasses import replace

from caravan.chat.formats.derive.turns import (
    ANSWER,
    KEY,
    THOUGHT,
    TOOL,
    VALUE,
    Turns,
    model_message,
    without_turn_end,
)
from caravan.chat.formats.patterns import MARKER
from caravan.chat.output.layout import AnswerTags, ThinkTags

_CALLS = [(TOOL, {KEY: VALUE})]


def derived_think_tags(turns: Turns) -> ThinkTags | None:
    """Some templates show thinking only before an answer, and some only before a call."""
    for message in (model_message((), ANSWER, THOUGHT), model_message(_CALLS, "", THOUGHT)):
        before, found, after = turns.history(message).partition(THOUGHT)
        if not found or not (close := MARKER.match(after.lstrip())):
            continue
        if not (opening := _opening(before, turns.prompt, close[0])):
            continue
        gap = after.partition(close[0])[2].partition(ANSWER)[0] if ANSWER in after else ""
        lead = opening.removesuffix(opening.lstrip())
        closes_only = turns.history(model_message((), ANSWER)).startswith(turns.prompt + close[0])
        is_open = turns.prompt.rstrip().endswith(opening.strip())
        return ThinkTags(opening.strip(), close[0], gap, lead, closes_only and not is_open)
    return None


def _opening(before: str, prompt: str, close: str) -> str:
    """What opens the thinking, given the text before it and the prompt for a reply."""
    if before.startswith(prompt) and before.removeprefix(prompt).strip():
        return before.removeprefix(prompt)
    if prompt.startswith(before) and (rest := prompt.removeprefix(before).strip()):
        return "" if close in rest else rest
    *_, last = None, *MARKER.finditer(before)
    return last[0] if last and not before[last.end() :].strip() else ""


def without_empty_thinking(text: str, tags: ThinkTags | None) -> str:
    """The rest of a turn that has no thought, though it may begin with the tags for one."""
    if tags is None:
        return text
    rest = text.lstrip().removeprefix(tags.open).lstrip()
    return rest.removeprefix(tags.close) if rest.startswith(tags.close) else text


def derived_answer_tags(turns: Turns, tags: ThinkTags | None) -> AnswerTags | None:
    message = model_message((), ANSWER)
    before, found, after = turns.written(message).partition(ANSWER)
    header = without_empty_thinking(before, tags)
    if not found or not header.strip() or (tags and header.strip() == tags.open):
        return None
    unused = without_empty_thinking(turns.unused_prompt(message), tags).strip()
    if unused and not (tags and unused == tags.open):
        return None  # the template begins earlier answers differently, in words not the model's
    footer = without_turn_end(after, turns, "")
    restart = tags.gap.removesuffix(header).strip() if tags else ""
    return AnswerTags(header, footer, ends=tuple(MARKER.findall(footer)), restart=restart)


def in_one_turn(
    turns: Turns, tags: ThinkTags | None, answer: AnswerTags, call_start: str
) -> tuple[ThinkTags | None, AnswerTags]:
    """The tags of an answer that has a header, completed by how it joins thinking and calls."""
    if tags:
        tags = replace(tags, gap=tags.gap.removesuffix(answer.header))
    before, found, after = turns.written(model_message(_CALLS, ANSWER)).partition(ANSWER)
    headers = [without_empty_thinking(before, tags)] if found else []
    if found and TOOL in after:
        bridge = after.partition(TOOL)[0]
        bridge = bridge[: bridge.rfind(call_start)] if call_start in bridge else answer.footer
    else:
        # Where thinking and an answer are separate messages, they end alike.
        bridge = answer.footer or (tags.close + answer.restart if tags and answer.restart else "")
    first = MARKER.match(bridge)
    return tags, replace(
        answer,
        bridge=bridge,
        other_headers=tuple(one for one in headers if one.strip() and one != answer.header),
        ends=tuple(dict.fromkeys([*answer.ends, *([first[0]] if first else [])])),
    )
