"""A line of stages as one backend, which may have several decodes in flight.

The engine's own slice is the last. So hidden states go round a ring, and logits cross no link.
"""

from collections import deque
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np
from msgspec.structs import replace

from caravan.cluster.backend import BatchEntry, Bytes, Clock, Grammar, Limits, Logits, Meanwhile
from caravan.cluster.messages import AdapterSet
from caravan.cluster.stages.messages import (
    Bookmark,
    Decode,
    Edit,
    EndBookmark,
    Restore,
    Save,
    Share,
    StageMessage,
    StateKind,
    Survey,
    Truncate,
    Work,
)
from caravan.cluster.stages.stage import LastSlice, serve
from caravan.cluster.state_parts import join_states, split_states

W = TypeVar("W", Save, Restore, Survey)

_MINIMUM_OVER_STAGES = (
    *("cells", "sequence_ids", "ctx_size", "parallel"),
    *("batch_tokens", "output_rows", "noncausal_tokens"),
)
_NO_ROWS = np.empty((0, 0), np.float32)


class Ring(Protocol):
    """The engine's two links. Both calls raise once a stage is lost."""

    def send(self, message: StageMessage) -> None:
        """To the first stage, without waiting for it."""

    def receive(self) -> tuple[StageMessage, float]:
        """The next from the stage before the engine's, and when it arrived."""


class Trip(NamedTuple):
    """A decode that has come round. Its times leave out any wait behind other decodes."""

    logits: Logits
    total_ms: float  # in all stages and on all links
    slowest_ms: float  # in one stage


class Line:
    """Saving and restoring wait for their own trip, and so for the decodes ahead of them."""

    head = None

    def __init__(self, last: LastSlice, ring: Ring, clock_ms: Clock) -> None:
        self._last, self._ring, self._clock_ms = last, ring, clock_ms
        self.sampler = last.sampler
        self._edits: list[Edit] = []
        self._sent_ms: deque[float] = deque()
        self._landed: deque[Trip] = deque()  # decodes that came back ahead of a save or restore
        self._queued_ms = 0.0  # which saves and restores have spent in that wait
        each = self._round_trip(Survey()).limits
        self.limits = _common_limits(each)
        self.busy_ms = [0.0] * len(each)  # each stage's time in decodes so far
        self.links_ms = 0.0  # and that of all links

    @property
    def stages(self) -> int:
        return len(self.busy_ms)

    def copy_clock_ms(self) -> float:
        """It stands still while a save or a restore waits for decodes, so it times copies alone."""
        return self._clock_ms() - self._queued_ms

    def submit(self, entries: list[BatchEntry]) -> None:
        hidden = self._last.look_up(entries)
        if piece := entries[0].media:
            bare = piece._replace(embedding=piece.embedding._replace(rows=_NO_ROWS))
            entries = [replace(entries[0], media=bare)]
        self._send(Decode(entries, hidden))

    def collect(self) -> Trip:
        """The oldest decode that was submitted. Its logits last until the next call of any kind."""
        return self._landed.popleft() if self._landed else self._trip(*self._receive())

    def decode(self, entries: list[BatchEntry], meanwhile: Meanwhile = None) -> Logits:
        self.submit(entries)
        if meanwhile:
            meanwhile()
        return self.collect().logits

    def compile_grammar(self, source: str) -> Grammar:
        return self._last.compile_grammar(source)

    def embed(self, inputs: list[list[int]]) -> NoReturn:
        raise ValueError("a model in stages only generates")

    def use_adapters(self, adapters: AdapterSet) -> NoReturn:
        raise ValueError("a model in stages takes no adapters")

    def graft(self, seq_id: int, branch: int | None) -> NoReturn:
        raise ValueError("a model in stages takes no branches")

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        self._edits.append(Share(source, destination, n_tokens))

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        self._edits.append(Truncate(seq_id, n_tokens))

    def bookmark(self, seq_id: int) -> None:
        self._edits.append(Bookmark(seq_id))

    def end_bookmark(self, seq_id: int, *, go_back: bool) -> None:
        self._edits.append(EndBookmark(seq_id, go_back))

    def save(self, seq_id: int) -> Bytes:
        return self._save("whole", seq_id)

    def save_tail(self, seq_id: int, start: int) -> Bytes:
        return self._save("tail", seq_id, start)

    def checkpoint(self, seq_id: int) -> Bytes:
        return self._save("checkpoint", seq_id)

    def restore(self, seq_id: int, state: Bytes) -> None:
        self._restore("whole", seq_id, 0, state)

    def restore_tail(self, seq_id: int, start: int, state: Bytes) -> None:
        self._restore("tail", seq_id, start, state)

    def resume(self, seq_id: int, n_tokens: int, checkpoint: Bytes) -> None:
        self._restore("checkpoint", seq_id, n_tokens, checkpoint)

    def _save(self, kind: StateKind, seq_id: int, n_tokens: int = 0) -> Bytes:
        if (saved := self._round_trip(Save(kind, seq_id, n_tokens))).error:
            raise ValueError(saved.error)
        return join_states(saved.parts)

    def _restore(self, kind: StateKind, seq_id: int, n_tokens: int, state: Bytes) -> None:
        try:
            if len(parts := split_states(state)) != self.stages:
                raise ValueError("the saved state is of another line")
            if error := self._round_trip(Restore(kind, seq_id, n_tokens, parts)).error:
                raise ValueError(error)
        except ValueError:
            self.truncate(seq_id, 0)  # some stages may have taken their parts
            raise

    def _send(self, work: Work) -> None:
        edits, self._edits = self._edits, []
        self._sent_ms.append(self._clock_ms())
        self._ring.send(StageMessage(edits, work))

    def _receive(self) -> tuple[StageMessage, float]:
        """Does the last stage's part. Returns the message, and its time on the links."""
        message, arrived_ms = self._ring.receive()
        links_ms = max(0.0, arrived_ms - self._sent_ms.popleft() - message.held_ms)
        try:
            serve(self._last, message, arrived_ms, self._clock_ms)
        except ValueError as error:  # callers would take that for a bad state, and go on
            raise RuntimeError(f"the last stage is out of step with the others: {error}") from error
        return message, links_ms

    def _trip(self, message: StageMessage, links_ms: float) -> Trip:
        assert isinstance(message.work, Decode)
        self.busy_ms = [sum(pair) for pair in zip(self.busy_ms, message.busy_ms, strict=True)]
        self.links_ms += links_ms
        return Trip(message.work.hidden, sum(message.busy_ms) + links_ms, max(message.busy_ms))

    def _round_trip(self, work: W) -> W:
        self._send(work)
        while True:
            started_ms = self._clock_ms()
            message, links_ms = self._receive()
            if isinstance(message.work, type(work)):
                return message.work
            trip = self._trip(message, links_ms)
            self._landed.append(trip._replace(logits=trip.logits.copy()))
            self._queued_ms += self._clock_ms() - started_ms


def _common_limits(each: list[Limits]) -> Limits:
    """Each stage has sized itself for its own device, and the line can do what all of them can."""
    last, memories = each[-1], [limits.memory for limits in each]
    if any(memory.window_tokens or memory.snapshots for memory in memories):
        raise ValueError("a stage must keep every cell of a window, and no snapshots of a state")
    if any(limits.weights != last.weights for limits in each):
        raise ValueError("its stages have slices of different versions of the model")
    with_state = [memory for memory in memories if memory.has_state]
    memory = replace(
        last.memory,
        has_state=bool(with_state),
        bookmarks=min((memory.bookmarks for memory in with_state), default=0),
        checkpoint_bytes=sum(memory.checkpoint_bytes for memory in memories),
    )
    return replace(
        last,
        **{name: min(getattr(limits, name) for limits in each) for name in _MINIMUM_OVER_STAGES},
        memory=memory,
        branches=0,
        bytes_per_cell=sum(limits.bytes_per_cell for limits in each),
        micro_batch_tokens=max(limits.micro_batch_tokens for limits in each),
        fingerprint=" > ".join(limits.fingerprint for limits in each),
        offload="; ".join(filter(None, (limits.offload for limits in each))),
    )
