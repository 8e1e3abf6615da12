"""From a request's bytes to its reply, apart from HTTP: parse, find the model, plan, write."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial
from time import monotonic

from caravan.cluster.gateway import Gateway
from caravan.cluster.media import Attachment
from caravan.server import limits
from caravan.server.catalog import Catalog
from caravan.server.dialects.body import Body, check_size, parse
from caravan.server.dialects.endpoint import AnyEndpoint, LocalEndpoint
from caravan.server.dialects.endpoints import ENDPOINTS
from caravan.server.dialects.parts import FileFinder
from caravan.server.errors import ApiError
from caravan.server.files.attaching import attach, placeholders
from caravan.server.files.sources import FileSource
from caravan.server.generation.generation import Generation, RequestContext
from caravan.server.generation.job import Job, Tenant
from caravan.server.generation.writers import Formatter, StreamWriter, encode, write_whole
from caravan.server.models import ServedModel
from caravan.server.monitoring.record import RequestRecord
from caravan.server.monitoring.recorder import Recorder

_LARGE_BODY_BYTES = 256 * 1024
_LONG_WAIT_S = 0.5
_BRIEF_WAIT_S = 1.0


class Service:
    def __init__(self, catalog: Catalog, gateway: Gateway, recorder: Recorder) -> None:
        self._catalog = catalog
        self._gateway = gateway
        self._recorder = recorder
        # Large requests queue behind each other, and so never hold up the ordinary ones.
        self._large = ThreadPoolExecutor(2, "caravan-large-request")
        self._ordinary = ThreadPoolExecutor(8, "caravan-request")

    def most_bytes(self, endpoint: AnyEndpoint) -> int:
        """The limit on a body, before its model is known."""
        takes_files = endpoint.find_files and self._catalog.may_take_files
        return limits.BODY_WITH_FILES_BYTES if takes_files else limits.BODY_BYTES

    async def prepare(
        self,
        endpoint: AnyEndpoint,
        data: bytes,
        tenant: Tenant,
        record: RequestRecord,
        on_long_wait: Callable[[], None] = lambda: None,
    ) -> bytes | Formatter | StreamWriter:
        """The reply itself, a job for `write_whole`, or a stream. No job has started yet."""
        in_thread = asyncio.get_running_loop().run_in_executor
        if len(data) > _LARGE_BODY_BYTES:
            threads, body = self._large, await in_thread(self._large, parse, data, endpoint.body)
        else:
            threads, body = self._ordinary, parse(data, endpoint.body)
        with _on_long_wait(on_long_wait):
            model = await self._catalog.load_and_find(body.model, endpoint.task)
            record.model, record.model_key = model.name, model.key
            if not model.modalities:
                check_size(len(data))
            stores = self._catalog.stores_responses
            context = RequestContext(model, tenant, self._gateway, record, stores)
            if (reply := await endpoint.prelude(body, context)) is not None:
                return encode(reply)
        sources = []
        if model.modalities and endpoint.find_files:
            sources = await in_thread(threads, _find_files, endpoint, body, model, len(data))
        attaching = partial(attach, sources, context, body.salt, self._catalog.media_hosts, threads)
        if isinstance(endpoint, LocalEndpoint):
            if sources:
                with _on_long_wait(on_long_wait):
                    body.attachments = await attaching()
            return await in_thread(threads, lambda: encode(endpoint.answer(body, model)))

        files = asyncio.create_task(attaching()) if sources else None
        if files:  # the request may fail first, and asyncio would log this task's unread error
            files.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            with _on_long_wait(on_long_wait):
                context_tokens, guessed = await self._wait_briefly(body, context, files)
            is_late = files is not None and not files.done()
            if files:
                body.attachments = placeholders(sources) if is_late else files.result()

            def plan() -> Formatter:
                job = endpoint.plan(body, model, context_tokens)
                generation = Generation(job, context_tokens, context)
                generation.context_is_guessed = guessed
                return endpoint.formatter(generation, body)

            formatter = await in_thread(threads, plan)
        except BaseException:
            if files:
                files.cancel()
            raise

        async def plan_again(files: asyncio.Task[list[Attachment]]) -> Job:
            body.attachments = await files
            return await in_thread(threads, endpoint.plan, body, model, context_tokens)

        if files and is_late:
            formatter.generation.final_job = partial(plan_again, files)
        return StreamWriter(formatter) if body.streams else formatter

    async def _wait_briefly(
        self, body: Body, context: RequestContext, files: asyncio.Task[list[Attachment]] | None
    ) -> tuple[int, bool]:
        """For the model's context and the files. Returns the first, and whether it is a guess.

        A model's first replica or its encoder may take minutes to load, and a stream owes
        heartbeats. But a prompt can be cut only to a context that is known.
        """
        may_guess, asked_s = body.streams and not body.truncates, monotonic()
        try:
            async with asyncio.timeout(_BRIEF_WAIT_S if may_guess else None):
                answer = await self._gateway.context_tokens(context.model.key), False
        except TimeoutError:
            answer = context.model.expected_context_tokens, True
        if files:
            await asyncio.wait([files], timeout=max(0, asked_s + _BRIEF_WAIT_S - monotonic()))
        context.record.waited_s = monotonic() - asked_s
        return answer

    async def call(self, path: str, data: bytes) -> AsyncGenerator[bytes]:
        """For callers inside Ray, where keys guard nothing: the reply's chunks, or an ApiError."""
        with self._recorder.recording(record := RequestRecord(path=path)):
            try:
                if (endpoint := next((e for e in ENDPOINTS if e.path == path), None)) is None:
                    raise ApiError(f"Not Found: POST {path}", status=404)
                check_size(len(data), self.most_bytes(endpoint))
                reply = await self.prepare(endpoint, data, Tenant(), record)
                if isinstance(reply, StreamWriter):
                    async with aclosing(reply.chunks()) as chunks:
                        async for chunk in chunks:
                            record.status = 200
                            yield chunk
                else:
                    whole = reply if isinstance(reply, bytes) else await write_whole(reply)
                    record.status = 200
                    if isinstance(whole, bytes):
                        yield whole
                    else:
                        async for piece in whole:
                            yield piece
            except Exception as error:
                known = record.fail(error)
                record.status = known.status
                raise known from None


def _find_files(
    endpoint: AnyEndpoint, body: Body, model: ServedModel, size_bytes: int
) -> list[FileSource]:
    assert endpoint.find_files
    endpoint.find_files(body, files := FileFinder(model))
    own_chars = max(0, sum(len(source.text) for source in files.sources) - body.stored_file_chars)
    check_size(size_bytes - own_chars, what="body, apart from its images and sounds,")
    return files.sources


@contextmanager
def _on_long_wait(act: Callable[[], None]) -> Iterator[None]:
    timer = asyncio.get_running_loop().call_later(_LONG_WAIT_S, act)
    try:
        yield
    finally:
        timer.cancel()
