"""What llama-server says of a generation, on its own routes and beside OpenAI's fields."""

import time
from typing import Any

from caravan.cluster.sampling.settings import TUNABLES, Sampling
from caravan.server.errors import Json
from caravan.server.generation.choice import Choice
from caravan.server.generation.generation import Generation, PromptProgress

# Clients read these keys, though Caravan has no such samplers.
_ALWAYS_OFF = {"mirostat": 0, "adaptive_target": -1.0, "adaptive_decay": 0.9}


def timings(generation: Generation, choice: Choice) -> Json:
    """As the ingress saw them, so the prompt's time includes any wait in a queue."""
    record = generation.record
    fields: Json = {"cache_n": choice.cached_tokens}
    read_tokens = len(choice.sequence.prompt) - choice.cached_tokens
    for name, tokens, seconds in (
        ("prompt", read_tokens, record.first_s - record.submitted_s),
        ("predicted", len(choice.tokens), time.monotonic() - record.first_s),
    ):
        fields |= {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / max(tokens, 1),
            f"{name}_per_second": tokens / max(seconds, 1e-6),
        }
    if drafted := choice.accepted_tokens + choice.rejected_tokens:
        fields |= {"draft_n": drafted, "draft_n_accepted": choice.accepted_tokens}
    return fields


def prompt_progress(generation: Generation, progress: PromptProgress) -> Json:
    return {
        "total": len(progress.choice.sequence.prompt),
        "cache": progress.prefilled.cached_tokens,
        "processed": progress.prefilled.read_tokens,
        "time_ms": round(1000 * (time.monotonic() - generation.record.submitted_s)),
    }


def sampling_settings(sampling: Sampling, seed: int | None, max_tokens: int | None) -> Json:
    names = *TUNABLES, "samplers", "dry_sequence_breakers"
    limits = dict.fromkeys(("n_predict", "max_tokens"), -1 if max_tokens is None else max_tokens)
    values: dict[str, Any] = {name: getattr(sampling, name) for name in names}
    return {"seed": -1 if seed is None else seed} | values | limits | _ALWAYS_OFF


def ending(generation: Generation, choice: Choice) -> Json:
    """The fields of the last reply of /completion, apart from its content."""
    job, sequence = generation.job, choice.sequence
    settings = sampling_settings(sequence.sampling, sequence.sampling.seed, sequence.max_tokens)
    settings |= {
        "stop": job.settings.stops,
        "ignore_eos": sequence.ignore_eos,
        "n_probs": job.logprobs or 0,
    }
    stop_type = "eos" if choice.stop_string is None else "word"
    return {
        "id_slot": -1,
        "stop": True,
        "model": job.model.reply_name,
        "tokens_predicted": len(choice.tokens),
        "tokens_evaluated": len(sequence.prompt),
        "generation_settings": settings,
        "prompt": job.model.text_of(sequence.prompt),
        "has_new_line": "\n" in job.model.text_of(choice.tokens),
        "truncated": choice.index // job.n in job.truncation.prompts or job.truncation.messages > 0,
        "stop_type": "limit" if choice.finish == "length" else stop_type,
        "stopping_word": choice.stop_string or "",
        "tokens_cached": choice.cached_tokens,
        "timings": timings(generation, choice),
    }
