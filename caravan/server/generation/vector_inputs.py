"""Inputs to embed or to rank, as jobs. One that is too long is refused, or cut if asked."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from caravan.cluster.kv.prefixes import common_length
from caravan.server.errors import ApiError, TooLongError
from caravan.server.generation.job import Job, Settings
from caravan.server.generation.lengths import longest_first, refuse_huge
from caravan.server.generation.prompts import RawPrompt, encode_prompt, item_field
from caravan.server.generation.truncation import Truncation, enough_tokens
from caravan.server.models import ServedModel


class InputLimit(NamedTuple):
    tokens: int
    cuts: bool
    keeps_end: bool
    how_to_cut: str  # the field that would ask for it, in the caller's API


def embedding_job(
    model: ServedModel, inputs: Sequence[RawPrompt], limit: InputLimit, field: str
) -> Job:
    encode = partial(model.vocabulary.tokenize, add_special=True)
    return _job(model, inputs, encode, limit, field)


def rerank_job(
    model: ServedModel,
    query: str,
    documents: list[str],
    limit: InputLimit,
    document_tokens: int,
    field: str,
) -> Job:
    """With `document_tokens`, a longer document is cut to that. The query is never cut."""
    assert model.pairs is not None
    refuse_huge(model.vocabulary, query, limit.tokens, "query")
    with_query = model.pairs.encoder(query)
    if (query_tokens := len(with_query(""))) > limit.tokens:
        raise TooLongError(query_tokens, limit.tokens, "query")
    if document_tokens:
        limit = limit._replace(tokens=min(limit.tokens, query_tokens + document_tokens), cuts=True)
    return _job(model, documents, with_query, limit, field, is_list=True)


def _job(
    model: ServedModel,
    inputs: Sequence[RawPrompt],
    encode: Callable[[str], list[int]],
    limit: InputLimit,
    field: str,
    is_list: bool = False,
) -> Job:
    frame, cut = encode(""), []

    def one(index: int, given: RawPrompt) -> list[int]:
        place = f"{field}[{index}]" if is_list else item_field(field, index, len(inputs))
        most_tokens = None if limit.cuts else limit.tokens
        try:
            if isinstance(given, list):
                tokens = encode_prompt(model.vocabulary, given, most_tokens, place, False)
            elif limit.cuts:
                tokens = enough_tokens(encode, given, limit.tokens, limit.keeps_end)
            else:
                refuse_huge(model.vocabulary, given, limit.tokens, place)
                tokens = encode(given)
            if len(tokens) > limit.tokens and not limit.cuts:
                raise TooLongError(len(tokens), limit.tokens, place)
        except TooLongError as error:
            error.message += f" It is too large to take whole: {limit.how_to_cut} cuts it."
            raise
        if not tokens:
            raise ApiError("must not be empty", place)
        if len(tokens) <= limit.tokens:
            return tokens
        cut.append(index)
        return _cut_within_frame(tokens, frame, limit, place)

    job = Job(model, Settings(), longest_first(inputs, one), field, max_tokens=0)
    job.truncation = Truncation(inputs=sorted(cut))
    return job


def _cut_within_frame(
    tokens: list[int], frame: list[int], limit: InputLimit, field: str
) -> list[int]:
    """What an empty input has too, such as a query and the closing separator, always stays."""
    head = common_length(frame, tokens)
    tail = common_length(frame[head:][::-1], tokens[::-1])
    if (room := limit.tokens - head - tail) < 1:
        raise ApiError(f"a limit of {limit.tokens} tokens leaves no room for any of it", field)
    end = len(tokens) - tail
    kept = tokens[end - room : end] if limit.keeps_end else tokens[head : head + room]
    return tokens[:head] + kept + tokens[end:]
