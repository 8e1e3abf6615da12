"""A job while it runs, and what an API must provide to write it out."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

import msgspec

from caravan.cluster.messages import Progress, Sequence
from caravan.server.errors import ApiError, Json
from caravan.server.generation.choice import Choice, Update
from caravan.server.generation.job import Job
from caravan.server.monitoring.record import RequestRecord

encode = msgspec.json.Encoder().encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def raise_if_failed(progress: Progress) -> None:
    if progress.finish == "error":
        raise ApiError(progress.error or "Generation failed", status=500, code="server_error")


class Generation:
    def __init__(self, job: Job, context_tokens: int) -> None:
        self.job = job
        self.record = RequestRecord()  # the response puts its request's here
        self.created = int(time.time())
        self.started_at = time.monotonic()
        self.first_event_at = 0.0
        self.sequences: list[Sequence] = job.sequences(context_tokens)
        self.choices = [Choice(i, sequence, job) for i, sequence in enumerate(self.sequences)]
        self.running = {choice.sequence.id: choice for choice in self.choices}

    def advance(self, progress: Progress) -> Update | None:
        choice = self.running.get(progress.id)
        if choice is None:  # already on its way when a stop string ended the choice
            return None
        raise_if_failed(progress)
        self.first_event_at = self.first_event_at or time.monotonic()
        update = choice.advance(progress)
        if choice.finish:
            del self.running[progress.id]
        return update

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.job.prompts))

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, and its `n` choices reusing it from each other does not."""
        n = self.job.n
        groups = (self.choices[i : i + n] for i in range(0, len(self.choices), n))
        return sum(min(choice.cached_tokens for choice in group) for group in groups)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def fill_record(self) -> None:
        record, choices = self.record, self.choices
        record.prompt_tokens, record.cached_tokens = self.prompt_tokens, self.cached_tokens
        record.generated_tokens = self.completion_tokens
        record.accepted_tokens = sum(choice.accepted_tokens for choice in choices)
        record.rejected_tokens = sum(choice.rejected_tokens for choice in choices)
        if not self.running:
            record.finish = "length" if any(c.finish == "length" for c in choices) else "stop"

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(c.reasoning_tokens for c in self.choices),
                "accepted_prediction_tokens": sum(c.accepted_tokens for c in self.choices),
                "rejected_prediction_tokens": sum(c.rejected_tokens for c in self.choices),
            },
        }


class Reply(ABC):
    """Writes a generation in one API's words: as a stream of events, or else `whole`."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    def opening(self) -> bytes:
        """Sent with the first update or heartbeat."""
        return b""

    @abstractmethod
    def events(self, update: Update) -> bytes: ...

    def closing(self) -> bytes:
        return b""

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.for_openai())

    @abstractmethod
    def whole(self, updates: list[Update]) -> object:
        """The unstreamed body, from one update for each choice that holds all of it."""


def merge(choices: list[Choice], updates: Iterable[Update]) -> list[Update]:
    merged = [Update(choice, [], [], choice.tokens) for choice in choices]
    for update in updates:
        merged[update.choice.index].deltas += update.deltas
        merged[update.choice.index].scored += update.scored
    return merged
