"""Renders a conversation up to where the model takes over, and says where that is."""

from typing import Any

from caravan.chat.output.layout import Start
from caravan.chat.prompt.capabilities import Capabilities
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
    text = capabilities.template.render(
        {**variables, "messages": messages, "add_generation_prompt": True}
    )
    if capabilities.tags is not None:
        if text.rstrip().endswith(capabilities.tags.open):
            return text, "thinking"
        if text.rstrip().endswith(capabilities.tags.close):
            return text, "thought"
    return text, "may_think"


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
        text, start = render_prompt(earlier, variables, capabilities, continues=False)
        if thought is None or tags is None:
            return text, start
        return text + ("" if start == "thinking" else tags.open) + thought, "thinking"
    # The cursor also keeps the template from trimming blanks at the end of the message.
    messages = [*earlier, last | {"content": content + CURSOR}]
    text = capabilities.template.render(
        {**variables, "messages": messages, "add_generation_prompt": False}
    )
    if CURSOR not in text:
        raise ChatError("the model's chat template leaves out the message to continue", "messages")
    return text.partition(CURSOR)[0], "answering"
