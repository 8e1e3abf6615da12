"""One model's waiting asks. Tenants take turns, and each one's asks go in order of rank."""

from bisect import insort
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from caravan.cluster.routing.messages import Ask
from caravan.cluster.sequence import PRIORITY_STEP_MS


class _Queued(NamedTuple):
    rank: float
    ask: Ask


class FairQueue:
    """Start-time fair queueing, counted in sequences."""

    def __init__(self) -> None:
        self._lines: dict[str, list[_Queued]] = {}  # none is empty
        self._due: dict[str, int] = {}  # the round of each tenant's next turn
        self._round = 0

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def add(self, ask: Ask, now_ms: float) -> None:
        # A stream that has lost its target has waited its turn once already.
        rank = -inf if ask.resumed else now_ms + ask.priority * PRIORITY_STEP_MS
        if ask.tenant not in self._lines:  # idleness earns no turns
            self._due[ask.tenant] = max(self._due.get(ask.tenant, 0), self._round)
        line = self._lines.setdefault(ask.tenant, [])
        insort(line, _Queued(rank, ask), key=lambda queued: queued.rank)

    def is_over(self, limit: int, tenant: str) -> bool:
        """A queue that others have filled still has room for a tenant's equal share."""
        return len(self) > limit and len(self._lines.get(tenant, ())) * len(self._lines) > limit

    def in_turn(self) -> Iterator[Ask]:
        """The caller may `take` each ask as it is yielded."""
        passed = dict.fromkeys(self._lines, 0)

        def turn(tenant: str) -> tuple[bool, int]:
            return not self._lines[tenant][passed[tenant]].ask.resumed, self._due[tenant]

        while passed:
            tenant = min(passed, key=turn)
            line = self._lines[tenant]
            length = len(line)
            yield line[passed[tenant]].ask
            passed[tenant] += len(line) == length
            if passed[tenant] == len(line):
                del passed[tenant]

    def take(self, ask: Ask) -> None:
        self._remove_from(ask.tenant, ask.id)
        if not ask.resumed:
            self._round = max(self._round, self._due[ask.tenant])
            self._due[ask.tenant] += ask.sequences

    def remove(self, ask_id: str) -> None:
        for tenant in list(self._lines):
            self._remove_from(tenant, ask_id)

    def _remove_from(self, tenant: str, ask_id: str) -> None:
        line = self._lines[tenant]
        for index, queued in enumerate(line):
            if queued.ask.id == ask_id:
                del line[index]
                break
        if not line:
            del self._lines[tenant]
