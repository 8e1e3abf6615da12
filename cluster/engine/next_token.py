"""A sequence's next token: sampled from a row of logits, or forced by its grammar."""

from collections.abc import Generator

from caravan.cluster.backend import Draw, Logits
from caravan.cluster.messages import Origin
from caravan.cluster.sampling.row import logprob
from caravan.cluster.sampling.sampler import (
    NONE_LATE,
    NOT_FINITE,
    LatePenalties,
    NoTokenError,
    adjust,
    hold_back_end,
    is_plain,
    sample,
    sampled_logprob,
)
from caravan.cluster.sequence import SequenceState


def take_forced(sequence: SequenceState, end_tokens: frozenset[int]) -> None:
    """Append what the grammar forces before anything has been sampled."""
    if sequence.grammar is not None and sequence.grammar.done:
        sequence.finish = "stop"
    elif sequence.room > 0:
        append_forced(sequence, forced_tokens(sequence), end_tokens)


def choose_token(sequence: SequenceState, logits: Logits) -> Generator[Draw, int | None, int]:
    """Bias and penalties, then the grammar's mask, then the sample. It changes `logits`.

    It yields a row that a `BatchSampler` can take, and samples it itself if no token comes back.
    """
    alternatives = sequence.request.logprobs
    shaped = logits if alternatives is None else logits.copy()
    settings, tokens = sequence.sampling, sequence.tokens
    is_raw = sequence.only_filters and sequence.grammar is None
    late = NONE_LATE if is_raw else _shape(sequence, shaped)
    token = (yield Draw(shaped, settings, len(tokens))) if is_raw or is_plain(settings) else None
    if token is None:
        try:
            token = sample(shaped, settings, len(tokens), late)
        except NoTokenError:
            raise ValueError(_why_no_token(sequence)) from None
    if alternatives is not None and settings.post_sampling_probs:
        scored = sampled_logprob(shaped, settings, len(tokens), late, token, alternatives)
        sequence.logprobs.append(scored)
    elif alternatives is not None:
        sequence.logprobs.append(logprob(logits, token, alternatives))
    return token


def _shape(sequence: SequenceState, logits: Logits) -> LatePenalties:
    settings, tokens = sequence.sampling, sequence.tokens
    history = sequence.mirror.history(tokens, settings)
    late = adjust(logits, settings, history, sequence.prompt_tokens)
    if sequence.grammar is not None:
        sequence.grammar.mask(logits)
    hold_back_end(logits, settings, len(tokens) - sequence.prompt_tokens)
    return late


def _why_no_token(sequence: SequenceState) -> str:
    is_biased = bool(sequence.request.sampling.logit_bias)
    if sequence.grammar is None:
        return "logit_bias leaves no token to choose" if is_biased else NOT_FINITE
    source = "the grammar (from grammar, a schema, a guided field or the tools)"
    if is_biased:
        return f"logit_bias bans every token that {source} allows next"
    return f"{source} allows no token of this model next"


def forced_tokens(sequence: SequenceState) -> list[int]:
    request = sequence.request
    needs_every_row = request.logprobs is not None or request.prompt_logprobs
    if sequence.grammar is None or sequence.finish or needs_every_row:
        return []
    forced, bias = sequence.grammar.forced(), sequence.sampling.logit_bias
    return forced[: [*bias.bans(forced), True].index(True)] if forced and bias else forced


def append_forced(sequence: SequenceState, forced: list[int], end_tokens: frozenset[int]) -> None:
    while forced and not sequence.finish:
        append_token(sequence, forced.pop(0), Origin.GRAMMAR, end_tokens)
        forced = forced or forced_tokens(sequence)


def append_token(
    sequence: SequenceState, token: int, origin: Origin, end_tokens: frozenset[int]
) -> None:
    sequence.tokens.append(token)
    sequence.origins.append(origin)
    if token in end_tokens:
        sequence.finish = "stop"
        return
    if sequence.grammar is not None:
        sequence.grammar.advance(token)
        if sequence.grammar.done:
            sequence.finish = "stop"
            return
    if sequence.room <= 0:
        sequence.finish = "length"
