"""What the chat APIs share: a conversation in, reasoning, text and calls out."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from caravan.chat.files import without_files
from caravan.chat.formats.registry import without_thinking
from caravan.chat.request import ChatError, ChatRequest, PreparedChat
from caravan.server import limits
from caravan.server.dialects.parts import FileFinder, Part, flatten
from caravan.server.errors import ApiError, Json, TooLongError
from caravan.server.generation.lengths import refuse_huge
from caravan.server.generation.prompts import check_countable
from caravan.server.models import ServedModel

SomeMessages = Meta(min_length=1, max_length=limits.MESSAGES)
SomeTools = Meta(max_length=limits.TOOLS)
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Budget = Annotated[int, Meta(ge=-1, lt=2**63 - 1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Claude Code begins its system prompt with this line, and changes it with every request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# Below these, rendering is quick. Some templates take time in the square of the messages.
_ALWAYS_RENDERED_CHARS = 500_000
_ALWAYS_RENDERED_MESSAGES = 500
_MAYBE_SHOWN = ("reasoning_content", "name", "tool_call_id")


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


def text_message(role: str, text: str | None) -> Json:
    if role not in ("system", "developer"):
        return {"role": role, "content": text}
    return {"role": "system", "content": _BILLING_LINE.sub("", text or "")}


def tool_result(
    call_id: str | None, content: str | list[Part] | Json | None, field: str, files: FileFinder
) -> Json:
    if isinstance(content, dict):
        raise ApiError("must be text or a list of parts", field)
    return {"role": "tool", "content": flatten(content, field, files), "tool_call_id": call_id}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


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


def thinking_budget(*spellings: int | None, max_tokens: int | None) -> int | None:
    """A budget costs a grammar, so one that `max_tokens` enforces already is left out.

    Claude Code asks for one token less than `max_tokens`, and the opening tag takes that one.
    """
    budget = next((tokens for tokens in spellings if tokens is not None), None)
    if budget is None or budget < 0 or (max_tokens is not None and 0 <= max_tokens <= budget + 1):
        return None
    return budget


def prepare(
    model: ServedModel,
    request: ChatRequest,
    context_tokens: int | None,
    field: str,
    most_tokens: int | None = None,
) -> PreparedChat:
    """Without `context_tokens` the prompt is only for counting, and may be of any length."""
    assert model.chat is not None
    limit = context_tokens if most_tokens is None else most_tokens

    def check(text: str) -> None:
        if limit is None:
            check_countable(len(text), field)
        else:
            refuse_huge(model.vocabulary, text, limit, field)

    def check_length(tokens: int) -> None:
        if limit is not None and tokens > limit:
            raise TooLongError(tokens, limit, field)

    if limit is not None and not request.add_generation_prompt:
        raise ApiError(
            "must be true unless a final assistant message is continued", "add_generation_prompt"
        )
    if (request.thinking_budget_tokens or 0) >= (context_tokens or 0):
        request = replace(request, thinking_budget_tokens=None)  # no reply is that long
    if model.system_prompt and request.messages[0]["role"] != "system":
        system = {"role": "system", "content": model.system_prompt}
        request = replace(request, messages=[system, *request.messages])
    shown = _always_shown(request)
    if len(shown) > _ALWAYS_RENDERED_CHARS or len(request.messages) > _ALWAYS_RENDERED_MESSAGES:
        check(shown)
    # A template may drop these, earlier reasoning above all, so only its output tells what fits.
    check_countable(sum(len(m.get(k) or "") for m in request.messages for k in _MAYBE_SHOWN), field)
    check_countable(len(msgspec.json.encode(request.template_kwargs)), "chat_template_kwargs")
    try:
        return model.chat.prepare(request, check, check_length)
    except ChatError as error:
        raise ApiError(str(error), field if error.field == "messages" else error.field) from None


def counted(model: ServedModel, request: ChatRequest, field: str) -> Json:
    tokens = len(prepare(model, request, None, field).prompt)
    return {"object": "response.input_tokens", "input_tokens": tokens}


def shown_text(message: Json) -> str:
    """What every template shows of a message."""
    content = without_files(message["content"] or "")
    calls = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    return (without_thinking(content) if message["role"] == "assistant" else content) + "".join(
        calls
    )


def _always_shown(request: ChatRequest) -> str:
    texts = list(map(shown_text, request.messages))
    if request.tools and request.tool_choice != "none":
        tools = msgspec.json.encode(request.tools).decode()
        if len(tools) > _ALWAYS_RENDERED_CHARS:  # a template may write fewer more tightly than JSON
            texts.append(tools)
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
