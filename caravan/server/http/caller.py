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

_ROUTER_RETRY_S = 2.0  # after the router has failed to answer, before it is asked again
_REPORT_WAIT_S = 0.1  # the longest that a reply waits for the router to learn of its end


class Caller:
    """With a `cluster`, the router keeps the count. While it is away, this ingress does."""

    def __init__(self, tenant: Tenant, access: AccessConfig, cluster: Gateway | None) -> None:
        self.tenant = tenant
        self._limits = access.requests_per_minute, access.concurrent_requests
        self._cluster = cluster if any(self._limits) else None
        self._shares_open = bool(cluster and access.concurrent_requests)
        self._ingress = uuid.uuid4().hex
        self._fallback = Allowance()
        self._open = 0
        self._lock = asyncio.Lock()  # so that counts arrive in order
        self._retry_router_at_s = 0.0
        self._refreshing: asyncio.Task[None] | None = None
        self._reports: set[asyncio.Task[None]] = set()

    async def begin(self) -> None:
        """Count a request, or raise a 429."""
        if not any(self._limits):
            return
        async with self._lock:
            if refusal := await self._count(begins=True):
                wait_s = refusal.retry_after_s
                raise ApiError(
                    f"You are over your limit of {refusal.reason}. Try again in {wait_s}s.",
                    status=429,
                    code="rate_limit_exceeded",
                    headers={"retry-after": str(wait_s)},
                )
            self._open += 1
        if self._shares_open and (self._refreshing is None or self._refreshing.done()):
            self._refreshing = asyncio.create_task(self._refresh())

    async def end(self) -> None:
        self._open -= any(self._limits)
        if self._shares_open:
            # Waiting lets another ingress take the client's next request, but delays this reply.
            report = asyncio.create_task(self._report_open())
            self._reports.add(report)
            report.add_done_callback(self._reports.discard)
            await asyncio.wait([report], timeout=_REPORT_WAIT_S)

    async def _refresh(self) -> None:
        """The router forgets the open requests of an ingress that falls silent."""
        while self._open:
            await asyncio.sleep(FORGET_OPEN_S / 3)
            await self._report_open()

    async def _report_open(self) -> None:
        async with self._lock:
            await self._count(begins=False)

    async def _count(self, *, begins: bool) -> Refusal | None:
        call = AllowanceCall(self.tenant.name, self._ingress, self._open, begins, *self._limits)
        if self._cluster and monotonic() >= self._retry_router_at_s:
            with contextlib.suppress(UnavailableError):
                return await self._cluster.allowance(call)
            self._retry_router_at_s = monotonic() + _ROUTER_RETRY_S
        return self._fallback.answer(call, monotonic())
