"""The KV cache: which prefixes it holds, how they are reused, and what gives way."""

import math
from copy import copy
from typing import NamedTuple
from weakref import WeakKeyDictionary

from caravan.cluster.backend import Backend, BatchEntry, Bytes, Clock, Logits, Meanwhile
from caravan.cluster.costs import CostCurve, shape_of
from caravan.cluster.kv.checkpoints import choose_checkpoints
from caravan.cluster.kv.ledger import Ledger
from caravan.cluster.kv.prefixes import BlockIndex, Prefix, PrefixTree, resume_mark, reusable
from caravan.cluster.kv.ram_tier import Checkpoint, RamTier, SavedState
from caravan.cluster.media import NO_SPANS, MediaSpans
from caravan.cluster.messages import ONE_OFF

# A prefix may never return, so its copy may cost only this share of the prefill that it spares.
_SAVE_COST_SHARE, _CHECKPOINT_COST_SHARE = 0.2, 0.5
_LEAST_CHECKPOINT_GAIN_TOKENS = 32  # a checkpoint also cuts a chunk of prefill in two


class Slot(Prefix):
    """A llama.cpp sequence id and the tokens whose KV it holds."""

    def __init__(self, seq_id: int, salt: str, tokens: list[int]) -> None:
        super().__init__(salt, tokens)
        self.seq_id = seq_id
        self.prompt_tokens = 0  # of the last sequence that ran in it
        self.stops: list[int] = []  # in order, the lengths at which it is to take a checkpoint
        self.bookmark: int | None = None  # the length that it can go back to

    def until_stop(self, n_tokens: int) -> int:
        """How many of so many tokens the next decode may have."""
        return min(n_tokens, self.stops[0] - len(self.tokens)) if self.stops else n_tokens


class Match(NamedTuple):
    source: Slot | SavedState | None
    n_tokens: int
    checkpoint: SavedState | None = None  # at `n_tokens`, if the source cannot go back there
    common_tokens: int = 0  # that it has in common with the prompt, usable or not


class KvCache:
    """A slot is pinned from `acquire` to `release`; then it idles until its room is needed."""

    def __init__(self, backend: Backend, costs: CostCurve, ram_bytes: int, clock_ms: Clock) -> None:
        self._backend = backend
        self._limits = backend.limits
        self._memory = self._limits.memory
        self._costs = costs
        self._clock_ms = clock_ms
        self.ledger = Ledger(self._limits.cells, self._limits.sequence_ids)
        self.block_index = BlockIndex()
        self.ram = RamTier(ram_bytes, self.block_index, self._memory.keeps_history)
        self._tree: PrefixTree[Slot] = PrefixTree(self.block_index)
        self._idle: dict[Slot, list[int]] = {}  # least recently used first, with its resume marks
        self.copy_bytes_per_ms = 1e6
        # A disk tier has yet to see these ended sequences. Each has its prompt's length.
        # The keys are weak, so a state that leaves the RAM tier leaves this too.
        self.unsaved: WeakKeyDictionary[Slot | SavedState, int] = WeakKeyDictionary()

    @property
    def available_cells(self) -> int:
        return self.ledger.total_cells - self.ledger.pinned_cells

    def usage(self) -> dict[str, int]:
        """The cache's figures, under the names of `ReplicaStatus`'s fields."""
        return {
            "kv_total_cells": self.ledger.total_cells,
            "kv_used_cells": self.ledger.pinned_cells,
            "kv_shared_cells": self.ledger.shared_cells,
            "kv_cached_cells": self.available_cells - self.ledger.free_cells,
            "ram_cache_bytes": self.ram.used_bytes,
        }

    def match(self, prompt: Prefix, limit: int, offered: SavedState | None = None) -> Match:
        """The quickest way to the KV of up to `limit` of the prompt's tokens."""
        best = self._find(self._tree, prompt, limit)
        if not (self._memory.shares or best.source in self._idle):
            best = Match(None, 0)
        saved = self._find(self.ram.tree, prompt, limit)
        best = best._replace(common_tokens=max(best.common_tokens, saved.common_tokens))
        if offered is not None and offered.fingerprint == self._limits.fingerprint:
            end = offered.checkpoint or offered
            n_offered = reusable(end, prompt, limit)
            is_usable = self._memory.keeps_history or n_offered == len(end.tokens)
            if is_usable and n_offered > saved.n_tokens:
                saved = Match(offered, n_offered, offered.checkpoint)
        source = saved.source
        if not isinstance(source, SavedState) or len(source.tokens) > self.available_cells:
            return best
        spared_ms = (saved.n_tokens - best.n_tokens) * self._costs.prefill_token_ms()
        pays = spared_ms > source.state.nbytes / self.copy_bytes_per_ms
        return saved._replace(common_tokens=best.common_tokens) if pays else best

    def already_pinned(self, match: Match) -> int:
        """How many of the match's cells cost nothing, because running sequences hold them."""
        if isinstance(match.source, Slot):
            return min(match.n_tokens, self.ledger.pinned_length(match.source.seq_id))
        return 0

    def acquire(self, salt: str, match: Match) -> Slot:
        """A pinned slot that holds what a fresh `match` found. Needs an id that is not pinned."""
        source, n_tokens, checkpoint, _ = match
        if isinstance(source, Slot) and source in self._idle:
            self._clear_idle(source)
            if self._goes_on_in_place(source, n_tokens):
                self._offload(source, n_tokens)
                self.unsaved.pop(source, None)
                self.ledger.pin(source.seq_id)
                return self._go_back(source, n_tokens, checkpoint)
            self._free_an_id()
            self._set_idle(source)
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
        return self._go_back(slot, n_tokens, checkpoint)

    def plan_checkpoints(
        self, slot: Slot, prompt: list[int], match: Match, spans: MediaSpans = NO_SPANS
    ) -> None:
        """Chooses where a slot takes checkpoints while it reads the rest of this prompt."""
        memory, slot.prompt_tokens = self._memory, len(prompt)
        if not memory.keeps_history and memory.checkpoint_bytes < self.ram.capacity_bytes:
            gain = self._checkpoint_gain_tokens()
            cached, branch, between = len(slot.tokens), match.common_tokens, memory.control_tokens
            slot.stops = choose_checkpoints(prompt, between, cached, branch, gain, spans)

    def make_room(self, cells: int) -> None:
        """Evict idle slots until `cells`, at most `available_cells`, are free."""
        while self.ledger.free_cells < cells:
            self._evict(next(iter(self._idle)))

    def decode(self, entries: list[BatchEntry], meanwhile: Meanwhile = None) -> Logits:
        """Make room for the batch, run it, and learn from its time."""
        self.make_room(sum(entry.n_tokens for entry in entries))
        started_ms = self._clock_ms()
        logits = self._backend.decode(entries, meanwhile)
        self._costs.observe(shape_of(entries), self._clock_ms() - started_ms)
        return logits

    def record(self, slot: Slot, entry: BatchEntry, n_kept: int, branch: int | None = None) -> None:
        """After a decode: keep the first tokens and maybe a branch, and roll the others back.

        A slot with a bookmark keeps all of the tokens or none.
        """
        if n_kept < len(entry.input_tokens):
            if slot.bookmark is not None:
                self.end_bookmark(slot, go_back=True)
                return
            self._backend.truncate(slot.seq_id, len(slot.tokens) + n_kept)
        slot.tokens += entry.input_tokens[:n_kept]
        if entry.branches:
            self._backend.graft(slot.seq_id, branch)
            if branch is not None:
                slot.tokens.append(entry.branches[branch].token)
        self._grown(slot, len(slot.tokens) - entry.cached_len)

    def _grown(self, slot: Slot, n_cells: int) -> None:
        self.ledger.grow(slot.seq_id, n_cells)
        if hashes := slot.rehash():
            self._tree.add(slot, hashes)
        if slot.stops and slot.stops[0] == len(slot.tokens):
            del slot.stops[0]
            self._checkpoint(slot)

    def bookmark(self, slot: Slot) -> None:
        self.end_bookmark(slot)
        self._backend.bookmark(slot.seq_id)
        slot.bookmark = len(slot.tokens)

    def end_bookmark(self, slot: Slot, *, go_back: bool = False) -> None:
        if slot.bookmark is not None:
            self._backend.end_bookmark(slot.seq_id, go_back=go_back)
            self._cut(slot, slot.bookmark if go_back else len(slot.tokens))
            slot.bookmark = None

    def rewind(self, slot: Slot, n_tokens: int) -> None:
        """Memory without history goes further back: to its bookmark, or else to the start."""
        if n_tokens < len(slot.tokens):
            self.end_bookmark(slot, go_back=True)
        if n_tokens < len(slot.tokens):
            self._cut(slot, n_tokens if self._memory.keeps_history else 0)
            self._backend.truncate(slot.seq_id, len(slot.tokens))

    def release(self, slot: Slot) -> None:
        self.end_bookmark(slot, go_back=True)
        slot.stops = []
        self.ledger.unpin(slot.seq_id)
        self._set_idle(slot)
        if not slot.salt.endswith(ONE_OFF):
            self.unsaved[slot] = min(slot.prompt_tokens, len(slot.tokens))
        if not slot.tokens:
            self._evict(slot)

    def export(self, prompt: Prefix) -> SavedState | None:
        """The state that would spare another replica most of this prompt."""
        source, _, checkpoint, _ = self.match(prompt, len(prompt.tokens) - 1)
        saved = self.save(source) if isinstance(source, Slot) else copy(source)
        if saved is not None:
            saved.checkpoint = checkpoint
        return saved

    def save(self, slot: Slot) -> SavedState:
        started_ms = self._clock_ms()
        state = self._backend.save(slot.seq_id)
        self._time_copy(state.nbytes, started_ms)
        return SavedState(slot, state, self._limits.fingerprint)

    def save_cells(self, slot: Slot, start: int, end: int) -> tuple[int, Bytes]:
        """Saves the cells from `start` to about `end`, and returns their true end too.

        The memory must keep its history. A backend saves up to a sequence's end, so an earlier
        end takes a fork, if an id is free.
        """
        can_fork = self._memory.shares and (self.ledger.free_ids or self._idle)
        if end >= len(slot.tokens) or not can_fork:
            return len(slot.tokens), self._backend.save_tail(slot.seq_id, start)
        self._free_an_id()
        fork = self.ledger.open()
        self._backend.share(slot.seq_id, fork, end)
        try:
            return end, self._backend.save_tail(fork, start)
        finally:
            self._backend.truncate(fork, 0)
            self.ledger.close(fork)

    def restore_cells(self, slot: Slot, start: int, tokens: list[int], state: Bytes) -> bool:
        """Adds what `save_cells` gave, or for memory without history, what `save` gave.

        If that fails, the slot may have lost its own tokens too.
        """
        self.rewind(slot, start)
        if len(tokens) > self.available_cells:
            return False
        self.make_room(len(tokens))
        started_ms = self._clock_ms()
        try:
            if self._memory.keeps_history:
                self._backend.restore_tail(slot.seq_id, start, state)
            else:
                self._backend.restore(slot.seq_id, state)
        except ValueError:
            self._cut(slot, 0)
            self._backend.truncate(slot.seq_id, 0)
            return False
        self._time_copy(state.nbytes, started_ms)
        slot.tokens += tokens
        slot.stops = [stop for stop in slot.stops if stop >= len(slot.tokens)]
        self._grown(slot, len(tokens))
        return True

    def state_bytes(self, prefix: Prefix) -> int:
        return len(prefix.tokens) * self._limits.bytes_per_cell + self._memory.checkpoint_bytes

    def copy_ms(self, source: Slot | SavedState) -> float:
        """How long it should take to get its state into host memory."""
        return self.state_bytes(source) / self.copy_bytes_per_ms if isinstance(source, Slot) else 0

    def checkpoints_along(self, prefix: Prefix) -> list[SavedState]:
        """The checkpoints before the prefix's end, the last one first."""
        found: list[SavedState] = []
        n_tokens = len(prefix.tokens)
        while n_tokens:
            checkpoint, n_tokens = self.ram.checkpoints.longest_whole(prefix, n_tokens - 1)
            found += [checkpoint] if checkpoint else []
        return found

    def _find(
        self, tree: PrefixTree[Slot] | PrefixTree[SavedState], prompt: Prefix, limit: int
    ) -> Match:
        source, common = tree.longest(prompt, limit)
        if self._memory.keeps_history or not common:
            return Match(source, common, None, common)
        checkpoint, n_tokens = self.ram.checkpoints.longest_whole(prompt, common)
        whole, n_whole = tree.longest_whole(prompt, common, max(1, n_tokens))
        if whole or not checkpoint:
            return Match(whole, n_whole, None, common)
        return Match(source, n_tokens, checkpoint, common)

    def _goes_on_in_place(self, source: Slot, n_tokens: int) -> bool:
        """Whether to cut an idle slot short, and not to fork it."""
        n_lost = len(source.tokens) - n_tokens
        if not (n_lost and self._memory.shares and (self.ledger.free_ids or self._idle)):
            return True
        if self.ledger.free_ids or self._memory.keeps_history:
            return False
        oldest = next(iter(self._idle))  # ids are scarce here, and a fork would take this one's
        return n_lost < len(oldest.tokens) - self.ledger.shared_length(oldest.seq_id)

    def _go_back(self, slot: Slot, n_tokens: int, checkpoint: SavedState | None) -> Slot:
        if checkpoint is None or not slot.tokens:
            self.rewind(slot, n_tokens)
            return slot
        try:
            self._backend.resume(slot.seq_id, n_tokens, checkpoint.state)
        except ValueError:
            self.ram.drop(checkpoint)
            n_tokens = 0
        else:
            self.ram.put(checkpoint)
        self._cut(slot, n_tokens)
        return slot

    def _cut(self, slot: Slot, n_tokens: int) -> None:
        self._tree.remove(slot, slot.cut(n_tokens))
        self.ledger.truncate(slot.seq_id, n_tokens)

    def _set_idle(self, slot: Slot) -> None:
        self._idle[slot] = [] if self._memory.keeps_history else [resume_mark(slot.hashes[-1])]
        self.block_index.add(self._idle[slot])

    def _clear_idle(self, slot: Slot) -> None:
        self.block_index.remove(self._idle.pop(slot))

    def _checkpoint_gain_tokens(self) -> int:
        """The fewest tokens of prefill that a checkpoint must spare to be worth its copy."""
        copy_ms = self._memory.checkpoint_bytes / self.copy_bytes_per_ms
        tokens = math.ceil(copy_ms / (_CHECKPOINT_COST_SHARE * self._costs.prefill_token_ms()))
        return max(tokens, _LEAST_CHECKPOINT_GAIN_TOKENS)

    def _checkpoint(self, slot: Slot) -> None:
        length = len(slot.tokens)
        earlier, n_earlier = self.ram.checkpoints.longest_whole(slot, length)
        if length - n_earlier < self._checkpoint_gain_tokens():
            if earlier:
                self.ram.touch(earlier)
        elif self._memory.checkpoint_bytes < self.ram.capacity_bytes:
            started_ms = self._clock_ms()
            state = self._backend.checkpoint(slot.seq_id)
            self._time_copy(state.nbytes, started_ms)
            self.ram.put(Checkpoint(slot, state, self._limits.fingerprint))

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
        self.unsaved.pop(slot, None)
        self._clear_idle(slot)
        self._tree.remove(slot, slot.hashes)
        self.ledger.close(slot.seq_id)
        self._backend.truncate(slot.seq_id, 0)

    def _offload(self, slot: Slot, n_staying: int) -> None:
        """Save a slot that is about to lose all but its first tokens, if the copy is cheap."""
        size_bytes = self.state_bytes(slot)
        if n_staying == len(slot.tokens) or size_bytes >= self.ram.capacity_bytes:
            return
        older, n_older, _, _ = self._find(self.ram.tree, slot, len(slot.tokens))
        n_lost = len(slot.tokens) - max(n_staying, n_older, self._shared_tokens(slot))
        if n_lost and (
            self.copy_ms(slot) <= _SAVE_COST_SHARE * n_lost * self._costs.prefill_token_ms()
        ):
            if isinstance(older, SavedState) and n_older == len(older.tokens):
                self.ram.drop(older)
            self.ram.put(saved := self.save(slot))
            if slot in self.unsaved:
                self.unsaved[saved] = self.unsaved[slot]

    def _shared_tokens(self, slot: Slot) -> int:
        """How much of it other slots could give."""
        shared = self.ledger.shared_length(slot.seq_id)
        if self._memory.keeps_history:
            return shared
        return self.ram.checkpoints.longest_whole(slot, shared)[1]

    def _time_copy(self, size_bytes: int, started_ms: float) -> None:
        elapsed_ms = self._clock_ms() - started_ms
        if elapsed_ms > 1.0:  # shorter copies measure the call, not the memory
            self.copy_bytes_per_ms += 0.3 * (size_bytes / elapsed_ms - self.copy_bytes_per_ms)
