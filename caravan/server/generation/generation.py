"""A job while it runs: its sequences go to the cluster, and updates of its choices come back."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from caravan.cluster.gateway import Gateway
from caravan.cluster.messages import Prefilled, Progress
from caravan.server.errors import ApiError
from caravan.server.generation.choice import Choice, Update
from caravan.server.generation.job import Job, Tenant
from caravan.server.models import ServedModel
from caravan.server.monitoring.record import RequestRecord

_SLICE_S = 0.005  # of work on one request's events, after which the others have a turn


class RequestContext(NamedTuple):
    """What a request is served with, apart from its body."""

    model: ServedModel
    tenant: Tenant
    gateway: Gateway
    record: RequestRecord
    stores_responses: bool


class PromptProgress(NamedTuple):
    choice: Choice
    prefilled: Prefilled


class Generation:
    def __init__(self, job: Job, context_tokens: int, context: RequestContext) -> None:
        self.job = job
        self.context = context
        self.record = context.record
        self.record.truncated = str(job.truncation)
        self.created = int(time.time())
        self.context_is_guessed = False  # no replica has confirmed `context_tokens` yet
        self.on_end: Callable[[], None] = lambda: None  # however it ends, once it has begun
        # While an encoder is slow, `job` has placeholders for its files. This makes the real job.
        self.final_job: Callable[[], Awaitable[Job]] | None = None
        self._context_tokens = context_tokens
        self._gateway = context.gateway
        self._sequences = job.sequences(context_tokens, context.tenant)
        self.choices = [Choice(i, sequence, job) for i, sequence in enumerate(self._sequences)]
        ids = [sequence.id for sequence in self._sequences] if job.prompt_logprobs else []
        self._scorers = {own: ids[i - i % job.n] for i, own in enumerate(ids)}
        self._held: dict[str, list[Progress]] = {scorer: [] for scorer in ids[:: job.n]}

    async def updates(self) -> AsyncGenerator[Update | PromptProgress | None]:
        """Runs the job. Closing this ends it.

        None says that a wait comes next, so a stream should send what it has. The first comes
        when a target has taken the request.
        """
        if self.final_job:
            waiting_s = time.monotonic()
            self._take(await self.final_job())
            self.record.waited_s += time.monotonic() - waiting_s
        job, record = self.job, self.record
        running = {choice.sequence.id: choice for choice in self.choices}
        record.submitted_s, record.generates = time.monotonic(), job.model.task == "generate"
        files = job.chat.attachments if job.chat else job.attachments
        try:
            with closing(self._gateway.start(job.model.key, self._sequences, files)) as run:
                record.placements = run.placements
                if self.context_is_guessed:
                    context_tokens = await self._gateway.context_tokens(job.model.key)
                    job.room_after(max(job.prompts, key=len), context_tokens)
                await run.placed()
                while running:
                    yield None
                    if not (events := await run.next()):
                        raise _failure("The reply ended before it was finished")
                    if job.reports_prefill:
                        for progress in _prompt_progress(events, running):
                            yield progress
                        if not (events := [event for event in events if not event.prefilled]):
                            continue
                    record.arrived(events)
                    pause_s = time.monotonic() + _SLICE_S
                    for event in self._scored_first(events) if job.prompt_logprobs else events:
                        if time.monotonic() > pause_s:
                            yield None
                            await asyncio.sleep(0)
                            pause_s = time.monotonic() + _SLICE_S
                        if event.id not in running:  # on its way when a stop string ended it
                            continue
                        if event.bad_request:
                            raise ApiError(event.error)
                        if event.finish == "error":
                            raise _failure(event.error or "Generation failed")
                        update = running[event.id].advance(event)
                        if update.choice.finish:
                            del running[event.id]
                            if not event.finish:
                                run.stop(event.id)
                        yield update
        finally:
            self._fill_record()
            self.on_end()

    def _take(self, job: Job) -> None:
        """Formatters hold the choices, so those stay. The job differs only in its prompts."""
        self.job, self.record.truncated = job, str(job.truncation)
        self._sequences = job.sequences(self._context_tokens, self.context.tenant)
        for choice, sequence in zip(self.choices, self._sequences, strict=True):
            choice.sequence = sequence

    def _scored_first(self, events: list[Progress]) -> Iterator[Progress]:
        """Only a prompt's first choice has its logprobs, so the others' events wait for that."""
        for event in events:
            scorer = self._scorers[event.id]
            if scorer not in self._held or event.error:
                yield event
            elif event.id == scorer:
                yield from (event, *self._held.pop(scorer))
            else:
                self._held[scorer].append(event)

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

    def _fill_record(self) -> None:
        record, choices = self.record, self.choices
        record.prompt_tokens, record.cached_tokens = self.prompt_tokens, self.cached_tokens
        record.generated_tokens = self.completion_tokens
        record.accepted_tokens = sum(choice.accepted_tokens for choice in choices)
        record.rejected_tokens = sum(choice.rejected_tokens for choice in choices)
        finishes = {choice.finish for choice in choices}
        record.finish = (
            "abort" if None in finishes else "length" if "length" in finishes else "stop"
        )


def _prompt_progress(
    events: list[Progress], running: dict[str, Choice]
) -> Iterator[PromptProgress]:
    """A target reports before each chunk. A sequence's first other event means that all is read."""
    for event in events:
        if choice := running.get(event.id):
            if event.prefilled:
                yield PromptProgress(choice, event.prefilled)
            elif event.cached_tokens is not None and not event.error:
                whole = Prefilled(event.cached_tokens, len(choice.sequence.prompt))
                yield PromptProgress(choice, whole)


def _failure(message: str) -> ApiError:
    return ApiError(message, status=500, code="server_error")
