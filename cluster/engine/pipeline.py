"""The engine of a line of stages. It keeps several steps in flight, so that every stage works.

Stages take all calls in order, so the cache counts a batch's tokens as soon as it is sent. The next
chunk of a prompt, or a fork of it, can follow at once. Only a sequence that needs the batch's
logits has to wait for them.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from caravan.cluster.backend import BatchEntry, Clock
from caravan.cluster.costs import BatchShape, shape_of
from caravan.cluster.engine.builder import BatchItem, LineLoad
from caravan.cluster.engine.engine import Engine, with_rows
from caravan.cluster.engine.protocol import Emit
from caravan.cluster.routing.messages import Report
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.speculator import Forecast
from caravan.cluster.stages.line import Line
from caravan.cluster.status import ReplicaStatus

_SMOOTHING = 0.1
_MOST_FLIGHTS_PER_STAGE = 2
# Smaller batches look a little better than they are, for the host's work on each is not timed.
_FLIGHT_PREMIUM = 0.01


class _Flight(NamedTuple):
    """One step's decodes."""

    batches: list[list[BatchItem]]
    forecast: Forecast | None  # for a step that says how well speculation pays
    drafting_ms: float


class PipelinedEngine(Engine):
    def __init__(self, line: Line, emit: Emit, clock_ms: Clock, **settings: Any) -> None:
        super().__init__(line, emit, clock_ms, copy_clock_ms=line.copy_clock_ms, **settings)
        self._line = line
        self._keeps_early = False  # `_submit` counts every token, and `_keep` takes back
        self._flights: deque[_Flight] = deque()
        self._awaiting: set[SequenceState] = set()  # their logits
        self._last_step: dict[str, int] = {}  # by sequence, so that those left out go first
        self._slowest_share = 1 / line.stages  # of a trip's time, that the slowest stage takes

    @property
    def busy(self) -> bool:
        return bool(self._flights) or super().busy

    def cancel(self, sequence_id: str) -> None:
        self._last_step.pop(sequence_id, None)
        super().cancel(sequence_id)

    def report(self, identity: ReplicaStatus, snapshot: bool = False) -> Report:
        pairs = zip(identity.stages, self._line.busy_ms, strict=False)
        stages = [replace(stage, busy_ms=busy_ms) for stage, busy_ms in pairs]
        report = super().report(replace(identity, stages=stages), snapshot)
        report.status.links_ms = self._line.links_ms
        report.token_ms /= self._line.stages  # all of them read a prompt at once
        return report

    def step(self) -> None:
        if self._unstarted:
            self._fill_seats()
        while self._launch():
            pass
        if self._flights:
            self._land(self._flights.popleft())
        elif self.speculator:
            self.speculator.rest()

    def _launch(self) -> bool:
        if self._flights and self.scheduler.spare_cells < 0:
            return False  # rejected guesses may make room, and nobody is preempted in flight
        self.scheduler.schedule(self._clock_ms())
        running = self.scheduler.running
        streams = sum(sequence.generating for sequence in running)
        if len(self._flights) >= (depth := self._depth(streams)):
            return False
        stepping, prefilling = self._builder.split([s for s in running if s not in self._awaiting])
        if not (stepping or prefilling):
            return False
        stepping.sort(key=lambda sequence: self._last_step.get(sequence.request.id, 0))
        del stepping[math.ceil(streams / depth) :]

        started_ms, flights = self._clock_ms(), len(self._flights) + 1
        drafts = self._propose(stepping, bool(prefilling), flights)
        drafting_ms = flights * (self._clock_ms() - started_ms)  # which holds up every flight
        load = LineLoad(self._line.stages, has_streams=streams > 0)
        batches = self._builder.plan(stepping, drafts, prefilling, load)
        for batch in batches:
            self._submit(batch)
        speculator = self.speculator
        forecast = speculator.forecast if speculator and stepping and not prefilling else None
        self._flights.append(_Flight(batches, forecast, drafting_ms))
        return True

    def _depth(self, streams: int) -> int:
        """How many flights to keep. More of them hide the links, but make their batches smaller."""
        stages, share = self._line.stages, self._slowest_share
        most = _MOST_FLIGHTS_PER_STAGE * stages
        if not streams:  # so a spare chunk can wait at the first stage, and hold up nobody
            return min(most, math.ceil(1 / share) + 1)
        depths = np.arange(stages, most + 1)
        sizes = -(-streams // depths)
        trips_ms = self.costs.predict_ms(BatchShape(sizes, sizes))
        rounds_ms = trips_ms * np.maximum(1, share * streams / sizes)
        return int(depths[(rounds_ms * (1 + _FLIGHT_PREMIUM * depths / stages)).argmin()])

    def _submit(self, batch: list[BatchItem]) -> None:
        self._prepare(batch)
        entries = [item.entry for item in batch]
        self.cache.make_room(sum(entry.n_tokens for entry in entries))
        self._line.submit(entries)
        self.totals.steps += 1
        for sequence, entry, _ in batch:
            assert sequence.slot is not None
            self.cache.record(sequence.slot, entry, entry.n_tokens)
            self._last_step[sequence.request.id] = self.totals.steps
            if entry.n_outputs:
                self._awaiting.add(sequence)
            self._announce_progress(sequence, entry)

    def _land(self, flight: _Flight) -> None:
        elapsed_ms, made = flight.drafting_ms, self.totals.generated_tokens
        for batch in flight.batches:
            logits, trip_ms, slowest_ms = self._line.collect()
            self.costs.observe(shape_of([item.entry for item in batch]), trip_ms)
            self._slowest_share += _SMOOTHING * (slowest_ms / trip_ms - self._slowest_share)
            elapsed_ms += trip_ms
            answered = [(item, rows) for item, rows in with_rows(batch, logits) if len(rows)]
            self._awaiting.difference_update(item.sequence for item, _ in answered)
            self._commit((item, rows) for item, rows in answered if item.sequence.slot)
        if flight.forecast:
            self._observe(flight.forecast, self.totals.generated_tokens - made, elapsed_ms)

    def _keep(
        self, sequence: SequenceState, entry: BatchEntry, n_kept: int, branch: int | None
    ) -> None:
        assert sequence.slot is not None
        self.cache.rewind(sequence.slot, entry.cached_len + n_kept)
        self.cache.end_bookmark(sequence.slot)
