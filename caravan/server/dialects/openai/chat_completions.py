"""A generation as a chat completion and its chunks."""

from typing import ClassVar

from msgspec import structs

from caravan.chat.output.parser import CallStart, Content, Delta, Reasoning
from caravan.chat.output.text import Utf8Decoder
from caravan.server.dialects import conversation
from caravan.server.dialects.blocks import blocks_of
from caravan.server.dialects.logprobs import chat_logprobs
from caravan.server.dialects.openai.chat_request import ChatBody
from caravan.server.dialects.openai.common import OpenAIFormatter
from caravan.server.errors import Json
from caravan.server.generation.choice import Choice, Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.writers import new_id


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
        """The placements since the last call, so that a stream tells of a failover at once."""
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
    empty_choice: ClassVar[Json] = {"delta": {"content": None}}
    opening_content: ClassVar[str | None] = ""

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body)
        self._explainer = _Explainer(generation) if body.explain else None

    def extras(self) -> Json:
        return {"explanation": self._explainer.summary()} if self._explainer else {}

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": self.opening_content}
        fields = {"delta": role, "logprobs": None, "finish_reason": None}
        return b"".join(self.chunk({"index": c.index} | fields) for c in self.generation.choices)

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
        fields = {"index": choice.index, "delta": delta, "logprobs": logprobs}
        return self.chunk(fields | {"finish_reason": finish}, self.beside(choice, bool(finish)))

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
