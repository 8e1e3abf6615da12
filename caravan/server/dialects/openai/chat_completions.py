"""/v1/chat/completions"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Struct, structs

from caravan.chat.output.parser import CallStart, Content, Delta, Reasoning
from caravan.chat.output.text import Utf8Decoder
from caravan.chat.request import ChatRequest, Named
from caravan.server.dialects import conversation
from caravan.server.dialects.blocks import blocks_of
from caravan.server.dialects.conversation import Effort, Name, Part, Thinking
from caravan.server.dialects.fields import Amount, TopLogprobs
from caravan.server.dialects.logprobs import chat_logprobs
from caravan.server.dialects.openai.common import OpenAIBody, OpenAIFormatter
from caravan.server.errors import ApiError, Json
from caravan.server.generation.choice import Choice, Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.job import Job
from caravan.server.generation.writers import new_id
from caravan.server.models import ServedModel


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: Function
    type: Literal["function"] | None = None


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
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    explain: bool = False


def plan(body: ChatBody, model: ServedModel, context_tokens: int) -> Job:
    choice = body.tool_choice
    kwargs = conversation.thinking_kwargs(body.reasoning_effort, body.thinking)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = ChatRequest(
        messages=[
            _message(m, f"messages[{i}]", model.image_note) for i, m in enumerate(body.messages)
        ],
        tools=[
            conversation.function_tool(f.name, f.description, f.parameters, f.strict)
            for f in (tool.function for tool in body.tools)
        ],
        tool_choice=choice if isinstance(choice, str) else Named(choice.function.name),
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=kwargs | body.chat_template_kwargs,
        continue_final_message=_continues(body),
        constraint=body.constraint(),
        thinking_budget_tokens=conversation.thinking_budget(body.thinking, limit),
    )
    chat = conversation.prepare(model, request, context_tokens, "messages")
    job = Job(model, body.settings(model), [chat.prompt], "messages", limit, body.n, chat=chat)
    job.logprobs = body.top_logprobs or (0 if body.logprobs else None)
    job.prediction = body.predicted_tokens(model, context_tokens)
    return job


def _continues(body: ChatBody) -> bool:
    """As in llama-server, a final assistant message is continued unless the request says not to."""
    continues, last = body.continue_final_message, body.messages[-1]
    if continues is None:
        unfinished = last.role == "assistant" and bool(last.content) and not last.tool_calls
        continues = unfinished and not body.add_generation_prompt
    if body.add_generation_prompt == continues:
        raise ApiError(
            "must be false when a final assistant message is continued, and true otherwise",
            "add_generation_prompt",
        )
    return continues


def _message(message: ChatMessage, field: str, image_note: str | None) -> Json:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise ApiError("this field is required", f"{field}.content")
    text = conversation.flatten(message.content, f"{field}.content", image_note)
    if message.images:
        note = conversation.in_place_of_image(f"{field}.images", image_note)
        text = f"{text}\n{note}"
    result = conversation.text_message(message.role, text)
    if message.tool_calls:
        result["tool_calls"] = [
            conversation.tool_call(call.id or "", call.function.name, call.function.arguments or {})
            for call in message.tool_calls
        ]
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return result | {name: value for name, value in optional.items() if value}


class _Explainer:
    """What `"explain": true` adds."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._decoders = [Utf8Decoder() for _ in generation.choices]
        self._told_placements = 0

    def origins(self, update: Update) -> list[Json]:
        """The tokens as generated, before stop strings and parsing.

        A character that spans tokens goes with the last of them.
        """
        choice, piece = update.choice, self._generation.job.model.piece
        decoder = self._decoders[choice.index]
        origins = choice.origins[len(choice.tokens) - len(update.tokens) :]
        return [
            {"text": decoder.feed(piece(token, special=True)), "origin": origin.name.lower()}
            for token, origin in zip(update.tokens, origins, strict=False)
        ]

    def new_placements(self) -> list[Json]:
        """Those since the last call, so that a stream tells of a failover when it happens."""
        placements = self._placements(self._told_placements)
        self._told_placements += len(placements)
        return placements

    def summary(self) -> Json:
        return {"placements": self._placements(), **self._generation.record.timings_ms()}

    def _placements(self, start: int = 0) -> list[Json]:
        placements = list(map(structs.asdict, self._generation.record.placements[start:]))
        for placement in placements:
            del placement["at_s"]
        return placements


class ChatFormatter(OpenAIFormatter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body)
        self._explainer = _Explainer(generation) if body.explain else None

    def extras(self) -> Json:
        return {"explanation": self._explainer.summary()} if self._explainer else {}

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": ""}
        return b"".join(self._delta(choice, role) for choice in self.generation.choices)

    def events(self, update: Update) -> bytes:
        choice, logprobs = update.choice, self._logprobs(update) if update.scored else None
        data = b""
        if self._explainer and update.tokens:
            fields = {"index": choice.index, "delta": {}, "logprobs": None, "finish_reason": None}
            if placements := self._explainer.new_placements():
                fields["placements"] = placements
            data = self.chunk(fields | {"origins": self._explainer.origins(update)})
        for delta in update.deltas:
            data += self._delta(choice, _delta_fields(delta), logprobs)
            logprobs = None
        if choice.finish or logprobs:
            data += self._delta(choice, {}, logprobs, _finish_reason(choice))
        return data

    def whole(self, updates: list[Update]) -> Json:
        return self.document(map(self._whole_choice, updates))

    def _whole_choice(self, update: Update) -> Json:
        blocks = blocks_of(update.deltas)
        content = "".join(block.text for block in blocks if block.kind == "text")
        message: Json = {"role": "assistant", "content": content}
        if reasoning := "".join(block.text for block in blocks if block.kind == "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [block for block in blocks if block.kind == "call"]:
            message["content"] = content or None
            message["tool_calls"] = [
                conversation.tool_call(new_id("call_"), call.name, call.text) for call in calls
            ]
        return {
            "index": update.choice.index,
            "message": message,
            "logprobs": None if self.generation.job.logprobs is None else self._logprobs(update),
            "finish_reason": _finish_reason(update.choice),
            **({"origins": self._explainer.origins(update)} if self._explainer else {}),
        }

    def _delta(
        self, choice: Choice, delta: Json, logprobs: Json | None = None, finish: str | None = None
    ) -> bytes:
        return self.chunk(
            {"index": choice.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        )

    def _logprobs(self, update: Update) -> Json:
        return {"content": chat_logprobs(self.generation.job.model, update.scored), "refusal": None}


def _delta_fields(delta: Delta) -> Json:
    if isinstance(delta, Content):
        return {"content": delta.text}
    if isinstance(delta, Reasoning):
        return {"reasoning_content": delta.text}
    if isinstance(delta, CallStart):
        call = conversation.tool_call(new_id("call_"), delta.name, "")
    else:
        call = {"function": {"arguments": delta.text}}
    return {"tool_calls": [{"index": delta.index, **call}]}


def _finish_reason(choice: Choice) -> str | None:
    return "tool_calls" if choice.finish == "stop" and choice.has_calls else choice.finish
