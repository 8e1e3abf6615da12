"""Drops a conversation's oldest messages until its prompt fits.

Dropping just enough would change the start of the prompt on every turn, and all of it would be
computed again each time. So the possible cuts lie about half a context apart, measured from the
conversation's start. They stay where they are as it grows, and one cut serves many turns.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, takewhile

import msgspec

from caravan.chat.files import files_in, without_files
from caravan.chat.request import ChatRequest, Message, PreparedChat, is_system
from caravan.llama.vocabulary import Vocabulary
from caravan.server.dialects.conversation import prepare, shown_text
from caravan.server.errors import TooLongError
from caravan.server.generation.truncation import Truncation, prompt_budget
from caravan.server.models import ServedModel

_SAMPLES, _SAMPLE_CHARS = 4, 64
_MARKUP_TOKENS = 4  # that a template puts around a message


def prepare_fitted(
    model: ServedModel,
    request: ChatRequest,
    context_tokens: int,
    field: str,
    max_tokens: int | None,
    most_tokens: int | None,
) -> tuple[PreparedChat, Truncation]:
    """`most_tokens` is what the request cuts its prompt to: -1 for what fits, or None not to."""
    if most_tokens is None:
        return prepare(model, request, context_tokens, field), Truncation()
    messages, budget = request.messages, prompt_budget(context_tokens, max_tokens, most_tokens)

    def prepare_from(start: int, limit: int) -> tuple[PreparedChat, Truncation]:
        kept = _from(messages, start)
        chat = prepare(model, replace(request, messages=kept), context_tokens, field, limit)
        return chat, Truncation(len(messages) - len(kept))

    @cache
    def fitted(start: int) -> tuple[PreparedChat, Truncation] | None:
        with suppress(TooLongError):
            return prepare_from(start, budget)
        return None

    if whole := fitted(0):
        return whole
    cuts = _cuts(model, request, budget)
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda start: fitted(start) is not None)
    # The last turn is never cut, even if it leaves the reply less room than it should have.
    limit = context_tokens if most_tokens == -1 else min(most_tokens, context_tokens)
    try:
        return fitted(cuts[first]) or prepare_from(cuts[first], limit)
    except TooLongError as error:
        error.message += " Older messages were dropped, but the last turn is never cut."
        raise


def _cuts(model: ServedModel, request: ChatRequest, budget: int) -> list[int]:
    """The messages that it may begin with, in order. The last begins its last turn."""
    messages, vocabulary = request.messages, model.vocabulary
    starts = [0, *(i for i in range(1, len(messages)) if _may_begin(messages[i - 1], messages[i]))]
    fixed = [m["content"] for m in takewhile(is_system, messages)] or [model.system_prompt or ""]
    fixed += [msgspec.json.encode(tool).decode() for tool in request.tools or ()]

    def file_tokens(text: str) -> int:
        return sum(request.files[index].layout.n_tokens for index in files_in(text))

    fixed_tokens = sum(_estimate(vocabulary, without_files(t)) + file_tokens(t) for t in fixed)
    step = max(1, (budget - fixed_tokens) // 2)
    sizes = (
        0
        if is_system(m)
        else _estimate(vocabulary, shown_text(m)) + file_tokens(m["content"] or "")
        for m in messages
    )
    before = list(accumulate(sizes, initial=0))
    cuts = {starts[-1]}
    for start, end in pairwise(starts):
        if before[start] // step < before[end] // step:
            # A long turn, such as a document, is not dropped for the sake of the ones before it,
            # and does not take the ones after it along.
            is_long = before[end] - before[start] > step // 2
            cuts |= {start, end} if is_long else {end}
    return sorted(cuts)


def _may_begin(before: Message, message: Message) -> bool:
    """A turn, or a step of an agent's work. No call is parted from its result."""
    return message["role"] == "user" or (message["role"], before["role"]) == ("assistant", "tool")


def _from(messages: Sequence[Message], start: int) -> list[Message]:
    """System messages stay, and so does the user's message that an agent is still working on."""
    users = (i for i in range(start, -1, -1) if messages[i]["role"] == "user")
    task = next(users, None)
    return [m for i, m in enumerate(messages) if i >= start or i == task or is_system(m)]


def _estimate(vocabulary: Vocabulary, text: str) -> int:
    """Its tokens, from a few places in it. It only has to come out the same on every turn."""
    stride = max(_SAMPLE_CHARS, len(text) // _SAMPLES + 1)
    sample = "".join(text[at : at + _SAMPLE_CHARS] for at in range(0, len(text), stride))
    return _MARKUP_TOKENS + len(vocabulary.tokenize(sample)) * len(text) // max(1, len(sample))
