"""Whoever holds one key, and their limits."""

import asyncio
import contextlib
import uuid
from time import monotonic

from caravan.cluster.gateway import Gateway, UnavailableError
from caravan.cluster.routing.allowance import FORGET_OPEN_S, Allowance, AllowanceCall
from caravan.cluster.routing.messages import Refusal
from caravan.config.access import AccessConfig
from caravan.server.errors import ApiError
from caravan.server.generation.job import Tenant

_ALONE_S = 2.0  # after the router has failed to answer, before it is asked again
_TELLING_S = 0.1


class Caller:
    """With a `cluster`, the router keeps the count. While it is away, this ingress does."""

    def __init__(self, tenant: Tenant, access: AccessConfig, cluster: Gateway | None) -> None:
        self.tenant = tenant
        self._limits = access.requests_per_minute, access.concurrent_requests
        self._cluster = cluster if any(self._limits) else None
        self._shares_open = bool(cluster and access.concurrent_requests)
        self._ingress = uuid.uuid4().hex
        self._own = Allowance()
        self._open = 0
        self._asking = asyncio.Lock()  # so that counts arrive in order
        self._alone_until_s = 0.0
        self._reminding: asyncio.Task[None] | None = None
        self._telling: set[asyncio.Task[None]] = set()

    async def begin(self) -> None:
        """Count a request, or raise a 429."""
        if not any(self._limits):
            return
        async with self._asking:
            if refusal := await self._ask(begins=True):
                wait_s = refusal.retry_after_s
                raise ApiError(
                    f"You are over your limit of {refusal.reason}. Try again in {wait_s}s.",
                    status=429,
                    code="rate_limit_exceeded",
                    headers={"retry-after": str(wait_s)},
                )
            self._open += 1
        if self._shares_open and (self._reminding is None or self._reminding.done()):
            self._reminding = asyncio.create_task(self._remind())

    async def end(self) -> None:
        self._open -= any(self._limits)
        if self._shares_open:
            # Waiting lets another ingress take the client's next request, but delays this reply.
            telling = asyncio.create_task(self._tell())
            self._telling.add(telling)
            telling.add_done_callback(self._telling.discard)
            await asyncio.wait([telling], timeout=_TELLING_S)

    async def _remind(self) -> None:
        while self._open:
            await asyncio.sleep(FORGET_OPEN_S / 3)
            await self._tell()

    async def _tell(self) -> None:
        async with self._asking:
            await self._ask(begins=False)

    async def _ask(self, *, begins: bool) -> Refusal | None:
        call = AllowanceCall(self.tenant.name, self._ingress, self._open, begins, *self._limits)
        if self._cluster and monotonic() >= self._alone_until_s:
            with contextlib.suppress(UnavailableError):
                return await self._cluster.allowance(call)
            self._alone_until_s = monotonic() + _ALONE_S
        return self._own.answer(call, monotonic())
