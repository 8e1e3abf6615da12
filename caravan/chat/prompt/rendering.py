"""Renders a fitted conversation, and finds whether the reply begins in thinking or an answer."""

from typing import Any

from caravan.chat.output.layout import Start
from caravan.chat.prompt.call_text import render_with_text_inserted
from caravan.chat.prompt.capabilities import Capabilities
from caravan.chat.prompt.tools import with_listed_properties
from caravan.chat.request import ChatError, Message
from caravan.chat.tokenizer import CURSOR

RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
)


def render_prompt(
    messages: list[Message], variables: dict[str, Any], capabilities: Capabilities, continues: bool
) -> tuple[str, Start]:
    if continues:
        return _continue(messages, variables, capabilities)
    variables = {"add_generation_prompt": True, **variables}
    text = _render(messages, variables, capabilities)
    capabilities = capabilities.after_prompt(text)
    start, tags = _start(text.rstrip(), capabilities), capabilities.tags
    may_think = {**capabilities.template.variables, **variables}.get("enable_thinking")
    if tags and start == "thinking" and may_think is False:
        # The template ignores the switch and opens thinking anyway, so it is closed here.
        text += tags.close + (tags.gap if tags.gap.strip() else "")
        return text, "answering" if _ends_with_header(text, capabilities) else "thought"
    return text, start


def _render(messages: list[Message], variables: dict[str, Any], capabilities: Capabilities) -> str:
    if "tools" in variables and not capabilities.root_schemas:
        variables = variables | {"tools": list(map(with_listed_properties, variables["tools"]))}

    def render(messages: list[Message]) -> str:
        return capabilities.template.render({**variables, "messages": messages})

    if capabilities.call_text == "inserted":
        return render_with_text_inserted(render, messages, capabilities.format.syntax.openers)
    return render(messages)


def _ends_with_header(prompt: str, capabilities: Capabilities) -> bool:
    return bool(header := capabilities.answer.header) and prompt.endswith(header)


def _start(prompt: str, capabilities: Capabilities) -> Start:
    tags, answer = capabilities.tags, capabilities.answer
    if _ends_with_header(prompt, capabilities):
        return "answering"
    if tags and prompt.endswith(tags.open):
        return "thinking"
    # A tag that ends every message ends the user's too, and says nothing about thinking.
    if tags and prompt.endswith(tags.close) and tags.close not in answer.ends:
        return "thought"
    return "may_think"


def _continue(
    messages: list[Message], variables: dict[str, Any], capabilities: Capabilities
) -> tuple[str, Start]:
    *earlier, last = messages
    content, tags = last["content"], capabilities.tags
    thought = None if content else last.get("reasoning_content")
    if tags and content.startswith(tags.open) and tags.close not in content:
        thought = content.removeprefix(tags.open)
    if earlier and (thought is not None or not content):
        # Templates close any thinking that they render, so an unfinished one is written here.
        if thought is None or tags is None:
            return render_prompt(earlier, variables, capabilities, continues=False)
        text = _render(earlier, variables | {"add_generation_prompt": True}, capabilities)
        is_open = _start(text.rstrip(), capabilities.after_prompt(text)) == "thinking"
        return text + ("" if is_open else tags.lead + tags.open) + thought, "thinking"
    # The cursor also keeps the template from trimming blanks at the end of the message.
    messages = [*earlier, last | {"content": content + CURSOR}]
    text = _render(messages, variables | {"add_generation_prompt": False}, capabilities)
    if CURSOR not in text:
        raise ChatError("the model's chat template leaves out the message to continue", "messages")
    return text.partition(CURSOR)[0], "answering"
