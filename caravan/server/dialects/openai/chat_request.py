"""From a request for a chat completion to a job."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from caravan.chat.request import ChatRequest, Named
from caravan.server import limits
from caravan.server.dialects import conversation
from caravan.server.dialects.conversation import Budget, Effort, Name, Thinking
from caravan.server.dialects.fields import Amount, TopLogprobs
from caravan.server.dialects.history import prepare_fitted
from caravan.server.dialects.openai.common import OpenAIBody
from caravan.server.dialects.parts import FileFinder, Part, flatten, thought_and_text
from caravan.server.errors import ApiError, Json
from caravan.server.generation.job import Job
from caravan.server.models import ServedModel


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: Function
    type: Literal["function"] | None = None

    def as_function(self) -> Json:
        own = self.function
        return conversation.function_tool(own.name, own.description, own.parameters, own.strict)


class CalledFunction(Struct):
    name: Name
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    images: list[Any] | None = None  # as Ollama's clients send them
    audio: None = None
    function_call: None = None


class ChatBody(OpenAIBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        **OpenAIBody.refused,
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": ([], ["text"]),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Annotated[list[ChatMessage], conversation.SomeMessages]
    max_completion_tokens: Amount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    tools: Annotated[list[ChatTool], conversation.SomeTools] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    reasoning_budget_message: Annotated[str, Meta(max_length=limits.BUDGET_MESSAGE_CHARS)] = ""
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    explain: bool = False

    @property
    def reply_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


def plan(body: ChatBody, model: ServedModel, context_tokens: int) -> Job:
    request, limit = chat_request(body, model), body.reply_tokens
    chat, truncation = prepare_fitted(
        model, request, context_tokens, "messages", limit, body.truncate_prompt_tokens
    )
    job = Job(model, body.settings(model), [chat.prompt], "messages", limit, body.n, chat=chat)
    job.logprobs = body.top_logprobs or (0 if body.logprobs else None)
    job.prediction = body.predicted_tokens(model, context_tokens)
    job.truncation, job.reports_prefill = truncation, body.stream and body.return_progress
    return job


def count_tokens(body: ChatBody, model: ServedModel) -> Json:
    return conversation.counted(model, chat_request(body, model), "messages")


def chat_request(body: ChatBody, model: ServedModel) -> ChatRequest:
    choice, continues = body.tool_choice, _continues(body)
    kwargs = conversation.thinking_kwargs(body.reasoning_effort, body.thinking)
    in_thinking = body.thinking.budget_tokens if body.thinking else None
    budgets = body.reasoning_budget_tokens, body.thinking_budget_tokens, in_thinking
    return ChatRequest(
        messages=read_messages(body, FileFinder(model)),
        files=body.attachments,
        tools=[tool.as_function() for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else Named(choice.function.name),
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=kwargs | body.chat_template_kwargs,
        continue_final_message=continues,
        add_generation_prompt=continues or body.add_generation_prompt is not False,
        constraint=body.constraint(),
        thinking_budget_tokens=conversation.thinking_budget(*budgets, max_tokens=body.reply_tokens),
        thinking_budget_message=body.reasoning_budget_message,
    )


def read_messages(body: ChatBody, files: FileFinder) -> list[Json]:
    return [_message(message, f"messages[{i}]", files) for i, message in enumerate(body.messages)]


def _continues(body: ChatBody) -> bool:
    """As in llama-server, a final assistant message is continued unless the request says not to."""
    continues, last = body.continue_final_message, body.messages[-1]
    if continues is None:
        unfinished = last.role == "assistant" and bool(last.content) and not last.tool_calls
        continues = unfinished and not body.add_generation_prompt
    if body.add_generation_prompt and continues:
        raise ApiError(
            "must be false when a final assistant message is continued", "add_generation_prompt"
        )
    return continues


def _message(message: ChatMessage, field: str, files: FileFinder) -> Json:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise ApiError("this field is required", f"{field}.content")
    content = message.content, f"{field}.content", files
    if message.role == "assistant":
        thought, text = thought_and_text(*content)
    else:
        thought, text = "", flatten(*content)
    text = files.with_images(text, message.images, f"{field}.images")
    result = conversation.text_message(message.role, text)
    if message.tool_calls:
        result["tool_calls"] = [
            conversation.tool_call(call.id or "", call.function.name, call.function.arguments or {})
            for call in message.tool_calls
        ]
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning or thought,
    }
    return result | {name: value for name, value in optional.items() if value}
