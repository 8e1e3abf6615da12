"""What one API key may still ask for, over all ingresses."""

import math

from msgspec import Struct

from caravan.cluster.routing.messages import Refusal

FORGET_OPEN_S = 6.0  # an ingress that says nothing for this long has died, with its requests


class AllowanceCall(Struct):
    key: str  # names the API key without revealing it
    ingress: str
    open_requests: int  # that this ingress has, less the one that it asks about
    begins: bool = False
    per_minute: int | None = None
    most_open: int | None = None


class Allowance:
    """Each call gives an ingress's whole count, so one that is lost does no lasting harm."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[int, float]] = {}  # a count and its time, by ingress
        self._level = 0.0  # a leaky bucket: a request adds 60, and `per_minute` leaks each second
        self._leaked_s = 0.0

    def answer(self, call: AllowanceCall, now_s: float) -> Refusal | None:
        """A refused request costs nothing."""
        self._open = {
            i: heard for i, heard in self._open.items() if now_s - heard[1] < FORGET_OPEN_S
        }
        self._open[call.ingress] = call.open_requests, now_s
        if not call.begins:
            return None
        if call.most_open and sum(count for count, _ in self._open.values()) >= call.most_open:
            return Refusal(f"{call.most_open} requests at once")
        if per_minute := call.per_minute:
            self._level = max(0.0, self._level - (now_s - self._leaked_s) * per_minute)
            self._leaked_s = now_s
            if (over := self._level + 60 - 60 * per_minute) > 0:
                wait_s = math.ceil(over / per_minute)
                return Refusal(f"{per_minute} requests a minute", retry_after_s=wait_s)
            self._level += 60
        self._open[call.ingress] = call.open_requests + 1, now_s
        return None
