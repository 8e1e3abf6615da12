"""Fits a conversation to what a template can express.

Each change depends only on a message and its neighbours, so that a conversation that grows keeps
the prefix of its prompt.
"""

import hashlib
import json
from collections.abc import Sequence
from itertools import filterfalse, takewhile
from typing import Any

from caravan.chat.formats.arguments.literals import LiteralArguments
from caravan.chat.prompt.call_text import with_text_apart
from caravan.chat.prompt.capabilities import Capabilities
from caravan.chat.prompt.tools import with_calls_as_text, with_results_as_text, with_tools_as_text
from caravan.chat.request import Message, Tool, is_system


def normalised(messages: Sequence[Message], capabilities: Capabilities) -> list[Message]:
    """Copies in the shape that templates read: no None, and arguments as objects."""
    result = []
    names: dict[str, str] = {}
    unanswered: list[str] = []  # the ids of the latest calls, for results that give none
    for given in messages:
        message = {"role": given["role"], "content": given.get("content") or ""}
        if given.get("name"):
            message["name"] = given["name"]
        if given["role"] == "assistant":
            if calls := [_call(call, capabilities) for call in given.get("tool_calls") or ()]:
                message["tool_calls"] = calls
                names.update((call["id"], call["function"]["name"]) for call in calls)
            unanswered = [call["id"] for call in reversed(calls)]
            _add_reasoning(message, given.get("reasoning_content") or "", capabilities)
        elif given["role"] == "tool":
            next_id = unanswered.pop() if unanswered else None
            call_id = _call_id(given.get("tool_call_id") or next_id, capabilities)
            message["tool_call_id"] = call_id
            message["name"] = names.get(call_id) or message.get("name", "")
        result.append(message)
    return result


def fitted(
    messages: list[Message], tools: Sequence[Tool], capabilities: Capabilities
) -> list[Message]:
    form = capabilities.format
    if not form.shows_calls:
        messages = with_calls_as_text(messages, form.syntax)
    elif not capabilities.several_calls:
        messages = _one_call_each(messages)
    if not (form.is_native and capabilities.lone_result):
        messages = with_results_as_text(messages, only_lone=form.shows_calls)
    if capabilities.call_text == "apart":
        messages = with_text_apart(messages)
    if not capabilities.empty_answer:  # a final one is about to be continued
        messages = [*filterfalse(_is_empty_answer, messages[:-1]), messages[-1]]
    if capabilities.needs_question:
        messages = _with_question(messages)
    if tools and not form.shows_tools:
        messages = with_tools_as_text(messages, tools, form.syntax)
    result = _in_turn(messages, capabilities, keep_first=capabilities.first_system)
    if form.is_native and not capabilities.system_after_result and result[-1]["role"] != "user":
        # Such a template writes the system message into a final user message, or nowhere.
        return _in_turn(messages, capabilities, keep_first=False)
    return result


def _in_turn(
    messages: list[Message], capabilities: Capabilities, keep_first: bool
) -> list[Message]:
    if not capabilities.later_system:
        messages = _fold_system(messages, keep_first)
    return _alternating(messages) if capabilities.alternates else messages


def _add_reasoning(message: Message, reasoning: str, capabilities: Capabilities) -> None:
    if "tool_calls" in message and capabilities.call_text == "thinking":
        reasoning = "\n\n".join(filter(None, [reasoning, message["content"]]))
        message["content"] = ""
    if reasoning or capabilities.needs_reasoning:
        # gpt-oss reads the second, and Solar the third.
        message.update(dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning))


def _call(call: dict[str, Any], capabilities: Capabilities) -> dict[str, Any]:
    arguments = text = call["function"].get("arguments") or {}
    if isinstance(text, str):
        try:
            arguments = json.loads(text)
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        # The model may have written it. A refusal would end the conversation for good.
        arguments = {"invalid_arguments": text}
    if isinstance(notation := capabilities.format.syntax.arguments, LiteralArguments):
        arguments = notation.escaped(arguments)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": _call_id(call.get("id"), capabilities), "type": "function", "function": function}


def _call_id(given: str | None, capabilities: Capabilities) -> str:
    given = given or ""
    if not capabilities.format.short_ids or (len(given) == 9 and given.isalnum()):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls as a series of single ones, each followed by its result."""
    result = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        answers: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            answers.setdefault(messages[at]["tool_call_id"], []).append(messages[at])
            at += 1
        for call in calls:
            result.append(message | {"tool_calls": [call]})
            if waiting := answers.get(call["id"]):
                result.append(waiting.pop(0))
            message = {"role": "assistant", "content": ""}
        result += [answer for waiting in answers.values() for answer in waiting]
    return result


def _fold_system(messages: list[Message], keep_first: bool) -> list[Message]:
    """Moves the text of system messages into the user's message or tool's result beside them.

    A user turn of their own would make thinking models drop the reasoning before it.
    """
    leading = list(takewhile(is_system, messages)) if keep_first else []
    groups = [leading] if leading else []
    for message in messages[len(leading) :]:
        last = groups[-1][-1] if groups and groups[-1] is not leading else {"role": "assistant"}
        if is_system(message):
            joins = last["role"] != "assistant"
        else:
            joins = is_system(last) and message["role"] != "assistant"
            joins = joins and all(map(is_system, groups[-1]))
        if joins:
            groups[-1].append(message)
        else:
            groups.append([message])
    folded = []
    for group in groups:
        alone = {"role": "system" if group is leading else "user"}
        folded.append(_joined(next((m for m in group if not is_system(m)), alone), group))
    return folded


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins messages that the template would refuse as being out of turn."""
    groups: list[list[Message]] = []
    for message in messages:
        role = message["role"]
        before = groups[-1][0]["role"] if groups else "system"
        if role == "assistant" and before == "system":
            groups.append([{"role": "user", "content": ""}])
        if role == "user" and before == "assistant" and "tool_calls" in groups[-1][-1]:
            # The user did not wait for the calls, whose turn only results can follow.
            groups += [[_empty_result(call)] for call in groups[-1][-1]["tool_calls"]]
            before = "tool"
        if (role, before) in (("user", "user"), ("user", "tool")) or (
            role == before == "assistant" and "tool_calls" not in groups[-1][-1]
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        _joined(group[0] if group[0]["role"] == "tool" else group[-1], group) for group in groups
    ]


def _empty_result(call: dict[str, Any]) -> Message:
    name = call["function"]["name"]
    return {"role": "tool", "content": "", "tool_call_id": call["id"], "name": name}


def _with_question(messages: list[Message]) -> list[Message]:
    """Adds an empty user message where none comes before a first call, or none comes at all."""
    leading = list(takewhile(is_system, messages))
    rest = messages[len(leading) :]
    if any(message["role"] == "user" for message in rest) and "tool_calls" not in rest[0]:
        return messages
    return [*leading, {"role": "user", "content": ""}, *rest]


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _joined(base: Message, group: list[Message]) -> Message:
    return base | {"content": "\n\n".join(m["content"] for m in group if m["content"])}
