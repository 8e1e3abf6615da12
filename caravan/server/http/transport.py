"""Carries a run to its client: refusals, heartbeats, disconnects and errors."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from caravan.cluster.gateway import Gateway, Run
from caravan.cluster.messages import Progress, Sequence
from caravan.server.errors import ApiError
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Reply, merge, raise_if_failed
from caravan.server.http.responses import as_api_error, error_response, json_response, note_error
from caravan.server.monitoring.record import RECORD, RequestRecord

HEARTBEAT_S = 10.0  # also how long a stream's headers wait, so that a refusal can be a status
_INLINE_TOKENS = 4096  # a larger body of logprobs or vectors is written in a thread


class RunResponse(Response, ABC):
    """Starts its run only when it is sent, so that no path leaves one open."""

    def __init__(self, gateway: Gateway, model: str, sequences: list[Sequence]) -> None:
        super().__init__()
        self._start = partial(gateway.start, model, sequences)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope[RECORD]
        self._open_record(record)
        try:
            run = self._start()
        except Exception as error:
            return await error_response(error, scope)(scope, receive, send)
        record.placements = run.placements
        work = asyncio.create_task(self._answer(run, scope, receive, send))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            while not (work.done() or gone.done()):
                timeout_s = await self._keep_alive(run, send)
                await asyncio.wait((work, gone), timeout=timeout_s, return_when="FIRST_COMPLETED")
            if work.done():
                work.result()
        except OSError:
            pass  # how some servers report a write to a client that has left
        finally:
            work.cancel()
            gone.cancel()
            run.close()
            self._close_record()
        return None

    def _open_record(self, record: RequestRecord) -> None:
        self._record = record
        record.submitted_s = monotonic()

    def _close_record(self) -> None:
        """Before the last write, and again at the end, for a client that has left."""
        record = self._record
        if record.error:  # a refusal, or a prompt that proved too long, is no failure of the run
            record.finish = "error" if record.error_status == 500 else ""
        else:
            record.finish = record.finish or "abort"

    async def _answer(self, run: Run, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(run, send)
        except Exception as error:
            response = error_response(error, scope)
        if response is not None:
            self._close_record()
            response.raw_headers += _replica_header(run)
            await response(scope, receive, send)

    @abstractmethod
    async def _respond(self, run: Run, send: Send) -> Response | None:
        """Return the response, or None after sending it."""

    async def _keep_alive(self, run: Run, send: Send) -> float | None:
        """Return the seconds until it wants to be called again."""
        return None


class VectorsResponse(RunResponse):
    """Embeddings or scores: `write` gets the vectors in the order of the sequences."""

    def __init__(
        self,
        gateway: Gateway,
        model: str,
        sequences: list[Sequence],
        write: Callable[[list[bytes]], object],
    ) -> None:
        super().__init__(gateway, model, sequences)
        self._ids = [sequence.id for sequence in sequences]
        self._prompt_tokens = sum(len(sequence.prompt) for sequence in sequences)
        self._write = write

    async def _respond(self, run: Run, send: Send) -> Response:
        vectors: dict[str, bytes] = {}
        self._record.prompt_tokens = self._prompt_tokens
        while events := await run.next():
            self._record.arrived(events)
            for progress in events:
                raise_if_failed(progress)
                if progress.embedding:
                    vectors[progress.id] = progress.embedding
        self._record.finish = "stop"
        ordered = [vectors[sequence_id] for sequence_id in self._ids]
        return await _written(lambda: self._write(ordered), sum(map(len, ordered)) // 16)


class ReplyResponse(RunResponse):
    def __init__(self, gateway: Gateway, reply: Reply) -> None:
        self._reply = reply
        self._generation = reply.generation
        super().__init__(gateway, self._generation.job.model.name, self._generation.sequences)

    def _open_record(self, record: RequestRecord) -> None:
        super()._open_record(record)
        self._generation.record, record.generates = record, True

    def _close_record(self) -> None:
        self._generation.fill_record()
        super()._close_record()

    async def _next(self, run: Run) -> list[Progress]:
        if events := await run.next():
            self._record.arrived(events)
            return events
        raise ApiError("The reply ended before it was finished", status=500, code="server_error")

    def _advance(self, run: Run, progress: Progress) -> Update | None:
        update = self._generation.advance(progress)
        if update and update.choice.finish and not progress.finish:
            run.stop(progress.id)
        return update

    async def _respond(self, run: Run, send: Send) -> Response | None:
        generation = self._generation
        updates: list[Update] = []
        while generation.running:
            for progress in await self._next(run):
                if update := self._advance(run, progress):
                    updates.append(update)
        tokens = generation.completion_tokens + generation.prompt_tokens
        return await _written(
            lambda: self._reply.whole(merge(generation.choices, updates)),
            0 if generation.job.logprobs is None else tokens * (1 + generation.job.logprobs),
        )


class StreamResponse(ReplyResponse):
    """One write for each batch of events, and one timer for the whole stream."""

    def __init__(self, gateway: Gateway, reply: Reply, context_is_guessed: bool) -> None:
        super().__init__(gateway, reply)
        self._gateway = gateway
        self._context_is_guessed = context_is_guessed
        self._started = False
        self._opened = False
        self._ended = False
        self._written_at = monotonic()
        self._writing = asyncio.Lock()  # heartbeats come from another task

    async def _respond(self, run: Run, send: Send) -> None:
        out: list[bytes] = []
        try:
            if self._context_is_guessed:
                job = self._generation.job
                context_tokens = await self._gateway.context_tokens(job.model.name)
                job.room_after(max(job.prompts, key=len), context_tokens)
            await run.placed()
            if not self._started:
                await self._write(run, send, b"")
            while True:
                for progress in await self._next(run):
                    if update := self._advance(run, progress):
                        out.append(self._opening() + self._reply.events(update))
                if not self._generation.running:
                    break
                data = b"".join(out)
                out.clear()
                if data:
                    await self._write(run, send, data)
            out.append(self._reply.closing())
        except Exception as error:
            if not self._started:
                self._ended = True
                raise
            known = as_api_error(error)
            note_error(self._record, known)
            out.append(self._opening() + self._reply.failure(known))
        self._ended = True
        self._close_record()
        await self._write(run, send, b"".join(out), more=False)

    async def _keep_alive(self, run: Run, send: Send) -> float | None:
        due_s = self._written_at + HEARTBEAT_S - monotonic()
        if due_s > 0:
            return due_s
        if not (self._ended or self._writing.locked()):
            await self._write(run, send, self._opening() + self._reply.heartbeat())
        return HEARTBEAT_S

    def _opening(self) -> bytes:
        if self._opened:
            return b""
        self._opened = True
        return self._reply.opening()

    async def _write(self, run: Run, send: Send, data: bytes, *, more: bool = True) -> None:
        async with self._writing:
            if not self._started:
                self._started = True
                headers = [
                    (b"content-type", b"text/event-stream; charset=utf-8"),
                    (b"cache-control", b"no-cache"),
                    (b"x-accel-buffering", b"no"),
                    *_replica_header(run),
                ]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if data or not more:
                self._written_at = monotonic()
                await send({"type": "http.response.body", "body": data, "more_body": more})


async def _written(write: Callable[[], object], size_tokens: int) -> Response:
    if size_tokens <= _INLINE_TOKENS:
        return json_response(write())
    return await asyncio.to_thread(lambda: json_response(write()))


def _replica_header(run: Run) -> list[tuple[bytes, bytes]]:
    return [(b"x-caravan-replica", quote(run.replica, safe="/:@#").encode())] if run.replica else []


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
