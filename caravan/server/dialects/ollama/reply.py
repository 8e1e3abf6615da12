"""A generation as the lines of /api/chat or /api/generate."""

import time
from abc import abstractmethod

from caravan.chat.output.parser import CallArguments, CallStart, Reasoning
from caravan.cluster.media import text_tokens
from caravan.server.dialects.body import json_object
from caravan.server.dialects.logprobs import chat_logprobs
from caravan.server.dialects.ollama.common import OllamaFormatter, json_line, timestamp
from caravan.server.dialects.ollama.request import OllamaGenerateBody, OllamaReplyBody
from caravan.server.errors import Json
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.writers import new_id


class _ReplyFormatter(OllamaFormatter):
    def __init__(self, generation: Generation, body: OllamaReplyBody) -> None:
        super().__init__(generation, body)
        self.choice = generation.choices[0]
        self._open_call: tuple[CallStart, list[str]] | None = None

    @abstractmethod
    def fields(self, text: str, thinking: str, calls: list[Json]) -> Json: ...

    def events(self, update: Update) -> bytes:
        text, thinking, calls = self._read(update)
        if not (text or thinking or calls or update.scored):
            return b""
        return json_line(self._line(text, thinking, calls) | self._logprobs(update))

    def heartbeat(self) -> bytes:
        """Clients parse every line, so this is one that adds nothing."""
        return json_line(self._line("", "", []))

    def closing(self) -> bytes:
        return json_line(self._line("", "", []) | self.ending())

    def whole(self, updates: list[Update]) -> Json:
        return self._line(*self._read(updates[0])) | self._logprobs(updates[0]) | self.ending()

    def ending(self) -> Json:
        return {"done": True, "done_reason": self.choice.finish} | self.metrics()

    def _line(self, text: str, thinking: str, calls: list[Json]) -> Json:
        head = {"model": self.model_name, "created_at": timestamp(time.time())}
        return head | self.fields(text, thinking, calls) | {"done": False}

    def _logprobs(self, update: Update) -> Json:
        model = self.generation.job.model
        return {"logprobs": chat_logprobs(model, update.scored)} if update.scored else {}

    def _read(self, update: Update) -> tuple[str, str, list[Json]]:
        """Text, thinking, and the calls that have ended. This API sends a call only whole."""
        texts: list[str] = []
        thoughts: list[str] = []
        calls: list[Json] = []
        for delta in update.deltas:
            if isinstance(delta, CallArguments) and self._open_call:
                self._open_call[1].append(delta.text)
                continue
            self._end_call(texts, calls)
            if isinstance(delta, CallStart):
                self._open_call = delta, []
            else:
                (thoughts if isinstance(delta, Reasoning) else texts).append(delta.text)
        if self.choice.finish:
            self._end_call(texts, calls)
        return "".join(texts), "".join(thoughts), calls

    def _end_call(self, texts: list[str], calls: list[Json]) -> None:
        if self._open_call is None:
            return
        (start, parts), self._open_call = self._open_call, None
        if (arguments := json_object("".join(parts))) is None:
            # Cut off or malformed. A client would run a call with no arguments, so it gets text.
            texts.append(f"{start.name}({''.join(parts)}")
        else:
            function = {"index": start.index, "name": start.name, "arguments": arguments}
            calls.append({"id": new_id("call_"), "function": function})


class OllamaChatFormatter(_ReplyFormatter):
    def fields(self, text: str, thinking: str, calls: list[Json]) -> Json:
        optional = {"thinking": thinking, "tool_calls": calls}
        given = {name: value for name, value in optional.items() if value}
        return {"message": {"role": "assistant", "content": text} | given}


class OllamaGenerateFormatter(_ReplyFormatter):
    def __init__(self, generation: Generation, body: OllamaGenerateBody) -> None:
        super().__init__(generation, body)
        self._raw = body.raw

    def fields(self, text: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def ending(self) -> Json:
        tokens = text_tokens(self.choice.sequence.prompt) + self.choice.tokens
        return super().ending() | ({} if self._raw else {"context": tokens})
