"""The request fields that every generating route takes, and the settings that they come to."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, structs

from caravan.cluster.messages import AdapterSet, adapter_set
from caravan.cluster.sampling.settings import TUNABLES, Sampling
from caravan.server import limits
from caravan.server.dialects.body import Body
from caravan.server.dialects.logit_bias import Biases, logit_bias
from caravan.server.errors import ApiError, unsupported
from caravan.server.generation.job import Settings
from caravan.server.generation.prompts import check_tokens
from caravan.server.models import ServedModel

Priority = Annotated[int, Meta(ge=-100, le=100, description="Lower goes first.")]
Amount = Annotated[int, Meta(ge=-1, lt=2**63 - 1, description="-1 means no limit.")]
Factor = Annotated[float, Meta(ge=0.01, le=100)]
Choices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOPS)]


# The stages of llama-server's `samplers`, each with its place in our order. Two of them commute.
_STAGES = {"penalties": 0, "temperature": 1, "top_k": 1, "top_p": 2, "min_p": 3}
# The settings that would turn these on are refused. `infill` has none: llama.vim always sends it.
_IDLE_STAGES = ("adaptive_p", "dry", "infill", "top_n_sigma", "typ_p", "typical_p", "xtc")
_OFF: dict[str, Any] = structs.asdict(Sampling())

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
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "explain": (False,),
        "image_data": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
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
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is vLLM's 0
    repetition_penalty: Factor | None = None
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
    lora: Annotated[list[LoraScale], Meta(max_length=1024)] | None = None

    def settings(self, model: ServedModel, more_stops: list[str] | None = None) -> Settings:
        own = [self.stop] if isinstance(self.stop, str) else self.stop
        stops = [*(more_stops or ()), *own, *model.stop]
        check_tokens(model.vocabulary, self.stop_token_ids, "stop_token_ids")
        # A control token has no text in a reply, so a stop string that spells one means the token.
        special = model.vocabulary.special_tokens
        spelled = {special[stop]: stop for stop in stops if stop in special}
        return Settings(
            sampling=_sampling(self, model),
            seed=self.seed,
            stops=stops,
            stop_tokens=dict.fromkeys(self.stop_token_ids) | spelled,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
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


def _sampling(body: GenerationBody, model: ServedModel) -> Sampling:
    values = dict(model.sampling)
    if body.repetition_penalty is not None:  # vLLM's, which looks at the whole sequence
        values |= {"repeat_penalty": body.repetition_penalty, "repeat_last_n": -1}
    values |= {name: v for name in TUNABLES if (v := getattr(body, name)) is not None}
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if body.samplers is not None:
        values = _through_samplers(values, body.samplers)
    if values.get("top_p") == 0:  # the smallest nucleus
        values |= {"top_p": 1.0, "top_k": 1}
    return Sampling(**values, logit_bias=logit_bias(body.logit_bias or {}, model.vocabulary))


def _through_samplers(values: dict[str, Any], samplers: list[str]) -> dict[str, Any]:
    """The settings of the listed stages. An order that would change the answer is refused."""
    stages = {name: TUNABLES[name][1].stage for name in values if values[name] != _OFF[name]}
    kept = {name: values[name] for name, stage in stages.items() if stage in ("", *samplers)}
    for name in samplers:
        if name not in (*_STAGES, *_IDLE_STAGES):
            raise unsupported("samplers", f"the sampler {name!r}")
    places = [_STAGES[name] for name in samplers if name in _STAGES and name in stages.values()]
    if kept.get("temperature") == 0 or kept.get("top_k") == 1:  # no filter drops the best token
        places = [min(place, 1) for place in places]
    if places != sorted(places):
        raise ApiError(f"must be in the order {', '.join(_STAGES)}", "samplers")
    return kept
