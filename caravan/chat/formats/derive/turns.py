"""Renders sample turns of the model, whose every word can be found again in the text."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from caravan.chat.formats.patterns import TAG
from caravan.chat.request import Message

QUESTION, THOUGHT, ANSWER, RESULT = "probe_user", "probe_thought", "probe_answer", "probe_result"
TOOL, KEY, VALUE = "probe_tool", "probe_key", "probe_value"
OTHER_TOOL, OTHER_KEY = "probe_second_tool", "probe_second_key"
CALL_ID = "probeid0"  # with an index, it is the nine letters and digits that Mistral demands
DESCRIPTION_OF_TOOL = "probe_description"

SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": DESCRIPTION_OF_TOOL,
            "parameters": {
                "type": "object",
                "properties": {KEY: {"type": "string", "description": "A key."}},
                "required": [KEY],
            },
        },
    }
    for name in (TOOL, OTHER_TOOL)
]

Call = tuple[str, dict[str, Any]]
_UNIT = re.compile(rf"{TAG}|«\w+»|\w+|.", re.DOTALL)


def model_message(calls: Sequence[Call] = (), content: str = "", thought: str = "") -> Message:
    """Templates differ in which key they read the thinking from, and some demand one."""
    message: Message = {"role": "assistant", "content": content, "reasoning_content": thought}
    if thought:
        message |= {"reasoning": thought, "thinking": thought}
    if calls:
        message["tool_calls"] = [
            {"id": f"{CALL_ID}{i}", "type": "function", "function": {"name": n, "arguments": a}}
            for i, (n, a) in enumerate(calls)
        ]
    return message


def results_of(message: Message) -> list[Message]:
    return [
        {"role": "tool", "content": RESULT, "tool_call_id": c["id"], "name": c["function"]["name"]}
        for c in message["tool_calls"]
    ]


class Turns:
    """`render` gets messages and whether to add the prompt for a reply. A refusal is empty."""

    def __init__(self, render: Callable[[list[Message], bool], str]) -> None:
        self._render = render
        self.prompt = self._after_question([], True)
        self._postscript = ""
        closing, answered = self._after_question([], False), self.history(model_message((), ANSWER))
        ends_alike = answered.endswith(closing) and not answered.startswith(closing)
        if ends_alike and (question_end := re.match(TAG, closing)):
            # Command R+ closes every conversation with instructions, which no earlier turn follows.
            self._postscript = closing.removeprefix(question_end[0])
            self.prompt = question_end[0] + self.prompt.removeprefix(closing)

    def history(self, message: Message) -> str:
        """All that follows the user's question when this message answers it."""
        return self._after_question([message], False).removesuffix(self._postscript)

    def written(self, message: Message) -> str:
        """The part of that which the prompt leaves to the model."""
        text = self.history(message)
        return text.removeprefix(common_start(self.prompt, text))

    def with_results(self, message: Message) -> str:
        """Its history once its calls are answered, when some templates first show their ids."""
        return self._after_question([message, *results_of(message)], False)

    def unused_prompt(self, message: Message) -> str:
        """The end of the prompt for a reply that this message does not begin with."""
        return self.prompt.removeprefix(common_start(self.prompt, self.history(message)))

    def after_answer(self) -> str:
        """The first tag between an answer and the user's next message."""
        messages = [model_message((), ANSWER), {"role": "user", "content": "probe_again"}]
        found = re.search(TAG, self._after_question(messages, True).partition(ANSWER)[2])
        return found[0] if found else ""

    def _after_question(self, messages: list[Message], prompts: bool) -> str:
        text = self._render([{"role": "user", "content": QUESTION}, *messages], prompts)
        return text.rpartition(QUESTION)[2] if QUESTION in text else ""


def without_turn_end(ending: str, turns: Turns, plain_ending: str) -> str:
    """The end of a turn without the token that stops the model, which no parser ever sees.

    `plain_ending` follows an answer that has no tags of its own, and is otherwise empty.
    """
    if turns.prompt and ending.endswith(turns.prompt):  # some templates always prompt for a reply
        return ending.removesuffix(turns.prompt).rstrip()
    if (words := plain_ending.split()) and words[0] in ending:
        return ending.partition(words[0])[0].rstrip()
    return re.sub(rf"{TAG}\s*$", "", ending).rstrip()


def common_start(first: str, second: str) -> str:
    """It never ends inside a tag or a word."""
    return "".join(_common(_UNIT.findall(first), _UNIT.findall(second)))


def common_end(first: str, second: str) -> str:
    """It never begins inside a tag or a word."""
    return "".join(_common(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [unit for unit, _ in pairs]
