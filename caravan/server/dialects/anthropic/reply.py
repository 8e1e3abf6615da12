"""A generation as an Anthropic message."""

from caravan.server.dialects.blocks import Block, BlockFormatter, blocks_of
from caravan.server.dialects.body import json_object
from caravan.server.errors import ApiError, Json
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.writers import named_event, new_id

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesFormatter(BlockFormatter):
    def __init__(self, generation: Generation, body: object) -> None:
        super().__init__(generation)
        self._id = new_id("msg_")

    def opening(self) -> bytes:
        ending = {"stop_reason": None, "stop_sequence": None}
        return named_event("message_start", message=self._message([], ending, 0))

    def open_block(self, block: Block) -> bytes:
        return named_event("content_block_start", index=block.index, content_block=_content(block))

    def add_to_block(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return named_event("content_block_delta", index=block.index, delta=delta)

    def close_block(self, block: Block, *, last: bool) -> bytes:
        data = b""
        if block.kind == "reasoning":  # clients wait for its signature, though it has no use here
            delta = {"type": "signature_delta", "signature": ""}
            data = named_event("content_block_delta", index=block.index, delta=delta)
        return data + named_event("content_block_stop", index=block.index)

    def closing(self) -> bytes:
        usage = self._usage(self.generation.completion_tokens)
        ending = named_event("message_delta", delta=self._ending(), usage=usage)
        return ending + named_event("message_stop")

    def heartbeat(self) -> bytes:
        return named_event("ping")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.for_anthropic()["error"])

    def whole(self, updates: list[Update]) -> Json:
        content = [_content(block) for block in blocks_of(updates[0].deltas)]
        return self._message(content, self._ending(), self.generation.completion_tokens)

    def _message(self, content: list[Json], ending: Json, output_tokens: int) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.job.model.reply_name,
            "content": content,
            **ending,
            "usage": self._usage(output_tokens),
        }

    def _ending(self) -> Json:
        choice = self.choice
        if choice.finish == "length":
            reason = "max_tokens"
        elif choice.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if choice.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def _usage(self, output_tokens: int) -> Json:
        """Here the cached tokens are not among the input tokens: clients add them up."""
        cached_tokens = self.generation.cached_tokens
        return {
            "input_tokens": self.generation.prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    # This API has room only for an object, even if the call is not begun, cut off or malformed.
    arguments = json_object(block.text) or {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
