"""The calls to the router's `assign` that wait for a target, and the ingresses that made them."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import msgpack

from caravan.actors.worker import clock_ms
from caravan.cluster.routing.messages import Assignment, RouteRequest
from caravan.cluster.routing.router import SILENCE_MS, QueueFullError, Router

ASK_AGAIN = b""  # the answer that has an ingress repeat its call


class PendingCall(NamedTuple):
    request: RouteRequest
    ingress: str
    since_ms: float
    answer: asyncio.Future[bytes]


class PendingCalls:
    """Each request in the router's queues has one call here, which ends when it leaves them."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._calls: dict[str, PendingCall] = {}  # by request id, oldest first
        self._heard_ms: dict[str, float] = {}  # by ingress

    def add(self, request: RouteRequest, ingress: str, now_ms: float) -> asyncio.Future[bytes]:
        """The answer is there at once if a target has room. May raise `QueueFullError`."""
        if request.id in self._calls:  # the call was repeated over a broken connection
            self.dismiss(request.model, request.id)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._heard_ms[ingress] = now_ms
        self._calls[request.id] = PendingCall(request, ingress, now_ms, answer)
        try:
            self._answer(self._router.route(request, now_ms))
        except QueueFullError:
            del self._calls[request.id]
            raise
        return answer

    def dispatch(self, model: str) -> None:
        """Answers the model's calls for which a target now has room."""
        self._answer(self._router.dispatch(model, clock_ms()))

    def dismiss(self, model: str, request_id: str, answer: bytes = ASK_AGAIN) -> None:
        """Takes a request out of the queue, or ends its reservation if it has been assigned."""
        self._router.withdraw(model, request_id)
        if call := self._calls.pop(request_id, None):
            call.answer.set_result(answer)

    def dismiss_if(self, test: Callable[[PendingCall], bool], answer: bytes = ASK_AGAIN) -> None:
        for call in list(filter(test, self._calls.values())):
            self.dismiss(call.request.model, call.request.id, answer)

    def heartbeat(self, ingress: str) -> None:
        self._heard_ms[ingress] = clock_ms()

    def expire(self, now_ms: float) -> None:
        """Each request of a dead ingress would reserve a place that nobody comes to take."""
        if dead := {i for i, heard_ms in self._heard_ms.items() if now_ms - heard_ms > SILENCE_MS}:
            self._heard_ms = {i: ms for i, ms in self._heard_ms.items() if i not in dead}
            self.dismiss_if(lambda call: call.ingress in dead)

    def of(self, model: str) -> Iterator[PendingCall]:
        """Oldest first."""
        return (call for call in self._calls.values() if call.request.model == model)

    def longest_wait_ms(self, model: str) -> float:
        oldest = next(self.of(model), None)
        return clock_ms() - oldest.since_ms if oldest else 0.0

    def _answer(self, assignments: Iterable[tuple[str, Assignment]]) -> None:
        for request_id, assignment in assignments:
            self._calls.pop(request_id).answer.set_result(msgpack.encode(assignment))
