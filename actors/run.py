"""One request's sequences. Failover and drain are one operation: place them again."""

import asyncio
import uuid
from collections.abc import Callable
from itertools import takewhile
from time import monotonic

from msgspec.structs import replace

from caravan.actors.router.client import RouterClient
from caravan.actors.target.channel import Channel
from caravan.cluster.gateway import Cause, OverloadedError, Placement, UnavailableError
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Ask, Refusal

# Crashes without progress: after the first number it runs alone, and only crashes alone count.
_CRASHES_BEFORE_ALONE = 2
_CRASHES_ALONE = 2
_INPUTS_PER_ASK = 32
# Beyond this many, a client has stopped reading, and its sequences give up their places.
_UNREAD_EVENTS = 2048


class _Track:
    def __init__(self, sequence: Sequence) -> None:
        self.name = sequence.id  # the caller's; ours is unique in the cluster
        self.sequence = replace(sequence, id=uuid.uuid4().hex, output=sequence.output.copy())
        self.channel: Channel | None = None
        self.replica: str | None = None  # the last that it was sent to
        self.cause: Cause = "new"
        self.begun = False
        self.crashes = 0

    def goes_with(self, other: "_Track") -> bool:
        ours, theirs = self.sequence, other.sequence
        if ours.alone or theirs.alone:
            return self is other
        only_read = not (ours.max_tokens or theirs.max_tokens or ours.prompt_logprobs)
        return only_read or (ours.prompt == theirs.prompt and ours.output == theirs.output)


class RayRun:
    def __init__(
        self,
        model: str,
        sequences: list[Sequence],
        router: RouterClient,
        channel_to: Callable[[str], Channel],
    ) -> None:
        self.replica = ""
        self.placements: list[Placement] = []
        self._model = model
        self._router = router
        self._channel_to = channel_to
        self._unplaced = [_Track(sequence) for sequence in sequences]
        self._tracks = {track.sequence.id: track for track in self._unplaced}
        self._parked: list[_Track] = []
        self._events: list[Progress] = []
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._placing = asyncio.create_task(self._place())

    async def placed(self) -> None:
        while self._tracks and not self.replica:
            await self._change()

    async def next(self) -> list[Progress]:
        while self._parked:
            self._place_again(self._parked.pop())
        while self._tracks and not self._events:
            await self._change()
        events, self._events = self._events, []
        return events

    def stop(self, sequence_id: str) -> None:
        self._events = [event for event in self._events if event.id != sequence_id]
        self._drop([track for track in self._tracks.values() if track.name == sequence_id])

    def close(self) -> None:
        self._drop(list(self._tracks.values()))
        self._placing.cancel()

    def receive(self, event: Progress) -> None:
        track = self._tracks[event.id]
        sequence = track.sequence
        if event.tokens and event.position != len(sequence.output):
            self._recall(track)  # a message went missing
            self.lose(event.id, crashed=True)
            return
        sequence.output += event.tokens
        if event.finish == "length" and event.tokens and len(sequence.output) < sequence.max_tokens:
            event.finish = track.channel = None  # another target has a longer context
            self._place_again(track)
        elif event.finish:
            del self._tracks[event.id]
        elif event.cached_tokens is None:
            # Only a decode step is progress: every attempt gets one token from its prefill.
            track.crashes = 0
            if sequence.alone:  # cleared, and the next suspect needs this target empty
                self._recall(track)
                self._place_again(track)
            elif len(self._events) >= _UNREAD_EVENTS:
                self._recall(track)
                self._parked.append(track)
        if track.begun:  # what a resumed sequence says of its start is not the request's
            event.cached_tokens, event.queue_ms = None, 0.0
        track.begun, event.id = True, track.name
        self._events.append(event)
        self._changed.set()

    def lose(self, sequence_id: str, crashed: bool) -> None:
        track = self._tracks[sequence_id]
        track.channel = None
        track.crashes += crashed
        if track.sequence.alone and self._crashes_alone() >= _CRASHES_ALONE:
            cause = "this request crashed every replica that ran it"
            position = len(track.sequence.output)
            self.receive(Progress(sequence_id, position=position, finish="error", error=cause))
        else:
            self._place_again(track, "lost" if crashed else "moved")

    def _crashes_alone(self) -> int:
        """Of the whole request, or each of its choices would get to crash a target."""
        return sum(max(0, t.crashes - _CRASHES_BEFORE_ALONE) for t in self._tracks.values())

    def _has_suspect_out(self) -> bool:
        return any(track.channel and track.sequence.alone for track in self._tracks.values())

    def _recall(self, track: _Track) -> None:
        if track.channel:
            track.channel.cancel([(track.sequence.id, track.sequence.attempt)])
            track.channel = None

    def _place_again(self, track: _Track, cause: Cause = "resumed") -> None:
        track.cause = cause
        track.sequence.attempt += 1
        track.sequence.alone = track.crashes >= _CRASHES_BEFORE_ALONE
        self._unplaced.append(track)
        self._changed.set()
        if self._placing.done():
            self._placing = asyncio.create_task(self._place())

    async def _change(self) -> None:
        if self._failure:
            raise self._failure
        self._changed.clear()
        await self._changed.wait()

    def _drop(self, tracks: list[_Track]) -> None:
        for track in tracks:
            del self._tracks[track.sequence.id]
            self._recall(track)
        self._unplaced, self._parked = self._wanted(self._unplaced), self._wanted(self._parked)
        self._changed.set()

    def _wanted(self, tracks: list[_Track]) -> list[_Track]:
        return [track for track in tracks if track.sequence.id in self._tracks]

    async def _place(self) -> None:
        """One ask at a time, so that a request takes one place in the queue however large it is."""
        try:
            while self._unplaced:
                first = self._unplaced[0]
                if first.sequence.alone and self._has_suspect_out():
                    await self._change()  # or one request could crash every target at once
                    continue
                group = list(takewhile(first.goes_with, self._unplaced))
                if not first.sequence.max_tokens:
                    group = group[:_INPUTS_PER_ASK]
                del self._unplaced[: len(group)]
                await self._place_together(group)
                self._changed.set()
        except Exception as error:
            self._failure = error
            self._changed.set()

    async def _place_together(self, group: list[_Track]) -> None:
        sequences = [track.sequence for track in group]
        ask = Ask.of(uuid.uuid4().hex, self._model, sequences, begun=bool(self.replica))
        answer = await self._router.assign(ask)
        if not (group := self._wanted(group)):
            self._router.withdraw(ask)
            return
        if isinstance(answer, Refusal):
            raise (OverloadedError if answer.queue_full else UnavailableError)(answer.reason)
        self.replica = answer.target
        placement = Placement(
            replica=answer.target,
            cause=group[0].cause,
            previous=group[0].replica,
            sequences=len(group),
            position=len(group[0].sequence.output),
            candidates=answer.candidates,
            cached_tokens=answer.cached_tokens,
            donor=answer.donor,
            at_s=monotonic(),
        )
        self.placements.append(placement)
        channel = self._channel_to(answer.target)
        for track in group:
            track.channel, track.replica = channel, answer.target
        channel.submit(self, ask.id, [track.sequence for track in group], answer.donor)
