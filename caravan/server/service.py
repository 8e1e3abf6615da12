"""From a request's bytes to its reply, apart from HTTP: parse, find the model, plan, write."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from time import monotonic

from caravan.cluster.gateway import Gateway
from caravan.server.catalog import Catalog
from caravan.server.dialects.body import check_size, parse
from caravan.server.dialects.endpoint import AnyEndpoint, LocalEndpoint
from caravan.server.dialects.endpoints import ENDPOINTS
from caravan.server.errors import ApiError
from caravan.server.generation.generation import Generation, RequestContext
from caravan.server.generation.job import Tenant
from caravan.server.generation.writers import Formatter, StreamWriter, encode, write_whole
from caravan.server.monitoring.record import RequestRecord
from caravan.server.monitoring.recorder import Recorder

_LARGE_BODY_BYTES = 256 * 1024
_LONG_WAIT_S = 0.5
_CONTEXT_WAIT_S = 1.0


class Service:
    def __init__(self, catalog: Catalog, gateway: Gateway, recorder: Recorder) -> None:
        self._catalog = catalog
        self._gateway = gateway
        self._recorder = recorder
        # Large requests queue behind each other, and so never hold up the ordinary ones.
        self._large = ThreadPoolExecutor(2, "caravan-large-request")
        self._ordinary = ThreadPoolExecutor(8, "caravan-request")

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
            stores = self._catalog.stores_responses
            context = RequestContext(model, tenant, self._gateway, record, stores)
            if (reply := await endpoint.prelude(body, context)) is not None:
                return encode(reply)
        if isinstance(endpoint, LocalEndpoint):
            return await in_thread(threads, lambda: encode(endpoint.answer(body, model)))

        # A model's first replica may take minutes to load, and a stream owes heartbeats. But a
        # prompt can be cut only to a context that is known.
        may_guess, asked_s = body.streams and not body.truncates, monotonic()
        try:
            with _on_long_wait(on_long_wait):
                async with asyncio.timeout(_CONTEXT_WAIT_S if may_guess else None):
                    context_tokens, guessed = await self._gateway.context_tokens(model.key), False
        except TimeoutError:
            context_tokens, guessed = model.expected_context_tokens, True
        record.waited_s = monotonic() - asked_s

        def plan() -> Formatter:
            job = endpoint.plan(body, model, context_tokens)
            generation = Generation(job, context_tokens, context)
            generation.context_is_guessed = guessed
            return endpoint.formatter(generation, body)

        formatter = await in_thread(threads, plan)
        return StreamWriter(formatter) if body.streams else formatter

    async def call(self, path: str, data: bytes) -> AsyncGenerator[bytes]:
        """For callers inside Ray, where keys guard nothing: the reply's chunks, or an ApiError."""
        with self._recorder.recording(record := RequestRecord(path=path)):
            try:
                if (endpoint := next((e for e in ENDPOINTS if e.path == path), None)) is None:
                    raise ApiError(f"Not Found: POST {path}", status=404)
                check_size(len(data))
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


@contextmanager
def _on_long_wait(act: Callable[[], None]) -> Iterator[None]:
    timer = asyncio.get_running_loop().call_later(_LONG_WAIT_S, act)
    try:
        yield
    finally:
        timer.cancel()
