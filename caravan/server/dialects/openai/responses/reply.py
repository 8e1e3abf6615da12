"""A generation as a Response and its events."""

from itertools import count

from caravan.server.dialects import llama_fields
from caravan.server.dialects.blocks import Block, BlockFormatter, blocks_of
from caravan.server.dialects.openai.responses.request import ResponsesBody, pack_reasoning
from caravan.server.dialects.openai.responses.stored import save
from caravan.server.dialects.openai.responses.tools import custom_input
from caravan.server.errors import ApiError, Json
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation, PromptProgress
from caravan.server.generation.writers import named_event, new_id

_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}


class ResponsesFormatter(BlockFormatter):
    def __init__(self, generation: Generation, body: ResponsesBody) -> None:
        super().__init__(generation)
        self._body = body
        self._offered = body.offered()
        self._id = new_id("resp_")
        self._numbers = count()
        self._done: list[Json] = []
        self._final: Json = {}

    def opening(self) -> bytes:
        created = self._event("response.created", response=self._response("in_progress"))
        return created + self.heartbeat()

    def heartbeat(self) -> bytes:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def progress(self, progress: PromptProgress) -> bytes:
        fields = {"prompt_progress": llama_fields.prompt_progress(self.generation, progress)}
        return self._event("response.in_progress", response=self._response("in_progress"), **fields)

    def open_block(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        data = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return data
        return data + self._in(block, "content_part.added", content_index=0, part=_part(block))

    def add_to_block(self, block: Block, text: str) -> bytes:
        delta = {"delta": text} | (self._timings() if self._body.timings_per_token else {})
        if block.kind == "text":
            return self._in(block, "output_text.delta", content_index=0, logprobs=[], **delta)
        if block.kind == "reasoning":
            return self._in(block, "reasoning_text.delta", content_index=0, **delta)
        if self._is_custom(block):
            return b""  # its input is known once the JSON around it is whole
        return self._in(block, "function_call_arguments.delta", **delta)

    def close_block(self, block: Block, *, last: bool) -> bytes:
        item = self._item(block, self._status() if last else "completed")
        self._done.append(item)
        if block.kind == "text":
            data = self._in(
                block, "output_text.done", content_index=0, text=block.text, logprobs=[]
            )
        elif block.kind == "reasoning":
            data = self._in(block, "reasoning_text.done", content_index=0, text=block.text)
        elif self._is_custom(block):
            data = self._in(block, "custom_tool_call_input.delta", delta=item["input"])
            data += self._in(block, "custom_tool_call_input.done", input=item["input"])
        else:
            done = {"name": item["name"], "arguments": block.text}
            data = self._in(block, "function_call_arguments.done", **done)
        if block.kind != "call":
            data += self._in(block, "content_part.done", content_index=0, part=_part(block))
        return data + self._event("response.output_item.done", output_index=block.index, item=item)

    async def conclude(self) -> None:
        final = self._final = self._final or self._response(self._status())
        if self._body.store:
            final["store"] = await save(self._body, final, self.generation.context)

    def closing(self) -> bytes:
        return self._event(f"response.{self._status()}", response=self._final, **self._timings())

    def failure(self, error: ApiError) -> bytes:
        # Clients differ in which of the two events, and which of the error's places, they read.
        details = error.for_openai()["error"]
        data = self._event(
            "error", code=error.code, message=error.message, param=None, error=details
        )
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return data + self._event("response.failed", response=response)

    def whole(self, updates: list[Update]) -> Json:
        blocks = blocks_of(updates[0].deltas)
        self._done = [
            self._item(block, self._status() if block is blocks[-1] else "completed")
            for block in blocks
        ]
        self._final = self._response(self._status())
        return self._final

    def _timings(self) -> Json:
        return {"timings": llama_fields.timings(self.generation, self.choice)}

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(kind, sequence_number=next(self._numbers), **fields)

    def _in(self, block: Block, kind: str, /, **fields: object) -> bytes:
        return self._event(
            f"response.{kind}", item_id=_item_id(block), output_index=block.index, **fields
        )

    def _status(self) -> str:
        return "incomplete" if self.choice.finish == "length" else "completed"

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._offered and self._offered[block.name].tool.type == "custom"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            return item | self._call(block)
        item["content"] = [_part(block)] if block.parts else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if block.parts and "reasoning.encrypted_content" in (self._body.include or ()):
            item["encrypted_content"] = pack_reasoning(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _call(self, block: Block) -> Json:
        call: Json = {"call_id": f"call_{block.id}", "name": block.name}
        if (offered := self._offered.get(block.name)) and offered.namespace:
            call |= {"namespace": offered.namespace, "name": offered.tool.name}
        if self._is_custom(block):
            return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return call | {"type": "function_call", "arguments": block.text}

    def _response(self, status: str) -> Json:
        body, sampling = self._body, self.choice.sequence.sampling
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.generation.created,
            "status": status,
            "model": self.generation.job.model.reply_name,
            "output": self._done,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "usage": None if status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "store": body.store and status != "failed",
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": body.tool_choice,
            "tools": [tool for tool in body.tools or () if tool.is_offered],
            "truncation": body.truncation,
            **self.generation.job.truncation.report(),
        }

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.choice.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
