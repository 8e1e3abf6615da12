"""The way of a POST: read, parse, find the model, prepare in a thread, respond."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from caravan.cluster.gateway import Gateway
from caravan.cluster.specs import Task
from caravan.server.dialects.body import B, parse, read_bytes
from caravan.server.errors import Json
from caravan.server.generation.generation import Generation, Reply
from caravan.server.generation.job import GenerationBody, Job
from caravan.server.http.access import CALLER
from caravan.server.http.callers import CallerGateway
from caravan.server.http.responses import error_response
from caravan.server.http.transport import ReplyResponse, StreamResponse
from caravan.server.models import Catalog, ServedModel
from caravan.server.monitoring.record import RECORD, RequestRecord

G = TypeVar("G", bound=GenerationBody)

_LARGE_BODY_BYTES = 256 * 1024
_CONTEXT_WAIT_S = 1.0


@dataclass(frozen=True)
class Target:
    """Where a request goes."""

    gateway: Gateway
    model: ServedModel
    context_tokens: int  # zero for a route that needs no replica
    context_is_guessed: bool = False


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    path: str
    summary: str
    body: type[B]
    prepare: Callable[[B, Target], Response]  # may block
    task: Task | None  # None takes any model
    example: Json
    needs_replica: bool = True


def generating(
    path: str,
    summary: str,
    body: type[G],
    plan: Callable[[G, ServedModel, int], Job],
    reply: Callable[[Generation], Reply],
    example: Json,
) -> Endpoint[G]:
    def prepare(request: G, target: Target) -> Response:
        job = plan(request, target.model, target.context_tokens)
        writer = reply(Generation(job, target.context_tokens))
        if request.stream:
            return StreamResponse(target.gateway, writer, target.context_is_guessed)
        return ReplyResponse(target.gateway, writer)

    return Endpoint(path, summary, body, prepare, "generate", example)


class Service:
    def __init__(self, catalog: Catalog, gateway: Gateway) -> None:
        self._catalog = catalog
        self._gateway = gateway
        # Large requests queue behind each other, and so never hold up the ordinary ones.
        self._large = ThreadPoolExecutor(2, "caravan-large-request")
        self._ordinary = ThreadPoolExecutor(8, "caravan-request")

    def handler(self, endpoint: Endpoint[Any]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            caller = request.scope[CALLER]
            gateway = CallerGateway(self._gateway, caller) if caller.tenant else self._gateway
            try:
                data = await read_bytes(request)
                return await self._respond(endpoint, gateway, data, request.scope[RECORD])
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return error_response(error, request.scope)

        return handle

    async def _respond(
        self, endpoint: Endpoint[B], gateway: Gateway, data: bytes, record: RequestRecord
    ) -> Response:
        in_thread = asyncio.get_running_loop().run_in_executor
        if len(data) > _LARGE_BODY_BYTES:
            threads, body = self._large, await in_thread(self._large, parse, data, endpoint.body)
        else:
            threads, body = self._ordinary, parse(data, endpoint.body)
        model = self._catalog.find(body.model, endpoint.task)
        target = Target(gateway, model, 0)
        record.model = model.name
        if endpoint.needs_replica:
            asked_s = monotonic()
            target = await _with_context(target, isinstance(body, GenerationBody) and body.stream)
            record.waited_s = monotonic() - asked_s
        return await in_thread(threads, endpoint.prepare, body, target)


async def _with_context(target: Target, streams: bool) -> Target:
    """A model's first replica may take minutes to load, and a stream owes heartbeats meanwhile."""
    gateway, model = target.gateway, target.model
    try:
        async with asyncio.timeout(_CONTEXT_WAIT_S if streams else None):
            return Target(gateway, model, await gateway.context_tokens(model.name))
    except TimeoutError:
        return Target(gateway, model, model.expected_context_tokens, context_is_guessed=True)
