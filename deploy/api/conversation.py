"""What the three chat APIs share: a conversation in, reasoning, text and calls out."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from caravan.cluster.text.replies import CallArguments, CallStart, Content, Delta, Reasoning
from caravan.deploy.api import limits
from caravan.deploy.api.errors import ApiError, Json, unsupported
from caravan.deploy.api.prompts import refuse_huge
from caravan.deploy.api.served import ServedModel
from caravan.deploy.chat.model import ChatRequest, PreparedChat

SomeMessages = Meta(min_length=1, max_length=limits.MESSAGES)
SomeTools = Meta(max_length=limits.TOOLS)
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Claude Code begins its system prompt with this line, and changes it with every request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


def flatten(content: str | list[Part] | None, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(_text_of(part, f"{field}[{i}]") for i, part in enumerate(content))


def _text_of(part: Part, field: str) -> str:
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


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {
        "name": name,
        "description": description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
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
    model: ServedModel, request: ChatRequest, context_tokens: int, field: str
) -> PreparedChat:
    assert model.chat is not None
    text = "".join(message["content"] or "" for message in request.messages)
    refuse_huge(model.vocabulary, text, context_tokens, field)
    return model.chat.prepare(request)


@dataclass
class Call:
    name: str
    arguments: str = ""


@dataclass
class Turn:
    """A whole reply, sorted by kind."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)

    @classmethod
    def of(cls, deltas: list[Delta]) -> "Turn":
        calls = {d.index: Call(d.name) for d in deltas if isinstance(d, CallStart)}
        for delta in deltas:
            if isinstance(delta, CallArguments):
                calls[delta.index].arguments += delta.text
        return cls(
            "".join(d.text for d in deltas if isinstance(d, Reasoning)),
            "".join(d.text for d in deltas if isinstance(d, Content)),
            list(calls.values()),
        )
