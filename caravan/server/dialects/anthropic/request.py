"""From a Messages request to a job."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from caravan.chat.request import ChatRequest, Named, ToolChoice
from caravan.server.dialects import conversation
from caravan.server.dialects.conversation import Effort, Name, Thinking
from caravan.server.dialects.fields import GenerationBody, Stops
from caravan.server.dialects.parts import FileFinder, Part, flatten, joined, required, text_of_part
from caravan.server.dialects.structured_output import ONLY_ELSEWHERE, Format
from caravan.server.errors import ApiError, Json, unsupported
from caravan.server.generation.job import Job
from caravan.server.models import ServedModel

# Anthropic's own servers would run these, so no client waits for their calls.
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_")
_HOSTED_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_use")


class ContentBlock(Part):
    id: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Part] | Json | None = None
    is_error: bool | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class AnthropicTool(Struct):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None


class CountTokensBody(GenerationBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.refused | {
        **ONLY_ELSEWHERE,
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }

    messages: Annotated[list[AnthropicMessage], conversation.SomeMessages]
    system: str | list[Part] | None = None
    tools: Annotated[list[AnthropicTool], conversation.SomeTools] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None
    chat_template_kwargs: Json | None = None


class MessagesBody(CountTokensBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = CountTokensBody.refused | {
        "compaction": (),
        "resumption": ({"type": "disabled"},),
    }

    max_tokens: Annotated[int, Meta(ge=0)]
    stop_sequences: Stops | None = None


def plan(body: MessagesBody, model: ServedModel, context_tokens: int) -> Job:
    asked = body.thinking.budget_tokens if body.thinking else None
    budget = conversation.thinking_budget(asked, max_tokens=body.max_tokens)
    request = replace(_chat_request(body, model), thinking_budget_tokens=budget)
    chat = conversation.prepare(model, request, context_tokens, "messages")
    settings = body.settings(model, body.stop_sequences)
    return Job(model, settings, [chat.prompt], "messages", body.max_tokens, chat=chat)


def count_tokens(body: CountTokensBody, model: ServedModel) -> Json:
    chat = conversation.prepare(model, _chat_request(body, model), None, "messages")
    return {"input_tokens": len(chat.prompt)}


def read_messages(body: CountTokensBody, files: FileFinder) -> list[Json]:
    system = conversation.text_message("system", flatten(body.system, "system"))
    system["content"] = system["content"].lstrip("\n")
    messages = [system] if system["content"] else []
    for i, message in enumerate(body.messages):
        _add_message(messages, message, f"messages[{i}].content", files)
    if not messages:
        raise ApiError("must not be empty", "messages")
    return messages


def _chat_request(body: CountTokensBody, model: ServedModel) -> ChatRequest:
    messages = read_messages(body, FileFinder(model))
    config = body.output_config or OutputConfig()
    if config.format and body.output_format:
        raise ApiError("cannot be combined with output_config.format", "output_format")
    answer = config.format or body.output_format
    answer_field = "output_config.format" if config.format else "output_format"
    kwargs = conversation.thinking_kwargs(config.effort, body.thinking)
    last = messages[-1]
    return ChatRequest(
        messages=messages,
        files=body.attachments,
        tools=_tools(body.tools or []),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not (body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        template_kwargs=kwargs | (body.chat_template_kwargs or {}),
        continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        constraint=answer.constraint(answer_field) if answer else None,
    )


def _add_message(
    messages: list[Json], message: AnthropicMessage, field: str, files: FileFinder
) -> None:
    content, texts = message.content, []
    blocks = [ContentBlock("text", content)] if isinstance(content, str) else content
    for i, block in enumerate(blocks):
        place = f"{field}[{i}]"
        if block.type in _HOSTED_BLOCKS or block.type.endswith("_tool_result"):
            continue
        if message.role == "assistant":
            conversation.add_assistant(messages, *_assistant_part(block, place))
        elif block.type == "tool_result":
            messages.append(_result(block, f"{place}.content", files))
        else:
            texts.append(text_of_part(block, place, files))
    if texts:
        messages.append(conversation.text_message(message.role, joined(texts)))


def _assistant_part(block: ContentBlock, field: str) -> tuple[str, str | Json]:
    if block.is_thinking:
        return "reasoning_content", block.thought(field)
    if block.type != "tool_use":
        return "content", text_of_part(block, field)
    name = required(block.name, f"{field}.name")
    return "tool_calls", conversation.tool_call(block.id or "", name, block.input or {})


def _result(block: ContentBlock, field: str, files: FileFinder) -> Json:
    result = conversation.tool_result(block.tool_use_id, block.content, field, files)
    return result | {"content": f"Error: {result['content']}"} if block.is_error else result


def _tools(tools: list[AnthropicTool]) -> list[Json]:
    functions = []
    for i, tool in enumerate(tools):
        if tool.type and tool.type.startswith(_HOSTED_TOOLS):
            continue
        if tool.type not in (None, "custom"):  # only Claude knows their schemas
            raise unsupported(f"tools[{i}].type", f"the tool {tool.type!r}")
        name = required(tool.name, f"tools[{i}].name")
        functions.append(
            conversation.function_tool(name, tool.description, tool.input_schema, tool.strict)
        )
    return functions


def _tool_choice(choice: AnthropicToolChoice | None) -> ToolChoice:
    if choice is None:
        return "auto"
    if choice.type == "tool":
        return Named(choice.name or "")
    return "required" if choice.type == "any" else choice.type
