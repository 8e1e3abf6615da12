"""Whether reading an entry from disk should beat what a target holds, and recomputing the rest."""

from caravan.cluster.backend import Limits
from caravan.cluster.costs import CostCurve
from caravan.cluster.kv.disk_index import DiskHit, DiskIndex, key_of
from caravan.cluster.kv.prefixes import BLOCK_TOKENS, BlockIndex, Prefix, resume_mark, reusable
from caravan.cluster.kv.ram_tier import SavedState

_FIRST_BYTES_PER_MS = 1e6  # This is assumed until a read has been timed.
_LEAST_TIMED_BYTES = 1 << 20  # A smaller read measures the call, not the disk.


class ReadPolicy:
    """It only looks up single values of the engine's, so it need not wait for the engine's step."""

    def __init__(self, limits: Limits, costs: CostCurve, held: BlockIndex) -> None:
        self._limits = limits
        self._costs = costs
        self._held = held
        self._bytes_per_ms = _FIRST_BYTES_PER_MS

    def held_tokens(self, prompt: Prefix, offered: SavedState | None = None) -> int:
        """The most of the prompt that the target may have, or is about to, without the disk.

        Only whole blocks are known, so this counts the block after the last one too.
        """
        keeps_history, n_blocks = self._limits.memory.keeps_history, 0
        for depth, block in enumerate(prompt.hashes):
            if block not in self._held:
                break
            if keeps_history or resume_mark(block) in self._held:
                n_blocks = depth
        lent = reusable(offered.checkpoint or offered, prompt, len(prompt.tokens)) if offered else 0
        return max((n_blocks + 1) * BLOCK_TOKENS, lent)

    def recompute_ms(self, start: int, end: int) -> float:
        return (end - start) * self._costs.prefill_token_ms((start + end) // 2)

    def choose(self, index: DiskIndex, prompt: Prefix, n_held: int) -> DiskHit | None:
        def gain_ms(hit: DiskHit) -> float:
            return self.recompute_ms(n_held, hit.n_tokens) - hit.size_bytes / self._bytes_per_ms

        hits = [
            hit
            for hit in index.hits(key_of(prompt), len(prompt.tokens) - 1)
            if hit.n_tokens > n_held and hit.entry.parts[0].n_tokens <= self._limits.ctx_size
        ]
        best = max(hits, key=gain_ms, default=None)
        if best is None or gain_ms(best) > 0:
            return best
        # Only a read can correct the estimate, so a slow spell must not end reading for good.
        self._bytes_per_ms = max(
            self._bytes_per_ms, min(1.05 * self._bytes_per_ms, _FIRST_BYTES_PER_MS)
        )
        return None

    def observe(self, size_bytes: int, elapsed_ms: float) -> None:
        if size_bytes >= _LEAST_TIMED_BYTES and elapsed_ms > 0:
            self._bytes_per_ms = 2 / (1 / self._bytes_per_ms + elapsed_ms / size_bytes)
