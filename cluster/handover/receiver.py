"""A decoding target's side: a sequence waits in its seat while its cells arrive, piece by piece.

It is a running sequence that no batch includes, so its cells are set aside, others with its prefix
follow it, and it can be preempted. If the pieces stop, it reads the rest like any other prompt.
"""

import uuid
from dataclasses import dataclass
from typing import Protocol

from caravan.cluster.costs import DEFAULT_INTER_TOKEN_MS
from caravan.cluster.engine.engine import Engine
from caravan.cluster.handover.messages import PieceQueue, PrefillOrder
from caravan.cluster.messages import Sequence
from caravan.cluster.sequence import SequenceState

_RESTORE_SHARE = 0.1  # of the inter-token target, that one piece should take
_LEAST_PIECE_TOKENS = 16
_LARGEST_PIECE_BYTES = 32 << 20
_READ_IN_PLACE_TOKENS = 32  # no more than this is worth an order


class Source(Protocol):
    """The prefill replica that the router has named for one request. No call may block."""

    def pull(self, order: PrefillOrder) -> PieceQueue:
        """This order replaces any earlier one. The queue also ends if the replica is lost."""

    def close(self) -> None:
        """Gives up the order, if there is one. Another may follow."""


@dataclass
class _Incoming:
    source: Source
    queue: PieceQueue | None = None  # once it has a seat, which tells what it lacks
    position: int = 0  # the length that the next piece goes on from
    end: int = 0


class Receiver:
    def __init__(self, engine: Engine, inter_token_ms: float | None = None) -> None:
        self._engine = engine
        self._restore_ms = _RESTORE_SHARE * (inter_token_ms or DEFAULT_INTER_TOKEN_MS)
        self._incoming: dict[SequenceState, _Incoming] = {}

    def expect(self, sequence_id: str, source: Source) -> None:
        """Has a sequence wait for its KV state from `source`. Its group will follow it.

        The sequence must have been added since the engine's last step.
        """
        if sequence := self._engine.sequences.get(sequence_id):
            self._engine.read_up_to(sequence, 0)
            self._incoming[sequence] = _Incoming(source)
        else:
            source.close()

    def step(self) -> bool:
        """Runs after the engine's step. Restores one piece at most; True if anything changed."""
        if not self._incoming:
            return False
        before = len(self._incoming)
        for sequence, incoming in list(self._incoming.items()):
            self._attend(sequence, incoming)
        ready = (s for s, incoming in self._incoming.items() if incoming.queue and s.slot)
        if first := min(ready, key=lambda sequence: sequence.rank, default=None):
            self._restore(first, self._incoming[first])
        return first is not None or len(self._incoming) < before

    def _attend(self, sequence: SequenceState, incoming: _Incoming) -> None:
        if self._engine.sequences.get(sequence.request.id) is not sequence:
            self._incoming.pop(sequence).source.close()
            return
        if sequence.slot is None:
            if incoming.queue is not None:
                # Preempted. Its order holds room that the sequences ahead of it may be waiting for.
                incoming.source.close()
                incoming.queue = None
            return
        # Preempted and admitted within one step, it may have fewer tokens than before, or more.
        is_ordered = incoming.queue is not None and sequence.cached == incoming.position
        if not (is_ordered or self._order(sequence, incoming)):
            self._read_on(sequence)
        elif incoming.queue is not None and incoming.queue.exhausted:
            self._engine.totals.handovers_failed += 1
            self._read_on(sequence)

    def _order(self, sequence: SequenceState, incoming: _Incoming) -> bool:
        """False if it lacks too little for that."""
        assert sequence.slot is not None
        # Memory without history stops at its checkpoint, which the next turn will need here.
        last = sequence.reusable_tokens
        end = min([last, *(n for n in sequence.slot.stops if n >= last - _READ_IN_PLACE_TOKENS)])
        if end - sequence.cached <= _READ_IN_PLACE_TOKENS:
            return False
        request = sequence.request
        wanted = Sequence(
            uuid.uuid4().hex,
            sequence.tokens[: end + 1],
            priority=request.priority,
            tenant=request.tenant,
            cache_salt=request.cache_salt,
            adapters=request.adapters,
        )
        fingerprint = self._engine.limits.fingerprint
        order = PrefillOrder(wanted, sequence.cached, self._piece_tokens(), fingerprint)
        incoming.queue = incoming.source.pull(order)
        incoming.position, incoming.end = sequence.cached, end
        return True

    def _piece_tokens(self) -> int:
        engine = self._engine
        size_bytes = min(self._restore_ms * engine.cache.copy_bytes_per_ms, _LARGEST_PIECE_BYTES)
        return max(_LEAST_PIECE_TOKENS, int(size_bytes / max(1, engine.limits.bytes_per_cell)))

    def _restore(self, sequence: SequenceState, incoming: _Incoming) -> None:
        assert sequence.slot is not None
        assert incoming.queue is not None
        engine, [piece] = self._engine, incoming.queue.take()
        if sequence.request.reports_prefill:
            engine.report_prefill(sequence)
        tokens = sequence.tokens[piece.start : piece.end]
        if not engine.cache.restore_cells(sequence.slot, piece.start, tokens, piece.state):
            engine.totals.handovers_failed += 1
            self._read_on(sequence)
            return
        engine.totals.handover_tokens += piece.end - incoming.position
        incoming.position = piece.end
        if piece.end == incoming.end:
            engine.totals.handovers_received += 1
            self._read_on(sequence)

    def _read_on(self, sequence: SequenceState) -> None:
        self._incoming.pop(sequence).source.close()
        self._engine.read_up_to(sequence, None)
