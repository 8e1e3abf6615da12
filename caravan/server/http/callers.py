"""Whoever holds one key: their allowance, and their own view of the cluster."""

import math
from time import monotonic

from msgspec.structs import replace

from caravan.cluster.gateway import Gateway, Run
from caravan.cluster.messages import Sequence
from caravan.cluster.status import ClusterStatus
from caravan.config.schema import AccessConfig
from caravan.server.errors import ApiError


class Caller:
    def __init__(self, tenant: str, access: AccessConfig) -> None:
        self.tenant = tenant  # empty when there is nobody to be told apart from
        self.salt = "" if access.share_cache else tenant
        self._most_open = access.concurrent_requests or math.inf
        self._per_minute = access.requests_per_minute
        self._open = 0
        self._credit = 60.0 * (self._per_minute or 0)  # a request costs 60
        self._refilled_s = monotonic()

    def begin(self) -> None:
        """Count a request, or raise a 429, which costs nothing."""
        if self._open >= self._most_open:
            raise _over_limit(f"{self._most_open} requests at once", 1)
        if per_minute := self._per_minute:
            now_s = monotonic()
            earned = (now_s - self._refilled_s) * per_minute
            self._credit, self._refilled_s = min(60 * per_minute, self._credit + earned), now_s
            if self._credit < 60:
                wait_s = math.ceil((60 - self._credit) / per_minute)
                raise _over_limit(f"{per_minute} requests a minute", wait_s)
            self._credit -= 60
        self._open += 1

    def end(self) -> None:
        self._open -= 1


class CallerGateway:
    """Marks each sequence as its caller's, after all that a request has a say in."""

    def __init__(self, gateway: Gateway, caller: Caller) -> None:
        self._gateway = gateway
        self._caller = caller

    def start(self, model: str, sequences: list[Sequence]) -> Run:
        tenant, salt = self._caller.tenant, self._caller.salt
        # Every tenant's name has one length, so no salt of a client's can spell another's.
        marked = [replace(s, tenant=tenant, cache_salt=salt + s.cache_salt) for s in sequences]
        return self._gateway.start(model, marked)

    async def context_tokens(self, model: str) -> int:
        return await self._gateway.context_tokens(model)

    async def status(self) -> ClusterStatus:
        return await self._gateway.status()


def _over_limit(limit: str, wait_s: int) -> ApiError:
    return ApiError(
        f"You are over your limit of {limit}. Try again in {wait_s}s.",
        status=429,
        code="rate_limit_exceeded",
        headers={"retry-after": str(wait_s)},
    )
