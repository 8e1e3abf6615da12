"""Saved KV state in host memory, least recently used out first."""

from caravan.cluster.backend import Bytes
from caravan.cluster.kv.prefixes import BlockIndex, Prefix, PrefixTree, resume_mark

# What a state's tokens and tree nodes weigh, so that tiny states are bounded too.
_OVERHEAD_BYTES_PER_TOKEN = 48


class SavedState(Prefix):
    """One sequence's KV state, good on any backend with this fingerprint."""

    def __init__(self, prefix: Prefix, state: Bytes, fingerprint: str) -> None:
        super().__init__(prefix.salt, prefix.tokens)
        self.state = state
        self.fingerprint = fingerprint
        self.size_bytes = state.nbytes + _OVERHEAD_BYTES_PER_TOKEN * len(self.tokens)
        self.checkpoint: SavedState | None = None  # on the way to another replica: where to go on


class Checkpoint(SavedState):
    """Only the window or recurrent state after these tokens."""


class RamTier:
    def __init__(self, capacity_bytes: int, block_index: BlockIndex, keeps_history: bool) -> None:
        self._marks = None if keeps_history else block_index
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.tree: PrefixTree[SavedState] = PrefixTree(block_index)
        # A checkpoint has no cells, so the router is not told of its blocks.
        self.checkpoints: PrefixTree[SavedState] = PrefixTree(BlockIndex())
        self._by_age: dict[SavedState, None] = {}

    def put(self, saved: SavedState) -> None:
        """Adds a state, evicting the oldest. One that is here already becomes the newest."""
        if saved in self._by_age or saved.size_bytes > self.capacity_bytes:
            self.touch(saved)
            return
        while self.used_bytes + saved.size_bytes > self.capacity_bytes:
            self.drop(next(iter(self._by_age)))
        self._by_age[saved] = None
        self._tree_of(saved).add(saved, saved.hashes)
        if self._marks:
            self._marks.add([resume_mark(saved.hashes[-1])])
        self.used_bytes += saved.size_bytes

    def touch(self, saved: SavedState) -> None:
        if saved in self._by_age:
            self._by_age[saved] = self._by_age.pop(saved)

    def drop(self, saved: SavedState) -> None:
        if saved in self._by_age:
            del self._by_age[saved]
            self._tree_of(saved).remove(saved, saved.hashes)
            if self._marks:
                self._marks.remove([resume_mark(saved.hashes[-1])])
            self.used_bytes -= saved.size_bytes

    def _tree_of(self, saved: SavedState) -> PrefixTree[SavedState]:
        return self.checkpoints if isinstance(saved, Checkpoint) else self.tree
