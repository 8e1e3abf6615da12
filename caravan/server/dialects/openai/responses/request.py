"""From a Responses request to a job."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from caravan.chat.request import RAW_INPUT, ChatRequest, Named, ToolChoice
from caravan.server import limits
from caravan.server.dialects import conversation
from caravan.server.dialects.conversation import Effort, add_assistant
from caravan.server.dialects.fields import Amount, GenerationBody
from caravan.server.dialects.history import prepare_fitted
from caravan.server.dialects.openai.responses.tools import (
    Offered,
    ResponsesTool,
    by_flat_name,
    flat_name,
)
from caravan.server.dialects.parts import FileFinder, Part, flatten, required, thought_and_text
from caravan.server.dialects.structured_output import ONLY_ELSEWHERE, Format
from caravan.server.errors import ApiError, Json, unsupported
from caravan.server.generation.job import Job
from caravan.server.models import ServedModel

_PACKED = "caravan:"
# The items of OpenAI's built-in tools, and those that only list tools. Neither makes a message.
_SKIPPED_ENDINGS = ("_call", "_output", "_tools", "_approval_request", "_approval_response")


class Item(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | Json | None = None
    tools: list[ResponsesTool] | None = None

    @property
    def is_reference(self) -> bool:
        is_bare = self.type is None and self.role is None and self.id is not None
        return is_bare or self.type == "item_reference"

    @property
    def file_chars(self) -> int:
        lists = (parts for parts in (self.content, self.output) if isinstance(parts, list))
        return sum(len(part.file_text() or "") for parts in lists for part in parts)


class ChosenTool(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None


class TextOptions(Struct):
    format: Format | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.refused | {
        **ONLY_ELSEWHERE,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
    }
    synonyms: ClassVar[dict[str, str]] = dict.fromkeys(
        ("max_completion_tokens", "max_tokens", "n_predict"), "max_output_tokens"
    )

    input: str | Annotated[list[Item], Meta(max_length=limits.MESSAGES)] = ""
    instructions: str | None = None
    previous_response_id: Annotated[str, Meta(max_length=256)] | None = None
    store: bool = True
    max_output_tokens: Amount | None = None
    tools: Annotated[list[ResponsesTool], conversation.SomeTools] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: Json | None = None
    reasoning_budget_tokens: conversation.Budget | None = None
    thinking_budget_tokens: conversation.Budget | None = None
    timings_per_token: bool = False
    return_progress: bool = False

    def __post_init__(self) -> None:
        self.earlier: list[Item] = []  # those of `previous_response_id`, once they are recalled

    @property
    def truncates(self) -> bool:
        return self.truncation == "auto"

    @property
    def stored_file_chars(self) -> int:
        return sum(item.file_chars for item in self.earlier)

    def items(self) -> list[Item]:
        if not isinstance(self.input, str):
            return self.input
        return [Item(role="user", content=self.input)] if self.input else []

    def offered(self) -> dict[str, Offered]:
        """Codex lists its tools in an item of the input."""
        in_items = [tool for item in self.earlier + self.items() for tool in item.tools or ()]
        offered = by_flat_name([*(self.tools or ()), *in_items])
        if len(offered) > limits.TOOLS:
            raise ApiError(f"there are more than the limit of {limits.TOOLS}", "tools")
        return offered


def pack_reasoning(text: str) -> str:
    """Some clients send back only `encrypted_content`. Nothing here is secret from them."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def plan(body: ResponsesBody, model: ServedModel, context_tokens: int) -> Job:
    if "message.output_text.logprobs" in (body.include or ()):
        raise unsupported("include", "message.output_text.logprobs")
    request, limit = _chat_request(body, model), body.max_output_tokens
    most_tokens = -1 if body.truncates else None
    chat, truncation = prepare_fitted(model, request, context_tokens, "input", limit, most_tokens)
    job = Job(model, body.settings(model), [chat.prompt], "input", limit, chat=chat)
    job.truncation, job.reports_prefill = truncation, body.stream and body.return_progress
    return job


def count_tokens(body: ResponsesBody, model: ServedModel) -> Json:
    return conversation.counted(model, _chat_request(body, model), "input")


def _chat_request(body: ResponsesBody, model: ServedModel) -> ChatRequest:
    answer = body.text and body.text.format
    budgets = body.reasoning_budget_tokens, body.thinking_budget_tokens
    kwargs = conversation.thinking_kwargs(body.reasoning.effort if body.reasoning else None)
    tools = body.offered()
    return ChatRequest(
        messages=read_messages(body, FileFinder(model)),
        files=body.attachments,
        tools=[offered.as_function(name) for name, offered in tools.items()],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=kwargs | (body.chat_template_kwargs or {}),
        constraint=answer.constraint("text.format") if answer else None,
        thinking_budget_tokens=conversation.thinking_budget(
            *budgets, max_tokens=body.max_output_tokens
        ),
        input_constraints={
            name: constraint
            for name, offered in tools.items()
            if (constraint := offered.input_constraint(name))
        },
    )


def _tool_choice(choice: Literal["auto", "none", "required"] | ChosenTool) -> ToolChoice:
    return choice if isinstance(choice, str) else Named(flat_name(choice.namespace, choice.name))


def read_messages(body: ResponsesBody, files: FileFinder) -> list[Json]:
    messages: list[Json] = []
    for item in body.earlier:
        _add_item(messages, item, "previous_response_id", files)
    for i, item in enumerate(body.items()):
        _add_item(messages, item, f"input[{i}]", files)
    if not messages:
        raise ApiError("must not be empty", "input")
    if body.instructions:
        messages.insert(0, conversation.text_message("system", body.instructions))
    return messages


def _add_item(messages: list[Json], item: Item, field: str, files: FileFinder) -> None:
    match item.type or "message":
        case "message":
            if item.role is None or item.content is None:
                raise ApiError("a message needs a role and content", field)
            content = item.content, f"{field}.content", files
            if item.role == "assistant":
                thought, text = thought_and_text(*content)
                if thought:
                    add_assistant(messages, "reasoning_content", thought)
                add_assistant(messages, "content", text)
            else:
                messages.append(conversation.text_message(item.role, flatten(*content)))
        case "reasoning":
            if text := _reasoning(item, field):
                add_assistant(messages, "reasoning_content", text)
        case "function_call" | "custom_tool_call":
            custom = item.type == "custom_tool_call"
            arguments = {RAW_INPUT: item.input or ""} if custom else item.arguments or {}
            name = flat_name(item.namespace, required(item.name, f"{field}.name"))
            call = conversation.tool_call(item.call_id or "", name, arguments)
            add_assistant(messages, "tool_calls", call)
        case "function_call_output" | "custom_tool_call_output":
            place = f"{field}.output"
            messages.append(conversation.tool_result(item.call_id, item.output, place, files))
        case other if not other.endswith(_SKIPPED_ENDINGS):
            raise unsupported(f"{field}.type", f"an item of type {other!r}")


def _reasoning(item: Item, field: str) -> str:
    if item.content:
        return flatten(item.content, f"{field}.content")
    if item.encrypted_content and item.encrypted_content.startswith(_PACKED):
        try:
            return base64.b64decode(item.encrypted_content.removeprefix(_PACKED)).decode()
        except ValueError:
            raise ApiError("is damaged", f"{field}.encrypted_content") from None
    return flatten(item.summary, f"{field}.summary")
