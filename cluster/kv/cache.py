"""The KV cache: which prefixes it holds, how they are reused, and what gives way."""

from typing import NamedTuple

from caravan.cluster.backend import Backend, BatchEntry, Clock, Logits
from caravan.cluster.costs import CostCurve, shape_of
from caravan.cluster.kv.ledger import Ledger
from caravan.cluster.kv.prefixes import BlockIndex, P, Prefix, PrefixTree, reusable
from caravan.cluster.kv.ram_tier import RamTier, SavedState

# Saving is a bet that the prefix returns, so it may cost only this part of what it would spare.
_SAVE_ODDS = 0.2


class Slot(Prefix):
    """A llama.cpp sequence id and the tokens whose KV it holds."""

    def __init__(self, seq_id: int, salt: str, tokens: list[int]) -> None:
        super().__init__(salt, tokens)
        self.seq_id = seq_id


class Match(NamedTuple):
    source: Slot | SavedState | None
    n_tokens: int


class KvCache:
    """A slot is pinned from `acquire` to `release`; then it idles until its room is needed."""

    def __init__(self, backend: Backend, costs: CostCurve, ram_bytes: int, clock_ms: Clock) -> None:
        self._backend = backend
        self._limits = backend.limits
        self._costs = costs
        self._clock_ms = clock_ms
        self.ledger = Ledger(self._limits.cells, self._limits.sequence_ids)
        self.block_index = BlockIndex()
        self.ram = RamTier(ram_bytes, self.block_index)
        self._tree: PrefixTree[Slot] = PrefixTree(self.block_index)
        self._idle: dict[Slot, None] = {}  # least recently used first
        self._copy_bytes_per_ms = 1e6

    @property
    def available_cells(self) -> int:
        return self.ledger.total_cells - self.ledger.pinned_cells

    def usage(self) -> dict[str, int]:
        """Under the names of `ReplicaStatus`."""
        return {
            "kv_total_cells": self.ledger.total_cells,
            "kv_used_cells": self.ledger.pinned_cells,
            "kv_shared_cells": self.ledger.shared_cells,
            "kv_cached_cells": self.available_cells - self.ledger.free_cells,
            "ram_cache_bytes": self.ram.used_bytes,
        }

    def match(self, prompt: Prefix, limit: int, offered: SavedState | None = None) -> Match:
        """The quickest way to the KV of up to `limit` of the prompt's tokens."""
        best = Match(*self._find(self._tree, prompt, limit))
        saved, n_saved = self._find(self.ram.tree, prompt, limit)
        if offered is not None and offered.fingerprint == self._limits.fingerprint:
            n_offered = reusable(offered, prompt, limit)
            if n_offered > n_saved and (
                self._limits.rewindable or n_offered == len(offered.tokens)
            ):
                saved, n_saved = offered, n_offered
        if saved is None or len(saved.tokens) > self.available_cells:
            return best
        spared_ms = (n_saved - best.n_tokens) * self._costs.prefill_token_ms()
        pays = spared_ms > saved.state.nbytes / self._copy_bytes_per_ms
        return Match(saved, n_saved) if pays else best

    def already_pinned(self, match: Match) -> int:
        """How many of the match's cells cost nothing, because running sequences hold them."""
        if isinstance(match.source, Slot):
            return min(match.n_tokens, self.ledger.pinned_length(match.source.seq_id))
        return 0

    def acquire(self, salt: str, match: Match) -> Slot:
        """A pinned slot that holds what a fresh `match` found. Needs an id that is not pinned."""
        source, n_tokens = match
        if isinstance(source, Slot) and source in self._idle:
            del self._idle[source]
            if n_tokens == len(source.tokens) or not (self.ledger.free_ids or self._idle):
                self._offload(source, n_tokens)
                self.ledger.pin(source.seq_id)
                self.rewind(source, n_tokens)
                return source
            self._free_an_id()
            self._idle[source] = None
        else:
            if isinstance(source, SavedState):
                self.ram.touch(source)  # before evictions can push it out
            self._free_an_id()

        if isinstance(source, Slot):
            slot = Slot(self.ledger.fork(source.seq_id, n_tokens), salt, source.tokens[:n_tokens])
            self._backend.share(source.seq_id, slot.seq_id, n_tokens)
        else:
            seq_id = self.ledger.open()
            tokens = source.tokens if source and self._restore(seq_id, source) else []
            slot = Slot(seq_id, salt, tokens)
        self._tree.add(slot, slot.hashes)
        self.rewind(slot, n_tokens)
        return slot

    def make_room(self, cells: int) -> None:
        """Evict idle slots until `cells`, at most `available_cells`, are free."""
        while self.ledger.free_cells < cells:
            self._evict(next(iter(self._idle)))

    def decode(self, entries: list[BatchEntry]) -> Logits:
        """Make room for the batch, run it, and learn from its time."""
        self.make_room(sum(entry.n_tokens for entry in entries))
        started_ms = self._clock_ms()
        logits = self._backend.decode(entries)
        self._costs.observe(shape_of(entries), self._clock_ms() - started_ms)
        return logits

    def record(self, slot: Slot, entry: BatchEntry, n_kept: int, branch: int | None = None) -> None:
        """After a decode: keep the first tokens and maybe a branch, and roll the others back."""
        slot.tokens += entry.input_tokens[:n_kept]
        if n_kept < len(entry.input_tokens):
            self._backend.truncate(slot.seq_id, len(slot.tokens))
        if entry.branches:
            self._backend.graft(slot.seq_id, branch)
            if branch is not None:
                slot.tokens.append(entry.branches[branch].token)
        self.ledger.grow(slot.seq_id, len(slot.tokens) - entry.cached_len)
        if hashes := slot.rehash():
            self._tree.add(slot, hashes)

    def rewind(self, slot: Slot, n_tokens: int) -> None:
        if n_tokens < len(slot.tokens):
            self._tree.remove(slot, slot.cut(n_tokens))
            self.ledger.truncate(slot.seq_id, n_tokens)
            self._backend.truncate(slot.seq_id, n_tokens)

    def release(self, slot: Slot) -> None:
        self.ledger.unpin(slot.seq_id)
        self._idle[slot] = None
        if not slot.tokens:
            self._evict(slot)

    def checkpoint(self, slot: Slot) -> None:
        """Save a state that memory which cannot rewind is about to move past."""
        held = self.ram.tree.longest_whole(slot, len(slot.tokens))[1]
        if held < len(slot.tokens) and self._fits_ram(slot):
            self.ram.put(self._save(slot))

    def export(self, prompt: Prefix) -> SavedState | None:
        """The state that would spare another replica most of this prompt."""
        source = self.match(prompt, len(prompt.tokens) - 1).source
        return self._save(source) if isinstance(source, Slot) else source

    def _find(self, tree: PrefixTree[P], prompt: Prefix, limit: int) -> tuple[P | None, int]:
        if self._limits.rewindable:
            return tree.longest(prompt, limit)
        found, n_tokens = tree.longest_whole(prompt, limit)
        busy = isinstance(found, Slot) and found not in self._idle
        return (None, 0) if busy else (found, n_tokens)

    def _restore(self, seq_id: int, saved: SavedState) -> bool:
        self.make_room(len(saved.tokens))
        started_ms = self._clock_ms()
        try:
            self._backend.restore(seq_id, saved.state)
        except ValueError:
            self.ram.drop(saved)
            return False
        self._time_copy(saved.state.nbytes, started_ms)
        self.ledger.grow(seq_id, len(saved.tokens))
        return True

    def _free_an_id(self) -> None:
        if not self.ledger.free_ids:
            self._evict(next(iter(self._idle)))

    def _evict(self, slot: Slot) -> None:
        self._offload(slot, 0)
        del self._idle[slot]
        self._tree.remove(slot, slot.hashes)
        self.ledger.close(slot.seq_id)
        self._backend.truncate(slot.seq_id, 0)

    def _offload(self, slot: Slot, n_staying: int) -> None:
        """Save a slot that is about to lose all but its first tokens, if that is a good bet."""
        if n_staying == len(slot.tokens) or not self._fits_ram(slot):
            return
        older, n_older = self._find(self.ram.tree, slot, len(slot.tokens))
        n_lost = len(slot.tokens) - max(n_staying, n_older, self.ledger.shared_length(slot.seq_id))
        copy_ms = len(slot.tokens) * self._limits.bytes_per_cell / self._copy_bytes_per_ms
        if n_lost and copy_ms <= _SAVE_ODDS * n_lost * self._costs.prefill_token_ms():
            if older is not None and self._limits.rewindable and n_older == len(older.tokens):
                self.ram.drop(older)
            self.ram.put(self._save(slot))

    def _fits_ram(self, slot: Slot) -> bool:
        return len(slot.tokens) * self._limits.bytes_per_cell < self.ram.capacity_bytes

    def _save(self, slot: Slot) -> SavedState:
        started_ms = self._clock_ms()
        state = self._backend.save(slot.seq_id)
        self._time_copy(state.nbytes, started_ms)
        return SavedState(slot, state, self._limits.fingerprint)

    def _time_copy(self, size_bytes: int, started_ms: float) -> None:
        elapsed_ms = self._clock_ms() - started_ms
        if elapsed_ms > 1.0:  # shorter copies measure the call, not the memory
            self._copy_bytes_per_ms += 0.3 * (size_bytes / elapsed_ms - self._copy_bytes_per_ms)
