"""Which models are in memory, when there is no room for all of them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

# A model that has just woken is not idle: the request that woke it may still be on its way.
_FIRST_REQUEST_MS = 500.0
# A busy model keeps its room for the longer of these, so that most time goes to serving.
_TURN_MS, _TURN_LOADS = 2000.0, 2.0
# A model with no device after this long is stuck: the free room is split over cards or machines.
_UNPLACED_MS = 10_000.0


class Resources(NamedTuple):
    gpus: float = 0.0
    host_bytes: float = 0.0
    models: float = 0.0

    def fits_in(self, room: "Resources") -> bool:
        return all(ours <= theirs + 1e-6 for ours, theirs in zip(self, room, strict=True))

    def meets(self, other: "Resources") -> bool:
        """Whether both have some of the same resource."""
        return any(min(pair) > 1e-6 for pair in zip(self, other, strict=True))

    def less(self, other: "Resources") -> "Resources":
        return Resources(
            *(max(0.0, ours - theirs) for ours, theirs in zip(self, other, strict=True))
        )


UNLIMITED = Resources(math.inf, math.inf, math.inf)


def total(amounts: Iterable[Resources]) -> Resources:
    return Resources(*map(sum, zip(Resources(), *amounts, strict=True)))


@dataclass(frozen=True)
class Claim:
    """One model, at one moment."""

    need: Resources
    pinned: bool = False
    awake: bool = False  # it is meant to have replicas
    present: bool = False  # it has some, if only until they have drained
    placed: bool = False  # one of them has a device, and is loading or ready
    loaded: bool = False  # or has failed to load
    busy: bool = False  # it has requests, running or waiting
    wanted: bool = False  # requests wait for it


class Residency:
    """Models wake in the order in which they were asked for, so none starves.

    The idle model that was used least recently gives way at once. A busy one does once it has had
    its turn, and finishes what it is running.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, None] = {}  # for room, oldest first
        self.evicted: set[str] = set()
        self.crowded = False  # more is in memory, or pinned and about to be, than fits
        self._used_ms: dict[str, float] = {}
        self._woken_ms: dict[str, float] = {}
        self._loaded_ms: dict[str, float] = {}
        self._unplaced_ms: dict[str, float] = {}  # since when, or since room was last made for it
        self._gave_way: dict[str, set[str]] = {}  # those evicted in vain for each unplaced model

    def use(self, model: str, now_ms: float) -> None:
        self._used_ms[model] = now_ms

    def decide(
        self, claims: Mapping[str, Claim], capacity: Resources, can_grow: bool, now_ms: float
    ) -> tuple[list[str], list[str]]:
        """The models to wake, and those to evict.

        In a cluster that `can_grow` a model wakes without room too, since that asks for a node.
        """
        self._follow(claims, now_ms)
        awake = {model for model, claim in claims.items() if claim.awake}
        present = {model for model, claim in claims.items() if claim.present}
        woken: list[str] = []
        evicted: list[str] = []
        # Once every pinned model has its device, one other may run beside them whatever it needs,
        # as it would if it were pinned.
        always_allowed = int(all(c.placed for c in claims.values() if c.pinned and c.awake))

        def in_the_way(models: set[str]) -> set[str]:
            """Those that could sleep, and hold some of what runs short."""
            excess = total(claims[model].need for model in models).less(capacity)
            holders = {m for m in models if not claims[m].pinned and claims[m].need.meets(excess)}
            return holders if len(holders) > always_allowed else set()

        def fit(models: set[str]) -> bool:
            return not in_the_way(models)

        def give_way(holders: set[str]) -> bool:
            candidates = {m: claim for m, claim in claims.items() if m in holders and m in awake}
            if (victim := self._victim(candidates, now_ms)) is not None:
                awake.remove(victim)
                evicted.append(victim)
            return victim is not None

        while give_way(in_the_way(awake)):  # for a pinned model that is yet to start
            pass
        self.crowded = not fit(awake | present) or (
            not total(c.need for c in claims.values() if c.pinned).fits_in(capacity)
            and any(c.pinned and not c.awake for c in claims.values())
        )
        is_first = True  # no model ahead of this one still waits for room
        for model in list(self.waiting):
            while is_first and give_way(in_the_way(awake | {model})):
                pass
            has_room = is_first and fit(awake | present | {model})
            if has_room or (can_grow and model not in self.evicted):
                awake.add(model)
                woken.append(model)
            is_first = has_room
        for model in self._unplaced_ms:
            if model in awake and self._is_stuck(model, now_ms):
                holders = {m for m in awake if claims[m].need.gpus or not claims[model].need.gpus}
                if give_way(holders - self._gave_way[model]):
                    self._unplaced_ms[model] = now_ms
                    if claims[model].pinned:  # it may never find a place, and never stops asking
                        self._gave_way[model].add(evicted[-1])
        self.evicted = (self.evicted | {*evicted}) - {*woken}
        for model in woken:
            del self.waiting[model]
        return woken, evicted

    def _follow(self, claims: Mapping[str, Claim], now_ms: float) -> None:
        asking = [model for model, c in claims.items() if c.wanted and not (c.awake or c.pinned)]
        self.waiting = dict.fromkeys([*(m for m in self.waiting if m in asking), *asking])
        self.evicted &= claims.keys()
        awake = [model for model, claim in claims.items() if claim.awake]
        self._woken_ms = {model: self._woken_ms.get(model, now_ms) for model in awake}
        self._loaded_ms = {m: self._loaded_ms.get(m, now_ms) for m in awake if claims[m].loaded}
        unplaced = [model for model in awake if not claims[model].placed]
        self._unplaced_ms = {model: self._unplaced_ms.get(model, now_ms) for model in unplaced}
        self._gave_way = {model: self._gave_way.get(model, set()) for model in unplaced}
        self._used_ms = {
            model: now_ms if claims[model].busy else self._used_ms.get(model, now_ms)
            for model in awake
        }

    def _is_stuck(self, model: str, now_ms: float) -> bool:
        return now_ms - self._unplaced_ms.get(model, now_ms) > _UNPLACED_MS

    def _victim(self, awake: Mapping[str, Claim], now_ms: float) -> str | None:
        def may_go(model: str) -> bool:
            if awake[model].pinned:
                return False
            if (loaded_ms := self._loaded_ms.get(model)) is None:
                return self._is_stuck(model, now_ms) and not awake[model].busy
            turn_ms = max(_TURN_MS, _TURN_LOADS * (loaded_ms - self._woken_ms[model]))
            return not awake[model].busy or now_ms - loaded_ms >= turn_ms

        def rank(model: str) -> tuple[bool, float, float]:
            return awake[model].busy, self._used_ms[model], self._woken_ms[model]

        victim = min(filter(may_go, awake), key=rank, default=None)
        # One that has just woken is waited for: the next in line was used more recently.
        if victim and now_ms - self._loaded_ms.get(victim, -math.inf) < _FIRST_REQUEST_MS:
            return None
        return victim
