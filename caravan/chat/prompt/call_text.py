"""Keeps what a model said before its calls, where the template shows the calls alone."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from caravan.chat.request import Message

# Where that text goes: the template shows it; it counts as thinking; we insert it before the calls
# in the rendered prompt, where the model wrote it; or it becomes a message of its own.
CallText = Literal["shown", "thinking", "inserted", "apart"]

# This lone surrogate, which valid text never holds, encloses a message's index in its call's name.
_MARK = "\udb74"
_MARKED_INDEX = re.compile(rf"{_MARK}(\d+){_MARK}")


def with_text_apart(messages: Sequence[Message]) -> list[Message]:
    result = []
    for message in messages:
        if _has_both(message):
            said = {key: value for key, value in message.items() if key != "tool_calls"}
            calls = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
            result += [said, calls]
        else:
            result.append(message)
    return result


def render_with_text_inserted(
    render: Callable[[list[Message]], str], messages: Sequence[Message], openers: Sequence[str]
) -> str:
    """`openers` are the tags with which a message's calls may begin."""
    texts, marked = {}, list(messages)
    for index, message in enumerate(messages):
        if _has_both(message):
            texts[index] = message["content"]
            first, *others = message["tool_calls"]
            name = f"{first['function']['name']}{_MARK}{index}{_MARK}"
            first = first | {"function": first["function"] | {"name": name}}
            marked[index] = message | {"content": "", "tool_calls": [first, *others]}
    parts = _MARKED_INDEX.split(render(marked))
    for place in range(1, len(parts), 2):
        # A template may repeat the name in the call's result.
        if text := texts.pop(int(parts[place]), None):
            before = parts[place - 1]
            start = max(0, *map(before.rfind, openers))
            gap = "\n" if before[:start].endswith("\n") and not text.endswith("\n") else ""
            parts[place - 1] = before[:start] + text + gap + before[start:]
    return "".join(parts[::2])


def _has_both(message: Message) -> bool:
    return bool(message["content"] and message.get("tool_calls"))
