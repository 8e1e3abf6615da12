"""Saved KV state in host memory, least recently used out first."""

from caravan.cluster.backend import Bytes
from caravan.cluster.kv.prefixes import BlockIndex, Prefix, PrefixTree

# What a state's tokens and tree nodes weigh, so that tiny states are bounded too.
_OVERHEAD_BYTES_PER_TOKEN = 48


class SavedState(Prefix):
    """One sequence's KV state, good on any backend with this fingerprint."""

    def __init__(self, prefix: Prefix, state: Bytes, fingerprint: str) -> None:
        super().__init__(prefix.salt, prefix.tokens)
        self.state = state
        self.fingerprint = fingerprint
        self.size_bytes = state.nbytes + _OVERHEAD_BYTES_PER_TOKEN * len(self.tokens)


class RamTier:
    def __init__(self, capacity_bytes: int, block_index: BlockIndex) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.tree: PrefixTree[SavedState] = PrefixTree(block_index)
        self._by_age: dict[SavedState, None] = {}

    def put(self, saved: SavedState) -> None:
        if saved.size_bytes > self.capacity_bytes:
            return
        while self.used_bytes + saved.size_bytes > self.capacity_bytes:
            self.drop(next(iter(self._by_age)))
        self._by_age[saved] = None
        self.tree.add(saved, saved.hashes)
        self.used_bytes += saved.size_bytes

    def touch(self, saved: SavedState) -> None:
        if saved in self._by_age:
            self._by_age[saved] = self._by_age.pop(saved)

    def drop(self, saved: SavedState) -> None:
        if saved in self._by_age:
            del self._by_age[saved]
            self.tree.remove(saved, saved.hashes)
            self.used_bytes -= saved.size_bytes
