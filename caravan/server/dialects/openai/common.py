"""What chat completions and text completions share."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, ClassVar, Literal

from msgspec import Struct

from caravan.server.dialects import llama_fields
from caravan.server.dialects.fields import Amount, Choices
from caravan.server.dialects.parts import Part, flatten
from caravan.server.dialects.structured_output import ConstrainedBody
from caravan.server.errors import Json
from caravan.server.generation.choice import Choice
from caravan.server.generation.generation import Generation, PromptProgress
from caravan.server.generation.truncation import TokenLimit
from caravan.server.generation.writers import DONE_EVENT, Formatter, encode, event, new_id
from caravan.server.models import ServedModel

FINGERPRINT = f"caravan-{version('llama-caravan')}"

_PREDICTION_CHARS_PER_TOKEN = 8


class StreamOptions(Struct):
    include_usage: bool | None = None


class Prediction(Struct):
    content: str | list[Part]
    type: Literal["content"] | None = None


class OpenAIBody(ConstrainedBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = ConstrainedBody.refused | {
        "post_sampling_probs": (False,),
        "truncation_side": ("left",),
    }

    max_tokens: Amount | None = None
    n: Choices = 1
    stream_options: StreamOptions | None = None
    prediction: Prediction | None = None
    truncate_prompt_tokens: TokenLimit | None = None
    timings_per_token: bool = False
    return_progress: bool = False
    verbose: bool = False

    @property
    def truncates(self) -> bool:
        return self.truncate_prompt_tokens is not None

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
    empty_choice: ClassVar[Json]  # the fields of a chunk's choice that adds nothing

    def __init__(self, generation: Generation, body: OpenAIBody) -> None:
        super().__init__(generation)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._timings_per_token, self._verbose = body.timings_per_token, body.verbose
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": generation.created,
            "model": generation.job.model.reply_name,
            "system_fingerprint": FINGERPRINT,
        }
        # All but the choice is the same in every chunk, so it is encoded once.
        head = self._head | ({"usage": None} if self._include_usage else {})
        self._before_choice = b'data: %b,"choices":[' % encode(head)[:-1]

    def chunk(self, choice: Json, beside: Json | None = None) -> bytes:
        after = b"," + encode(beside)[1:] if beside else b"}"
        return b"%b%b]%b\n\n" % (self._before_choice, encode(choice), after)

    def beside(self, choice: Choice, is_last: bool) -> Json | None:
        """What a chunk has beside its choice. The summary goes with the usage, if there is any."""
        if is_last and not self._include_usage:
            return self._summary(choice)
        if self._timings_per_token:
            return {"timings": llama_fields.timings(self.generation, choice)}
        return None

    def progress(self, progress: PromptProgress) -> bytes:
        choice = {"index": progress.choice.index, "finish_reason": None} | self.empty_choice
        fields = llama_fields.prompt_progress(self.generation, progress)
        return self.chunk(choice, {"prompt_progress": fields})

    def extras(self) -> Json:
        """Further fields for a stream's last chunk, or for the whole body."""
        return {}

    def closing(self) -> bytes:
        last = self.extras() | (self._with_usage() if self._include_usage else {})
        return event(self._head | {"choices": []} | last) + DONE_EVENT if last else DONE_EVENT

    def document(self, choices: Iterator[Json]) -> Json:
        whole = {"object": self.whole_object, "choices": choices}
        return self._head | whole | self._with_usage() | self.extras()

    def _with_usage(self) -> Json:
        return {"usage": _usage(self.generation)} | self._summary(self.generation.choices[0])

    def _summary(self, choice: Choice) -> Json:
        generation = self.generation
        summary = {"timings": llama_fields.timings(generation, choice)}
        if self._verbose:
            summary["__verbose"] = llama_fields.ending(generation, choice)
        return summary | generation.job.truncation.report()


def _usage(generation: Generation) -> Json:
    choices = generation.choices
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": sum(c.reasoning_tokens for c in choices),
            "accepted_prediction_tokens": sum(c.accepted_tokens for c in choices),
            "rejected_prediction_tokens": sum(c.rejected_tokens for c in choices),
        },
    }
