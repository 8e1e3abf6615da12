"""A prefill replica's side: its engine reads the prompts, and their cells are saved between steps.

A prompt keeps its seat and its cells until its last piece has been fetched. So pieces need only be
saved as quickly as they leave, and a slow decoder costs no more memory than the bound.
"""

from dataclasses import dataclass

from caravan.cluster.engine.engine import Engine
from caravan.cluster.handover.messages import Piece, PieceQueue, PrefillOrder
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.sequence import SequenceState

HELD_BYTES = 256 << 20  # of all orders together. Beyond it, each may still hold one piece.


@dataclass
class _Outgoing:
    order: PrefillOrder
    sequence: SequenceState
    queue: PieceQueue
    saved_tokens: int


class Sender:
    def __init__(self, engine: Engine, most_bytes: int = HELD_BYTES) -> None:
        self._engine = engine
        self._most_bytes = most_bytes
        self._outgoing: dict[str, _Outgoing] = {}

    def add(
        self, order: PrefillOrder, queue: PieceQueue, offered: SavedState | None = None
    ) -> None:
        """The queue of an order that this replica cannot fill ends with no piece."""
        engine, request = self._engine, order.sequence
        if order.fingerprint == engine.limits.fingerprint:
            engine.add(request, offered=offered)
        if sequence := engine.sequences.get(request.id):
            engine.read_up_to(sequence, order.end)
            self._outgoing[request.id] = _Outgoing(order, sequence, queue, order.start)
        else:
            queue.ended = True

    def cancel(self, order_id: str) -> None:
        """What has been read stays in the prefix cache."""
        if (outgoing := self._outgoing.pop(order_id, None)) and outgoing.queue.exhausted:
            self._engine.totals.handovers_sent += outgoing.saved_tokens == outgoing.order.end
        self._engine.cancel(order_id)

    def step(self) -> bool:
        """Runs after the engine's step. Returns whether anything has changed."""
        changed = False
        room_bytes = self._most_bytes - sum(o.queue.held_bytes for o in self._outgoing.values())
        for order_id, outgoing in list(self._outgoing.items()):
            queue = outgoing.queue
            while (room_bytes > 0 or not queue) and (piece := self._next_piece(outgoing)):
                queue.put(piece)
                outgoing.saved_tokens, queue.ended = piece.end, piece.end == outgoing.order.end
                room_bytes -= piece.state.nbytes
                changed = True
            if queue.exhausted:
                self.cancel(order_id)
                changed = True
        return changed

    def _next_piece(self, outgoing: _Outgoing) -> Piece | None:
        order, sequence, start = outgoing.order, outgoing.sequence, outgoing.saved_tokens
        cache, slot = self._engine.cache, sequence.slot
        if outgoing.queue.ended or slot is None or sequence.cached <= start:
            return None
        try:
            if self._engine.limits.memory.keeps_history:
                return Piece(start, *cache.save_cells(slot, start, start + order.piece_tokens))
            return Piece(0, order.end, cache.save(slot).state) if sequence.is_paused else None
        except ValueError:
            outgoing.queue.ended = True
            return None
