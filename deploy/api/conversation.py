"""What the three chat APIs share: a conversation in, reasoning, text and calls out."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from caravan.deploy.api import limits
from caravan.deploy.api.errors import ApiError, Json, unsupported
from caravan.deploy.api.prompts import check_countable, refuse_huge
from caravan.deploy.api.served import ServedModel
from caravan.deploy.chat.model import ChatError, ChatRequest, PreparedChat

SomeMessages = Meta(min_length=1, max_length=limits.MESSAGES)
SomeTools = Meta(max_length=limits.TOOLS)
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Claude Code begins its system prompt with this line, and changes it with every request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_ALWAYS_RENDERED_CHARS = 1_000_000
_MAYBE_SHOWN = ("reasoning_content", "name", "tool_call_id")


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


def flatten(content: str | list[Part] | None, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(text_of_part(part, f"{field}[{i}]") for i, part in enumerate(content))


def text_of_part(part: Part, field: str) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type not in _TEXT_PARTS:
        raise unsupported(field, f"content of type {part.type!r}")
    if part.text is None:
        raise ApiError("this field is required", f"{field}.text")
    return part.text


def text_message(role: str, text: str | None) -> Json:
    if role not in ("system", "developer"):
        return {"role": role, "content": text}
    return {"role": "system", "content": _BILLING_LINE.sub("", text or "")}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict,
    }
    return {"type": "function", "function": function}


def thinking_kwargs(effort: str | None, thinking: Thinking | None = None) -> dict[str, Any]:
    """Templates disagree on the name of the switch, and ignore the names they do not know."""
    kwargs: dict[str, Any] = {} if effort in (None, "none") else {"reasoning_effort": effort}
    if thinking or effort:
        enabled = thinking.type != "disabled" if thinking else effort != "none"
        kwargs |= {"enable_thinking": enabled, "thinking": enabled}
    return kwargs


def prepare(
    model: ServedModel, request: ChatRequest, context_tokens: int | None, field: str
) -> PreparedChat:
    """Without `context_tokens` the prompt is only for counting, and may be of any length."""
    assert model.chat is not None

    def check(text: str) -> None:
        if context_tokens is None:
            check_countable(len(text), field)
        else:
            refuse_huge(model.vocabulary, text, context_tokens, field)

    if len(shown := _always_shown(request)) > _ALWAYS_RENDERED_CHARS:
        check(shown)
    # A template may drop these, earlier reasoning above all, so only its output tells what fits.
    check_countable(sum(len(m.get(k) or "") for m in request.messages for k in _MAYBE_SHOWN), field)
    check_countable(len(msgspec.json.encode(request.template_kwargs)), "chat_template_kwargs")
    try:
        return model.chat.prepare(request, check)
    except ChatError as error:
        raise ApiError(str(error), field if error.field == "messages" else error.field) from None


def _always_shown(request: ChatRequest) -> str:
    texts = [message["content"] or "" for message in request.messages]
    if request.tools and request.tool_choice != "none":
        texts.append(msgspec.json.encode(request.tools).decode())
    for message in request.messages:
        texts += [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    return "".join(texts)


def add_assistant(messages: list[Json], key: str, value: str | Json) -> None:
    """Responses and Messages list a turn's thinking, text and calls apart; templates want one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    if isinstance(value, str):
        turn[key] = "\n".join(filter(None, [turn.get(key), value]))
    else:
        turn.setdefault(key, []).append(value)
