"""The request fields that every generating route takes, and the settings that they come to."""

import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, structs

from caravan.cluster.messages import ONE_OFF, AdapterSet, adapter_set
from caravan.cluster.sampling.order import arranged, read_order
from caravan.cluster.sampling.sampler import is_plain
from caravan.cluster.sampling.settings import (
    DEFAULT_ORDER,
    MAX_BREAKERS,
    MAX_REPEAT_TOKENS,
    TUNABLES,
    Sampling,
)
from caravan.llama.breakers import with_breakers
from caravan.server import limits
from caravan.server.dialects.body import Body
from caravan.server.dialects.logit_bias import Biases, logit_bias
from caravan.server.errors import ApiError
from caravan.server.generation.job import Settings
from caravan.server.generation.prompts import check_tokens
from caravan.server.models import ServedModel

Priority = Annotated[int, Meta(ge=-100, le=100)]
Amount = Annotated[int, Meta(ge=-1, lt=2**63 - 1)]  # -1 means no limit
Factor = Annotated[float, Meta(ge=0.01, le=100)]
Choices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARS)]
Samplers = Annotated[str, Meta(max_length=1024)] | Annotated[list[Stop], Meta(max_length=64)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOPS)]

_Breakers = Annotated[list[Stop], Meta(max_length=1024)]

if TYPE_CHECKING:
    _Tunables = Body
else:
    _Tunables = msgspec.defstruct(
        "_Tunables",
        [
            (n, Annotated[k, Meta(ge=t.low, le=t.high)] | None, None)
            for n, (k, t) in TUNABLES.items()
        ],
        bases=(Body,),
        kw_only=True,
    )


class LoraScale(msgspec.Struct):
    id: int  # a position in the model's `adapters`
    # Far larger scales could overflow the 16-bit floats of a cache that other requests use too.
    scale: Annotated[float, Meta(ge=-16, le=16)] = 0.0


class GenerationBody(_Tunables, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "adaptive_target": (-1,),
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "best_of": (1,),
        "explain": (False,),
        "image_data": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "mirostat": (0,),
        "no_repeat_ngram_size": (0,),
        "prompt_logprobs": (),
        "reasoning_budget_tokens": (-1,),
        "tfs_z": (1,),
        "thinking_budget_tokens": (-1,),
        "top_a": (0,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    # The order of the stages when neither the request nor the model gives one.
    default_samplers: ClassVar[tuple[str, ...]] = DEFAULT_ORDER

    stream: bool = False
    seed: int | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is vLLM's 0
    repetition_penalty: Factor | None = None
    typ_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    dry_base: Annotated[float, Meta(ge=0, le=100)] | None = None  # below 1 is the model's own
    # Front ends send these while the sampler is off, so they are checked only when it is on.
    dry_allowed_length: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    dry_sequence_breakers: _Breakers | Annotated[str, Meta(max_length=65_536)] | None = None
    xtc_threshold: Annotated[float, Meta(ge=0)] | None = None
    samplers: Samplers | None = None
    logit_bias: Biases | None = None
    stop: Stop | Stops = msgspec.field(default_factory=list)
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.STOPS)] = msgspec.field(
        default_factory=list
    )
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: Priority = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    cache_prompt: bool = True
    lora: Annotated[list[LoraScale], Meta(max_length=1024)] | None = None

    @cached_property
    def salt(self) -> str:
        return self.cache_salt if self.cache_prompt else secrets.token_hex(16) + ONE_OFF

    def settings(self, model: ServedModel, more_stops: list[str] | None = None) -> Settings:
        own = [self.stop] if isinstance(self.stop, str) else self.stop
        stops = [*(more_stops or ()), *own, *model.stop]
        check_tokens(model.vocabulary, self.stop_token_ids, "stop_token_ids")
        # A control token has no text in a reply, so a stop string that spells one means the token.
        special = model.vocabulary.special_tokens
        spelled = {special[stop]: stop for stop in stops if stop in special}
        stop_tokens = dict.fromkeys(self.stop_token_ids) | spelled
        return Settings(
            sampling=_sampling(self, model, stop_tokens),
            seed=self.seed,
            stops=stops,
            stop_tokens=stop_tokens,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            priority=self.priority,
            cache_salt=self.salt,
            adapters=_chosen_adapters(self.lora, model) if self.lora else model.adapters,
        )


def _chosen_adapters(lora: list[LoraScale], model: ServedModel) -> AdapterSet:
    """As in llama-server, an adapter that is not listed is off, and the last entry for one wins."""
    known, scales = model.adapter_fingerprints, {entry.id: entry.scale for entry in lora}
    for index in scales:
        if not 0 <= index < len(known):
            has = f"its ids are 0 to {len(known) - 1}" if known else "it has none"
            raise ApiError(f"The model {model.name} has no adapter {index}: {has}", "lora")
    return adapter_set((known[index], scale) for index, scale in scales.items())


def _sampling(body: GenerationBody, model: ServedModel, stop_tokens: Iterable[int]) -> Sampling:
    values = dict(model.sampling)
    if body.repetition_penalty is not None:  # vLLM's, which looks at the whole sequence
        values |= {"repeat_penalty": body.repetition_penalty, "repeat_last_n": -1}
    given = {name: getattr(body, name) for name in (*TUNABLES, "dry_sequence_breakers", "samplers")}
    if given["typical_p"] is None:
        given["typical_p"] = body.typ_p
    if body.dry_base is not None and body.dry_base < 1:
        del given["dry_base"]
    values |= {name: value for name, value in given.items() if value is not None}
    if values.get("top_k") == -1:
        values["top_k"] = 0
    breakers = values.pop("dry_sequence_breakers", None)
    if values.get("dry_multiplier"):
        if values.get("dry_allowed_length", 0) > MAX_REPEAT_TOKENS:
            raise ApiError(f"is over the limit of {MAX_REPEAT_TOKENS}", "dry_allowed_length")
        if breakers is not None:
            values["dry_sequence_breakers"] = _distinct_breakers(breakers)
    if values.get("min_tokens"):
        values["end_tokens"] = tuple(stop_tokens)
    try:
        order = read_order(values.pop("samplers", body.default_samplers))
    except ValueError as error:
        raise ApiError(str(error), "samplers") from None
    bias = logit_bias(body.logit_bias or {}, model.vocabulary)
    sampling = arranged(Sampling(**values, logit_bias=bias), order)
    if sampling.top_p == 0 and is_plain(sampling):  # the smallest nucleus
        sampling = structs.replace(sampling, top_p=1.0, top_k=1)
    return with_breakers(sampling, model.vocabulary)


def _distinct_breakers(texts: list[str] | str) -> tuple[str, ...]:
    if isinstance(texts, str):  # as text-generation-webui's clients send them
        try:
            texts = msgspec.json.decode(texts, type=_Breakers)
        except msgspec.DecodeError:
            raise ApiError(
                "must be a list of texts, or one in JSON", "dry_sequence_breakers"
            ) from None
    distinct = tuple(dict.fromkeys(texts))
    if len(distinct) > MAX_BREAKERS:
        over = f"{len(distinct)} are over the limit of {MAX_BREAKERS}"
        raise ApiError(over, "dry_sequence_breakers")
    return distinct
