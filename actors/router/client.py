"""The callers' end of the router's protocol. Calls outlast its restarts."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable

from msgspec import msgpack
from ray.exceptions import RayTaskError

from caravan.actors.handle import UNREACHABLE, Handle, Method, P, R
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.pending import ASK_AGAIN
from caravan.cluster.gateway import UnavailableError
from caravan.cluster.routing.messages import (
    HEARTBEAT_MS,
    Assignment,
    Instructions,
    Refusal,
    Report,
    ReportQueue,
    RouteRequest,
)

ROUTER_NAME = "router-{}"  # one for each Serve application
RESTART_S = 120.0
INGRESS_HEARTBEAT_S = 2.0  # an ingress with requests in the queue says this often that it is alive
_RETRY_S = 0.1
_REPORT_TIMEOUT_S = 5.0
_ABSENT = "the router is not running"

FindRouter = Callable[[], Awaitable[Handle]]

_decode_answer = msgpack.Decoder(Assignment | Refusal).decode
_decode_instructions = msgpack.Decoder(Instructions).decode


class RouterClient:
    """It reaches the router only through `find`, so it runs as well without Ray."""

    def __init__(self, find: FindRouter) -> None:
        self._find = find
        self._id = uuid.uuid4().hex
        self._router: Handle | None = None
        self._open_requests = 0
        self._search: asyncio.Task[None] | None = None
        self._heartbeats: asyncio.Task[None] | None = None

    async def assign(self, request: RouteRequest) -> Assignment | Refusal:
        """Waits in the router's queue, and leaves it when cancelled."""
        self._open_requests += 1
        if self._heartbeats is None or self._heartbeats.done():
            self._heartbeats = asyncio.create_task(self._beat())
        try:
            payload = msgpack.encode(request)
            while (answer := await self.call(RouterActor.assign, payload, self._id)) == ASK_AGAIN:
                pass
        except asyncio.CancelledError:
            self.withdraw(request)
            raise
        finally:
            self._open_requests -= 1
        decoded: Assignment | Refusal = _decode_answer(answer)
        return decoded

    def withdraw(self, request: RouteRequest) -> None:
        self.tell(RouterActor.withdraw, request.model, request.id)

    async def call(self, method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Raises UnavailableError when there has been no router for `RESTART_S`."""
        while True:
            with contextlib.suppress(UnavailableError):
                if self._router is not None or self._search is None:
                    return await self.call_once(method, *args, **kwargs)
            # One search for all: a full queue of requests that each looked would slow the restart.
            if self._search is None or self._search.done():
                self._search = asyncio.create_task(self._find_again())
            if not (await asyncio.wait([self._search], timeout=RESTART_S))[0]:
                raise UnavailableError(_ABSENT)

    async def call_once(self, method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Raises UnavailableError when there is no router now."""
        router = self._router
        try:
            if router is None:
                router = self._router = await self._find()
            return await router.call(method, *args, **kwargs)
        except RayTaskError:
            raise  # it answered, and would answer the same again
        except UNREACHABLE as error:
            if self._router is router:
                self._router = None
            raise UnavailableError(_ABSENT) from error

    def tell(self, method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls the present router, if there is one, without waiting or trying again."""
        if self._router is not None:
            self._router.call(method, *args, **kwargs)

    async def _find_again(self) -> None:
        while self._router is None:
            await asyncio.sleep(_RETRY_S)
            with contextlib.suppress(*UNREACHABLE):
                self._router = await self._find()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(INGRESS_HEARTBEAT_S)
            if not self._open_requests:
                return
            self.tell(RouterActor.heartbeat, self._id)


class Reporter:
    """Keeps the router informed. It runs on the event loop, so a long step cannot stop it."""

    def __init__(
        self, find: FindRouter, first: Report, apply: Callable[[Instructions], None]
    ) -> None:
        self.queue = ReportQueue(first)
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self._run(find, apply))

    def check(self) -> None:
        """An actor that has stopped reporting would never get work again."""
        if self._task.done():
            self._task.result()

    def post(self, report: Report) -> None:
        self.queue.post(report)
        self._news.set()

    async def _run(self, find: FindRouter, apply: Callable[[Instructions], None]) -> None:
        router = None
        while True:
            self._news.clear()
            payload = msgpack.encode(self.queue.take())
            try:
                router = router or await find()
                async with asyncio.timeout(_REPORT_TIMEOUT_S):
                    answer = await router.call(RouterActor.report, payload)
            except UNREACHABLE:
                router = None
                await asyncio.sleep(_RETRY_S)
                continue
            apply(_decode_instructions(answer))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), HEARTBEAT_MS / 1000)
