"""Which ended sequences go to a tier outside the process, and when they are copied for it.

Only the engine's thread may copy a state out of the backend, and no stream advances meanwhile. So
a busy engine spends a small share of its time on short copies, and longer ones wait until it rests.
"""

from typing import Protocol

from caravan.cluster.backend import Clock
from caravan.cluster.kv.cache import KvCache, Slot
from caravan.cluster.kv.disk_index import DiskIndex, Turn, key_of
from caravan.cluster.kv.prefixes import BLOCK_TOKENS
from caravan.cluster.kv.ram_tier import SavedState

BUSY_COPY_SHARE = 0.03
LONGEST_BUSY_COPY_MS = 100.0
# An entry is written whole, so it must add at least this share of its tokens to what is stored.
_LEAST_NEW_SHARE = 1 / 64
# A state that waits to be written may be this large, or as large as the RAM tier.
_PENDING_BYTES = 1 << 30


class Tier(Protocol):
    """A store whose work is done off the engine's thread. None of these calls may block."""

    @property
    def capacity_bytes(self) -> int: ...

    @property
    def index(self) -> DiskIndex: ...

    @property
    def accepts_write(self) -> bool:
        """It takes one at a time, which bounds the memory of those that wait."""

    def write(self, turn: Turn, states: list[SavedState]) -> None:
        """`states` has the sequence's whole state, and then its checkpoints."""

    def touch(self, name: str) -> None:
        """Make an entry the most recently used."""


class WriteBehind:
    def __init__(self, cache: KvCache, tier: Tier, clock_ms: Clock) -> None:
        self._cache = cache
        self._tier = tier
        self._clock_ms = clock_ms
        self._credit_ms = 0.0  # A busy engine may spend this much on copies.
        self._credited_ms = clock_ms()

    def step(self, busy: bool) -> bool:
        """Deal with at most one sequence, the newest. Returns whether another could follow now."""
        now_ms, unsaved = self._clock_ms(), self._cache.unsaved
        earned_ms = BUSY_COPY_SHARE * (now_ms - self._credited_ms)
        self._credit_ms = min(self._credit_ms + earned_ms, LONGEST_BUSY_COPY_MS)
        self._credited_ms = now_ms
        if not (unsaved and self._tier.accepts_write):
            return False
        for source in reversed(list(unsaved)):
            if not busy or self._cache.copy_ms(source) <= max(0.0, self._credit_ms):
                self._write(source, Turn(key_of(source), unsaved.pop(source)))
                self._credit_ms -= busy * (self._clock_ms() - now_ms)
                return bool(unsaved) and self._tier.accepts_write
        return False

    def _write(self, source: Slot | SavedState, turn: Turn) -> None:
        index, n_tokens = self._tier.index, len(source.tokens)
        best = max(index.hits(turn.key, n_tokens), key=lambda hit: hit.n_tokens, default=None)
        n_new = n_tokens - (best.n_tokens if best else 0)
        if n_new < max(BLOCK_TOKENS, _LEAST_NEW_SHARE * n_tokens) or index.has_later_turn(turn):
            if best and best.n_tokens >= BLOCK_TOKENS:
                self._tier.touch(best.entry.name)
            return
        most_bytes = max(_PENDING_BYTES, self._cache.ram.capacity_bytes)
        room_bytes = min(most_bytes, self._tier.capacity_bytes) - self._cache.state_bytes(source)
        if room_bytes < 0:
            return
        states = [self._cache.save(source) if isinstance(source, Slot) else source]
        # The last two serve the next turn and an edit, and the first serves other conversations.
        along = self._cache.checkpoints_along(source)
        for checkpoint in dict.fromkeys(along[:2] + along[-1:]):
            if (room_bytes := room_bytes - checkpoint.size_bytes) >= 0:
                states.append(checkpoint)
        self._tier.write(turn, states)
