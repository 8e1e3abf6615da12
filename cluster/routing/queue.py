"""One model's waiting requests. Tenants take turns, and each one's requests go in order of rank."""

from bisect import insort
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from caravan.cluster.messages import PRIORITY_STEP_MS
from caravan.cluster.routing.messages import RouteRequest


class _Queued(NamedTuple):
    rank: float
    request: RouteRequest


class FairQueue:
    """Start-time fair queueing, counted in sequences."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, list[_Queued]] = {}  # none is empty
        self._due: dict[str, int] = {}  # the round of each tenant's next turn
        self._round = 0

    def __len__(self) -> int:
        return sum(map(len, self._by_tenant.values()))

    def add(self, request: RouteRequest, now_ms: float) -> None:
        # A stream that has lost its target has waited its turn once already.
        rank = -inf if request.resumed else now_ms + request.priority * PRIORITY_STEP_MS
        if request.tenant not in self._by_tenant:  # a tenant saves up no turns while it is idle
            self._due[request.tenant] = max(self._due.get(request.tenant, 0), self._round)
        line = self._by_tenant.setdefault(request.tenant, [])
        insort(line, _Queued(rank, request), key=lambda queued: queued.rank)

    def is_over(self, limit: int, tenant: str) -> bool:
        """A queue that others have filled still has room for a tenant's equal share."""
        return (
            len(self) > limit
            and len(self._by_tenant.get(tenant, ())) * len(self._by_tenant) > limit
        )

    def tokens(self) -> tuple[int, int]:
        """The tokens of the queued prompts, and of their expected replies."""
        requests = [queued.request for line in self._by_tenant.values() for queued in line]
        output_tokens = sum(request.sequences * request.output_tokens for request in requests)
        return sum(request.prompt_tokens for request in requests), output_tokens

    def in_turn(self) -> Iterator[RouteRequest]:
        """The caller may `take` each request as it is yielded."""
        passed = dict.fromkeys(self._by_tenant, 0)  # requests that were yielded and not taken

        def turn(tenant: str) -> tuple[bool, int]:
            return not self._by_tenant[tenant][passed[tenant]].request.resumed, self._due[tenant]

        while passed:
            tenant = min(passed, key=turn)
            line = self._by_tenant[tenant]
            length = len(line)
            yield line[passed[tenant]].request
            passed[tenant] += len(line) == length
            if passed[tenant] == len(line):
                del passed[tenant]

    def take(self, request: RouteRequest) -> None:
        self._remove_from(request.tenant, request.id)
        if not request.resumed:
            self._round = max(self._round, self._due[request.tenant])
            self._due[request.tenant] += request.sequences

    def remove(self, request_id: str) -> None:
        for tenant in list(self._by_tenant):
            self._remove_from(tenant, request_id)

    def _remove_from(self, tenant: str, request_id: str) -> None:
        line = self._by_tenant[tenant]
        for index, queued in enumerate(line):
            if queued.request.id == request_id:
                del line[index]
                break
        if not line:
            del self._by_tenant[tenant]
