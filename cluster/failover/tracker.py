"""Where one request's sequences are. Failover and drain are one operation: place them again."""

import uuid
from collections.abc import Callable
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from caravan.cluster.failover.inbox import Cancel
from caravan.cluster.failover.outbox import Key
from caravan.cluster.gateway import Cause, Placement
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Assignment, RouteRequest

# After this many crashes without progress a sequence runs alone. After as many more, it fails.
_CRASHES_BEFORE_ALONE = 2
_CRASHES_ALONE = 2
_MAX_GROUPED_INPUTS = 32
# Beyond this many, a client has stopped reading, and its sequences give up their places.
MAX_UNREAD_EVENTS = 2048


class MediaRequest(NamedTuple):
    """A sequence waits on a target for the embeddings of these chunks."""

    key: Key
    target: str
    chunks: list[str]


class _Track:
    def __init__(self, sequence: Sequence) -> None:
        self.name = sequence.id  # the caller's; ours is unique in the cluster
        self.sequence = replace(sequence, id=uuid.uuid4().hex, output=sequence.output.copy())
        self.cancel: Cancel | None = None  # while a target has it
        self.replica: str | None = None  # the last that it was sent to
        self.cause: Cause = "new"
        self.begun = False
        self.crashes = 0

    def goes_with(self, other: "_Track") -> bool:
        ours, theirs = self.sequence, other.sequence
        if ours.alone or theirs.alone:
            return self is other
        only_read = not (ours.max_tokens or theirs.max_tokens or ours.prompt_logprobs)
        same_prompt = ours.prompt is theirs.prompt or ours.prompt == theirs.prompt
        same_reply = (ours.output, ours.weights) == (theirs.output, theirs.weights)
        return only_read or (same_prompt and same_reply)


class RunTracker:
    """Calls `on_change` when it may have events to take, or a request of any kind."""

    def __init__(
        self, model: str, sequences: list[Sequence], on_change: Callable[[], None]
    ) -> None:
        self.placements: list[Placement] = []
        self._model = model
        self._on_change = on_change
        self._unplaced = [_Track(sequence) for sequence in sequences]
        self._tracks = {track.sequence.id: track for track in self._unplaced}
        self._asked: list[_Track] = []  # in the route request that is under way
        self._parked: list[_Track] = []  # off their targets until the client reads again
        self._events: list[Progress] = []
        self._media_requests: list[MediaRequest] = []
        self._weights = ""  # the fingerprint of the first target to answer

    @property
    def finished(self) -> bool:
        return not self._tracks

    @property
    def needs_target(self) -> bool:
        """Sequences suspected of a crash go one at a time, or they could crash every target."""
        if self._unplaced and self._unplaced[0].sequence.alone:
            return not any(t.cancel and t.sequence.alone for t in self._tracks.values())
        return bool(self._unplaced)

    def route_request(self) -> RouteRequest:
        """One at a time, so that a request takes one place in the queue however large it is."""
        first = self._unplaced[0]
        group = takewhile(first.goes_with, self._unplaced)
        self._asked = list(
            islice(group, None if first.sequence.max_tokens else _MAX_GROUPED_INPUTS)
        )
        del self._unplaced[: len(self._asked)]
        sequences = [track.sequence for track in self._asked]
        for sequence in sequences:
            sequence.weights = sequence.weights or self._weights
        return RouteRequest.of(uuid.uuid4().hex, self._model, sequences, bool(self.placements))

    @property
    def awaits_answer(self) -> bool:
        """False once every sequence of the last route request has been stopped."""
        return bool(self._asked)

    def place(self, answer: Assignment, cancel: Cancel, now_s: float) -> list[Sequence]:
        """Returns the sequences to submit to the assigned target."""
        group, self._asked = self._asked, []
        placement = Placement(
            replica=answer.target,
            cause=group[0].cause,
            previous=group[0].replica,
            sequences=len(group),
            position=len(group[0].sequence.output),
            candidates=answer.candidates,
            cached_tokens=answer.cached_tokens,
            donor=answer.donor,
            prefiller=answer.prefiller,
            at_s=now_s,
        )
        self.placements.append(placement)
        for track in group:
            track.cancel, track.replica = cancel, answer.target
        self._on_change()
        return [track.sequence for track in group]

    def take_events(self) -> list[Progress]:
        while self._parked:
            self._place_again(self._parked.pop())
        events, self._events = self._events, []
        return events

    def take_media_requests(self) -> list[MediaRequest]:
        requests, self._media_requests = self._media_requests, []
        return requests

    def is_placed(self, key: Key) -> bool:
        """Whether that attempt is still on its target."""
        track = self._tracks.get(key[0])
        return bool(track and track.cancel and track.sequence.attempt == key[1])

    def fail(self, sequence_id: str, cause: str, *, bad_request: bool = False) -> None:
        track = self._tracks[sequence_id]
        self._recall(track)
        event = Progress(sequence_id, finish="error", error=cause, bad_request=bad_request)
        event.position = len(track.sequence.output)
        self.receive(event)

    def stop(self, name: str | None = None) -> None:
        """One sequence, or all."""
        self._events = [event for event in self._events if name not in (None, event.id)]
        for track in [track for track in self._tracks.values() if name in (None, track.name)]:
            del self._tracks[track.sequence.id]
            self._recall(track)
        for tracks in (self._unplaced, self._asked, self._parked):
            tracks[:] = [track for track in tracks if track.sequence.id in self._tracks]
        self._on_change()

    def receive(self, event: Progress) -> None:
        track = self._tracks[event.id]
        sequence = track.sequence
        if event.wants_media and track.replica:
            key = event.id, event.attempt
            self._media_requests.append(MediaRequest(key, track.replica, event.wants_media))
            self._on_change()
            return
        if event.prefilled:
            if not track.begun:  # after a failover, the client has long had its first token
                self._pass_on(track, event)
            return
        if event.tokens and event.position != len(sequence.output):
            self._recall(track)  # a message went missing
            self.lose(event.id, crashed=True)
            return
        sequence.output += event.tokens
        if event.weights:
            sequence.weights, self._weights = event.weights, self._weights or event.weights
        if event.finish == "length" and event.tokens and len(sequence.output) < sequence.max_tokens:
            event.finish = track.cancel = None  # another target may have a longer context
            self._place_again(track)
        elif event.finish:
            del self._tracks[event.id]
        elif event.cached_tokens is None:
            # Only a decode step is progress: every attempt gets one token from its prefill.
            track.crashes = 0
            if sequence.alone:  # cleared, and the next suspect needs this target empty
                self._recall(track)
                self._place_again(track)
            elif len(self._events) >= MAX_UNREAD_EVENTS:
                self._recall(track)
                self._parked.append(track)
        if track.begun:  # what a resumed sequence says of its start is not the request's
            event.cached_tokens, event.queue_ms = None, 0.0
        track.begun = True
        self._pass_on(track, event)

    def lose(self, sequence_id: str, crashed: bool) -> None:
        track = self._tracks[sequence_id]
        track.cancel = None
        track.crashes += crashed
        # Counted over the whole request, or each of its choices would get to crash a target.
        alone = (max(0, t.crashes - _CRASHES_BEFORE_ALONE) for t in self._tracks.values())
        if track.sequence.alone and sum(alone) >= _CRASHES_ALONE:
            self.fail(sequence_id, "this request crashed every replica that ran it")
        else:
            self._place_again(track, "lost" if crashed else "moved")

    def _pass_on(self, track: _Track, event: Progress) -> None:
        event.id = track.name
        self._events.append(event)
        self._on_change()

    def _recall(self, track: _Track) -> None:
        if track.cancel:
            track.cancel([(track.sequence.id, track.sequence.attempt)])
            track.cancel = None

    def _place_again(self, track: _Track, cause: Cause = "resumed") -> None:
        track.cause = cause
        track.sequence.attempt += 1
        track.sequence.alone = track.crashes >= _CRASHES_BEFORE_ALONE
        self._unplaced.append(track)
        self._on_change()
