"""Drops a conversation's oldest messages until its prompt fits.

Dropping just enough would change the start of the prompt on every turn, and all of it would be
computed again each time. So the possible cuts lie about half a context apart, measured from the
conversation's start. They stay where they are as it grows, and one cut serves many turns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

import msgspec

from caravan.chat.request import ChatRequest, Message, PreparedChat
from caravan.llama.vocabulary import Vocabulary
from caravan.server.dialects.conversation import prepare, shown_text
from caravan.server.errors import TooLongError
from caravan.server.generation.truncation import Truncation, prompt_budget
from caravan.server.models import ServedModel

_SAMPLE_CHARS = 256
_MARKUP_TOKENS = 4  # that a template puts around a message
_ESTIMATE_MARGIN = 1.5  # a cut that leaves this much more than fits is not worth rendering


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
    budget = prompt_budget(context_tokens, max_tokens, most_tokens)
    messages = request.messages
    for kept in _ever_shorter(model, request, budget):
        try:
            chat = prepare(model, replace(request, messages=kept), context_tokens, field, budget)
        except TooLongError:
            continue
        return chat, Truncation(len(messages) - len(kept))
    # The last turn is never cut, even if it leaves the reply less room than it should have.
    limit = context_tokens if most_tokens == -1 else min(most_tokens, context_tokens)
    try:
        chat = prepare(model, replace(request, messages=kept), context_tokens, field, limit)
    except TooLongError as error:
        error.message += " Older messages were dropped, but the last turn is never cut."
        raise
    return chat, Truncation(len(messages) - len(kept))


def _ever_shorter(
    model: ServedModel, request: ChatRequest, budget: int
) -> Iterator[Sequence[Message]]:
    """The whole conversation first, and its last turn last."""
    messages, vocabulary = request.messages, model.vocabulary
    yield messages
    starts = [i for i in range(1, len(messages)) if _may_begin(messages[i - 1], messages[i])]
    if not starts:
        return
    fixed = [m["content"] for m in takewhile(_is_system, messages)] or [model.system_prompt or ""]
    fixed += [msgspec.json.encode(tool).decode() for tool in request.tools or ()]
    room = max(1, budget - sum(_estimate(vocabulary, text) for text in fixed))
    sizes = (0 if _is_system(m) else _estimate(vocabulary, shown_text(m)) for m in messages)
    before = list(accumulate(sizes, initial=0))
    step, passed = max(1, room // 2), 0
    for start in starts[:-1]:
        if before[start] // step > passed:
            passed = before[start] // step
            if before[-1] - before[start] <= _ESTIMATE_MARGIN * room:
                yield _from(messages, start)
    yield _from(messages, starts[-1])


def _may_begin(before: Message, message: Message) -> bool:
    """A turn, or a step of an agent's work. No call is parted from its result."""
    return message["role"] == "user" or (message["role"], before["role"]) == ("assistant", "tool")


def _from(messages: Sequence[Message], start: int) -> list[Message]:
    """System messages stay, and so does the user's message that an agent is still working on."""
    users = (i for i in range(start, -1, -1) if messages[i]["role"] == "user")
    task = next(users, None)
    return [m for i, m in enumerate(messages) if i >= start or i == task or _is_system(m)]


def _is_system(message: Message) -> bool:
    return bool(message["role"] == "system")


def _estimate(vocabulary: Vocabulary, text: str) -> int:
    """Its tokens, from its beginning. It only has to come out the same on every turn."""
    sample = text[:_SAMPLE_CHARS]
    return _MARKUP_TOKENS + len(vocabulary.tokenize(sample)) * len(text) // max(1, len(sample))
