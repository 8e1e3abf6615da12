"""What chat completions and text completions share."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from msgspec import Struct

from caravan.server.dialects.conversation import Part, flatten
from caravan.server.dialects.fields import Amount, Choices
from caravan.server.dialects.structured_output import ConstrainedBody
from caravan.server.errors import Json
from caravan.server.generation.generation import Generation
from caravan.server.generation.writers import Formatter, encode, event, new_id
from caravan.server.models import ServedModel

_PREDICTION_CHARS_PER_TOKEN = 8


class StreamOptions(Struct):
    include_usage: bool | None = None


class Prediction(Struct):
    content: str | list[Part]
    type: Literal["content"] | None = None


class OpenAIBody(ConstrainedBody, kw_only=True):
    max_tokens: Amount | None = None
    n: Choices = 1
    stream_options: StreamOptions | None = None
    prediction: Prediction | None = None

    def predicted_tokens(self, model: ServedModel, context_tokens: int) -> list[int]:
        """A hint only, so what no reply could reach is dropped."""
        if self.prediction is None:
            return []
        text = flatten(self.prediction.content, "prediction.content")
        text = text[: context_tokens * _PREDICTION_CHARS_PER_TOKEN]
        return model.vocabulary.tokenize(text)[:context_tokens]


class OpenAIFormatter(Formatter):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, body: OpenAIBody) -> None:
        super().__init__(generation)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": generation.created,
            "model": generation.job.model.reply_name,
        }
        # All but the choice is the same in every chunk, so it is encoded once.
        head = self._head | ({"usage": None} if self._include_usage else {})
        self._before_choice = b'data: %b,"choices":[' % encode(head)[:-1]

    def chunk(self, choice: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._before_choice, encode(choice))

    def extras(self) -> Json:
        """For the last chunk, or the whole body."""
        return {}

    def closing(self) -> bytes:
        done = b"data: [DONE]\n\n"
        last = self.extras() | ({"usage": self.generation.usage()} if self._include_usage else {})
        return event(self._head | {"choices": []} | last) + done if last else done

    def document(self, choices: Iterator[Json]) -> Json:
        usage = self.generation.usage()
        whole = {"object": self.whole_object, "choices": choices, "usage": usage}
        return self._head | whole | self.extras()
