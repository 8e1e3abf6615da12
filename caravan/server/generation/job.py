"""The one internal request, and the fields that every generating route takes to fill it."""

import hashlib
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, structs

from caravan.chat.model import PreparedChat
from caravan.cluster.messages import Sampling, Sequence
from caravan.server import limits
from caravan.server.dialects.body import Body
from caravan.server.dialects.samplers import through_samplers
from caravan.server.errors import ApiError, TooLongError
from caravan.server.generation.prompts import check_tokens
from caravan.server.models import ServedModel

Priority = Annotated[int, Meta(ge=-100, le=100, description="Lower goes first.")]
Amount = Annotated[int, Meta(ge=-1, lt=2**63 - 1, description="-1 means no limit.")]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(ge=0.01, le=100)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Choices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOPS)]
Biases = (
    Annotated[dict[str, Bias | bool], Meta(max_length=limits.LOGIT_BIASES)]
    | Annotated[list[tuple[int, Bias | bool]], Meta(max_length=limits.LOGIT_BIASES)]
)

_SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repeat_penalty",
    "repeat_last_n",
)


class GenerationBody(Body, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "adaptive_target": (-1,),
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "best_of": (1,),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "explain": (False,),
        "image_data": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "lora": ([],),
        "min_keep": (0, 1),
        "min_tokens": (0,),
        "mirostat": (0,),
        "no_repeat_ngram_size": (0,),
        "prompt_logprobs": (),
        "reasoning_budget_tokens": (-1,),
        "tfs_z": (1,),
        "thinking_budget_tokens": (-1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "xtc_probability": (0,),
    }

    stream: bool = False
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Factor | None = None
    repetition_penalty: Factor | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    samplers: Annotated[list[str], Meta(max_length=64)] | None = None
    logit_bias: Biases | None = None
    stop: Stop | Stops = msgspec.field(default_factory=list)
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.STOPS)] = msgspec.field(
        default_factory=list
    )
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: Priority = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""


@dataclass(kw_only=True)
class Job:
    """What to generate, whichever API asked for it."""

    model: ServedModel
    body: GenerationBody
    prompts: list[list[int]]
    prompt_field: str  # what the caller's API calls the prompt
    max_tokens: int | None = None  # None or -1: up to the end of the context
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: bool = False
    grammar: str | None = None
    prediction: list[int] = field(default_factory=list)
    chat: PreparedChat | None = None  # reads reasoning and tool calls out of the reply
    stops: list[str] = field(default_factory=list)  # beside the body's own
    # Makes what sees each piece of a choice's text, and ends it by saying how much of one to keep.
    new_cutoff: Callable[[], Callable[[str], int | None]] | None = None

    def __post_init__(self) -> None:
        stop, vocabulary = self.body.stop, self.model.vocabulary
        self.stops = [*self.stops, *([stop] if isinstance(stop, str) else stop)]
        check_tokens(vocabulary, self.body.stop_token_ids, "stop_token_ids")
        # A control token has no text in a reply, so a stop string that spells one means the token.
        special = vocabulary.special_tokens
        self.stop_tokens: dict[int, str | None] = dict.fromkeys(self.body.stop_token_ids)
        self.stop_tokens |= {special[stop]: stop for stop in self.stops if stop in special}

    def sequences(self, context_tokens: int) -> list[Sequence]:
        """One for each choice: the `n` of the first prompt, then those of the next."""
        sampling = _sampling(self.body, self.model)
        request_id = secrets.token_hex(8)
        sequences: list[Sequence] = []
        for prompt in self.prompts:
            max_tokens = self.room_after(prompt, context_tokens)
            for choice in range(self.n):
                sequence = Sequence(
                    id=f"{request_id}-{len(sequences)}",
                    prompt=prompt,
                    max_tokens=max_tokens,
                    sampling=structs.replace(sampling, seed=_seed(self.body.seed, choice)),
                    ignore_eos=self.body.ignore_eos,
                    logprobs=self.logprobs,
                    prompt_logprobs=self.prompt_logprobs,
                    grammar=self.grammar,
                    prediction=self.prediction,
                    priority=self.body.priority,
                    cache_salt=self.body.cache_salt,
                )
                sequences.append(sequence)
        return sequences

    def room_after(self, prompt: list[int], context_tokens: int) -> int:
        if not prompt:
            raise ApiError("must not be empty", self.prompt_field)
        room = context_tokens - len(prompt)
        if room < (0 if self.max_tokens == 0 else 1):
            raise TooLongError(len(prompt), context_tokens, self.prompt_field)
        return room if self.max_tokens in (None, -1) else min(room, self.max_tokens or 0)


def _seed(asked: int | None, choice: int) -> int:
    if asked is None or asked == -1:  # llama.cpp's "any"
        return secrets.randbits(64)
    seed = asked % 2**64
    if choice == 0:
        return seed
    # Not seed + choice, or requests with neighbouring seeds would share their choices.
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, choice), digest_size=8).digest())


def _sampling(body: GenerationBody, model: ServedModel) -> Sampling:
    values = dict(model.sampling)
    if body.repetition_penalty is not None:  # vLLM's, which looks at the whole sequence
        values |= {"repeat_penalty": body.repetition_penalty, "repeat_last_n": -1}
    values |= {name: v for name in _SAMPLING_FIELDS if (v := getattr(body, name)) is not None}
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if body.samplers is not None:
        values = through_samplers(values, body.samplers)
    if values.get("top_p") == 0:  # the smallest nucleus
        values |= {"top_p": 1.0, "top_k": 1}
    return Sampling(**values, logit_bias=_logit_bias(body, model))


def _logit_bias(body: GenerationBody, model: ServedModel) -> dict[int, float]:
    given = body.logit_bias or {}
    biases: dict[int, float] = {}
    for token, bias in given.items() if isinstance(given, dict) else given:
        if bias is True:
            raise ApiError("a bias is a number, or false to ban the token", "logit_bias")
        try:
            biases[int(token)] = -math.inf if bias is False else bias
        except ValueError:
            raise ApiError(f"{token!r} is not a token id", "logit_bias") from None
    check_tokens(model.vocabulary, list(biases), "logit_bias")
    return biases
