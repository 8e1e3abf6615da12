"""From a request to /api/chat or /api/generate to a job."""

import re
import time
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from caravan.chat.request import ChatRequest, Constraint
from caravan.server import limits
from caravan.server.catalog import check_task
from caravan.server.dialects import conversation
from caravan.server.dialects.fields import TopLogprobs
from caravan.server.dialects.history import prepare_fitted
from caravan.server.dialects.ollama.common import OllamaBody, load_or_unload, timestamp
from caravan.server.dialects.openai.chat_request import ChatTool, ToolCall
from caravan.server.dialects.parts import FileFinder
from caravan.server.errors import ApiError, Json, TooLongError
from caravan.server.generation.generation import RequestContext
from caravan.server.generation.infill import around_suffix
from caravan.server.generation.job import Job
from caravan.server.generation.prompts import check_tokens, encode_prompts, last_tokens
from caravan.server.generation.truncation import Truncation, prompt_budget
from caravan.server.models import ServedModel

_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_TAG = re.compile(r"\[img-[0-9]{1,3}\]")


class OllamaMessage(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaReplyBody(OllamaBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "_debug_render_only": (False,),
        "template": ("",),
    }

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def constraint(self) -> Constraint | None:
        if isinstance(self.format, dict) and self.format:
            return Constraint("json_schema", self.format, "format")
        return Constraint("json_object", None, "format") if self.format != "" else None

    def chat_request(self, model: ServedModel, messages: list[Json]) -> ChatRequest:
        assert model.chat is not None
        if self.think and not model.chat.thinks:
            raise ApiError(f'"{self.model or model.name}" does not support thinking', "think")
        if isinstance(self.think, bool):
            kwargs = {"enable_thinking": self.think, "thinking": self.think}
        else:
            kwargs = conversation.thinking_kwargs(self.think)
        return ChatRequest(
            messages, template_kwargs=kwargs, constraint=self.constraint(), files=self.attachments
        )

    def job(self, model: ServedModel, prompt: list[int], field: str) -> Job:
        job = Job(model, self.options.settings(model), [prompt], field, self.options.max_tokens)
        job.logprobs = self.top_logprobs or (0 if self.logprobs else None)
        return job


class OllamaChatBody(OllamaReplyBody, kw_only=True):
    messages: Annotated[list[OllamaMessage], Meta(max_length=limits.MESSAGES)] | None = None
    tools: Annotated[list[ChatTool], conversation.SomeTools] | None = None


class OllamaGenerateBody(OllamaReplyBody, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] | None = None
    images: list[Any] | None = None


async def answer_empty(
    body: OllamaChatBody | OllamaGenerateBody, context: RequestContext
) -> Json | None:
    """A request with nothing to answer loads a model of any kind, or unloads it."""
    reply: Json
    if isinstance(body, OllamaChatBody):
        is_empty, reply = not body.messages, {"message": {"role": "assistant", "content": ""}}
    else:
        is_empty, reply = not (body.prompt or body.suffix or body.images), {"response": ""}
    if not is_empty:
        check_task(context.model, "generate")
        return None
    reason = await load_or_unload(body, context)
    head = {"model": body.model or context.model.name, "created_at": timestamp(time.time())}
    return head | reply | {"done": True, "done_reason": reason}


def plan_chat(body: OllamaChatBody, model: ServedModel, context_tokens: int) -> Job:
    messages = read_messages(body, FileFinder(model))
    last = messages[-1]
    request = replace(
        body.chat_request(model, messages),
        tools=[tool.as_function() for tool in body.tools or ()],
        continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
    )
    chat, truncation = prepare_fitted(
        model,
        request,
        body.options.prompt_context(context_tokens),
        "messages",
        body.options.max_tokens,
        -1 if body.truncate else None,
    )
    return replace(body.job(model, chat.prompt, "messages"), chat=chat, truncation=truncation)


def read_prompt(body: OllamaGenerateBody, files: FileFinder) -> str:
    """As in Ollama, `[img-0]` gives the first image its place in a raw prompt."""
    if not (body.images and (body.raw or body.suffix) and files.takes_files):
        return files.with_images(body.prompt, body.images, "images")
    if body.suffix:
        raise ApiError("cannot be combined with suffix", "images")
    marks = {f"[img-{i}]": mark for i, mark in enumerate(files.of_list(body.images, "images"))}
    text = _IMAGE_TAG.sub(lambda tag: marks.pop(tag[0], tag[0]), body.prompt)
    return "".join(marks.values()) + text


def plan_generate(body: OllamaGenerateBody, model: ServedModel, context_tokens: int) -> Job:
    assert model.chat is not None
    vocabulary, context_tokens = model.vocabulary, body.options.prompt_context(context_tokens)
    budget = prompt_budget(context_tokens, body.options.max_tokens)
    text = read_prompt(body, FileFinder(model))
    if not (body.raw or body.suffix):
        return _plan_templated(body, model, text, context_tokens, budget)
    for name in ("system", "context", "think"):
        if getattr(body, name):
            raise ApiError(f"cannot be combined with {'raw' if body.raw else 'suffix'}", name)
    if body.suffix:
        prompts, cut = around_suffix(vocabulary, [text], body.suffix, context_tokens), Truncation()
    else:
        cut_to = budget if body.truncate else None
        prompts, cut = encode_prompts(
            vocabulary, [text], context_tokens, "prompt", cut_to, body.attachments
        )
    grammar = model.chat.compile(constraint) if (constraint := body.constraint()) else None
    job = body.job(model, prompts[0], "prompt")
    return replace(job, grammar=grammar, truncation=cut, attachments=body.attachments)


def _plan_templated(
    body: OllamaGenerateBody, model: ServedModel, text: str, context_tokens: int, budget: int
) -> Job:
    vocabulary = model.vocabulary
    messages = [conversation.text_message("system", body.system)] if body.system else []
    request = body.chat_request(model, [*messages, conversation.text_message("user", text)])
    chat = conversation.prepare(model, request, context_tokens, "prompt")
    prompt, cut = chat.prompt, Truncation()
    if earlier := body.context:
        check_tokens(vocabulary, earlier, "context")
        room = budget - len(prompt)
        if body.truncate and len(earlier) > room:
            # By half, so that the next requests begin as this one does.
            earlier, cut = last_tokens(vocabulary, earlier, max(0, room // 2)), Truncation(0, [0])
        prompt = earlier + prompt[1:] if earlier and vocabulary.adds_bos else earlier + prompt
        if len(prompt) > context_tokens:
            raise TooLongError(len(prompt), context_tokens, "context")
    return replace(body.job(model, prompt, "prompt"), chat=chat, truncation=cut)


def read_messages(body: OllamaChatBody, files: FileFinder) -> list[Json]:
    """Calls and results may have no ids, and results no names. They then pair up in order."""
    messages: list[Json] = []
    unanswered: list[Json] = []
    for i, one in enumerate(body.messages or ()):
        if (role := one.role.lower()) not in _ROLES:
            raise ApiError(f"must be one of {', '.join(_ROLES)}", f"messages[{i}].role")
        text = files.with_images(one.content or "", one.images, f"messages[{i}].images")
        message = conversation.text_message(role, text)
        if one.thinking:
            message["reasoning_content"] = one.thinking
        if one.tool_calls:
            message["tool_calls"] = [
                conversation.tool_call(
                    call.id or f"call_{i}_{n}", call.function.name, call.function.arguments or {}
                )
                for n, call in enumerate(one.tool_calls)
            ]
            unanswered = message["tool_calls"][: limits.TOOLS]
        if role == "tool":
            message["tool_call_id"] = _take_call_id(unanswered, one)
            message["name"] = one.tool_name
        messages.append(message)
    return messages


def _take_call_id(unanswered: list[Json], result: OllamaMessage) -> str | None:
    ids = [call["id"] for call in unanswered]
    names = [call["function"]["name"] for call in unanswered]
    if result.tool_call_id in ids:
        index = ids.index(result.tool_call_id)
    else:
        index = names.index(result.tool_name) if result.tool_name in names else 0
    return unanswered.pop(index)["id"] if unanswered else result.tool_call_id
