"""What Ollama's routes share: options, keep_alive, and lines of JSON."""

import math
import re
import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

from msgspec import Meta, field

from caravan.cluster.sampling.settings import LLAMA_ORDER
from caravan.server.dialects.body import Body
from caravan.server.dialects.fields import GenerationBody
from caravan.server.dialects.structured_output import ONLY_ELSEWHERE
from caravan.server.errors import ApiError, Json
from caravan.server.generation.generation import Generation, RequestContext
from caravan.server.generation.job import Settings
from caravan.server.generation.writers import Formatter, encode
from caravan.server.models import ServedModel

NDJSON = "application/x-ndjson"

_DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_UNIT_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_S)})")
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_SPAN.pattern})+)")


class OllamaOptions(GenerationBody, kw_only=True):
    """Those that say how to load a model, such as `num_gpu`, are the server's to decide."""

    refused: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.refused | ONLY_ELSEWHERE
    synonyms: ClassVar[dict[str, str]] = {"max_tokens": "num_predict"}
    default_samplers: ClassVar[tuple[str, ...]] = LLAMA_ORDER

    num_predict: Annotated[int, Meta(ge=-2, lt=2**63 - 1)] = -1
    num_ctx: Annotated[int, Meta(ge=0, lt=2**63 - 1)] = 0

    @property
    def max_tokens(self) -> int | None:
        return self.num_predict if self.num_predict >= 0 else None

    def settings(self, model: ServedModel, more_stops: list[str] | None = None) -> Settings:
        with_defaults = replace(model, sampling=_DEFAULT_SAMPLING | model.sampling)
        return super().settings(with_defaults, more_stops)

    def prompt_context(self, context_tokens: int) -> int:
        """`num_ctx` can only shorten the prompt. The server has sized the cache."""
        return min(self.num_ctx or context_tokens, context_tokens)


class OllamaBody(Body, kw_only=True):
    nested: ClassVar[dict[str, type[Body]]] = {"options": OllamaOptions}

    options: OllamaOptions = field(default_factory=OllamaOptions)
    keep_alive: float | Annotated[str, Meta(max_length=64)] | None = None
    truncate: bool = True

    @property
    def truncates(self) -> bool:
        return self.truncate

    @cached_property
    def salt(self) -> str:
        return self.options.salt

    def idle_s(self) -> float | None:
        """`keep_alive` is seconds, or a duration as Go writes it. A negative one is for ever."""
        if (given := self.keep_alive) is None:
            return None
        if isinstance(given, str):
            if not _DURATION.fullmatch(given):
                raise ApiError("must be seconds, or a duration such as 10m or 1h30m", "keep_alive")
            spans_s = [float(number) * _UNIT_S[unit] for number, unit in _SPAN.findall(given)]
            given = (-1 if given[0] == "-" else 1) * sum(spans_s) if spans_s else float(given)
        return given if given >= 0 else math.inf


async def load_or_unload(body: OllamaBody, context: RequestContext) -> str:
    """What a request with no input is for. Returns its `done_reason`."""
    idle_s = body.idle_s()
    if idle_s != 0:
        await context.gateway.wake(context.model.key)
    if idle_s is not None:
        context.gateway.keep_alive(context.model.key, idle_s)
    return "unload" if idle_s == 0 else "load"


def timestamp(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).isoformat().replace("+00:00", "Z")


def json_line(value: object) -> bytes:
    return encode(value) + b"\n"


class OllamaFormatter(Formatter):
    stream_type = NDJSON

    def __init__(self, generation: Generation, body: OllamaBody) -> None:
        super().__init__(generation)
        self.model_name = body.model or generation.job.model.reply_name
        # Only at the end, or a short time could run out before the request has its target.
        if (idle_s := body.idle_s()) is not None:
            context = generation.context
            generation.on_end = partial(context.gateway.keep_alive, context.model.key, idle_s)

    def failure(self, error: ApiError) -> bytes:
        return json_line(error.for_ollama())

    def metrics(self) -> Json:
        """Durations are in nanoseconds. Clients divide by them, so none is zero."""
        record, generation = self.generation.record, self.generation
        queue_s, prefill_s, decode_s = record.phases() or (0.0, 0.0, 0.0)
        durations_s = {"total": time.monotonic() - record.started_s, "load": queue_s}
        counts = {"prompt_eval_count": generation.prompt_tokens}
        if record.generates:
            durations_s |= {"prompt_eval": prefill_s, "eval": decode_s}
            counts["eval_count"] = generation.completion_tokens
        durations = {f"{name}_duration": max(1, round(1e9 * s)) for name, s in durations_s.items()}
        return durations | counts | generation.job.truncation.report()
