"""Who runs: admission in order of rank, and preemption of the newest when cells run out."""

from bisect import insort
from collections.abc import Callable

from caravan.cluster.backend import Limits
from caravan.cluster.kv.cache import KvCache, Match, Slot
from caravan.cluster.kv.prefixes import reusable
from caravan.cluster.sequence import SequenceState

# Cells kept free for each running sequence to grow into, or a newcomer would be preempted at once.
_HEADROOM_CELLS = 32
# A shorter common prefix is quicker to compute twice than to wait a step for.
_WORTH_WAITING_TOKENS = 16
# The same for cells from a prefill replica, which may have other prompts to read first.
_WORTH_RECEIVING_TOKENS = 64


def _rank(sequence: SequenceState) -> float:
    return sequence.rank


class Scheduler:
    """After `schedule`, the pending tokens of all running sequences fit in the cache."""

    def __init__(
        self, cache: KvCache, limits: Limits, ask: Callable[[SequenceState, set[str]], None]
    ) -> None:
        """`ask` is told when a sequence begins to wait for the embeddings of some media chunks."""
        self._cache = cache
        self._limits = limits
        self._ask = ask
        self.awaiting_media: dict[SequenceState, set[str]] = {}  # these hold up nobody
        self.waiting: list[SequenceState] = []  # both in order of rank
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._is_settled = False  # nobody has come or gone since `schedule`

    @property
    def only_waits(self) -> bool:
        """Whether all that runs is paused for a hand-over, and nobody else could be admitted."""
        return self._is_settled and bool(self.running) and all(s.is_paused for s in self.running)

    @property
    def spare_cells(self) -> int:
        """A line of stages counts guesses in flight as cached, so `pending` may be negative."""
        return self._cache.available_cells - sum(max(0, s.pending) for s in self.running)

    def add(self, sequence: SequenceState) -> None:
        self._is_settled = False
        if not (sequence.spans and self._awaits_media(sequence, self._match(sequence).n_tokens)):
            insort(self.waiting, sequence, key=_rank)

    def supplied(self, sequence: SequenceState) -> None:
        wanted = self.awaiting_media.get(sequence)
        if wanted and wanted <= sequence.embeddings.keys():
            del self.awaiting_media[sequence]
            self._is_settled = False
            insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: SequenceState) -> None:
        """Its cells stay cached, for a later request or for its own return."""
        self._is_settled = False
        if sequence.slot is None:
            if not self.awaiting_media.pop(sequence, None):
                self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._cache.release(sequence.slot)
        sequence.slot, sequence.generating = None, False

    def schedule(self, now_ms: float) -> None:
        while self.spare_cells < 0:
            newest = self.running[-1]
            self.remove(newest)
            newest.rehash()
            self.add(newest)
            self.preemptions += 1
        if self.waiting:
            self._admit(now_ms)
        self._is_settled = True

    def _admit(self, now_ms: float) -> None:
        """Stop at the first that does not fit: those behind it would starve it."""
        for sequence in self.waiting[: self._limits.parallel - len(self.running)]:
            if self.running and (sequence.alone or self.running[0].alone):
                return
            leader = sequence.leader
            if leader and leader.slot and leader.cached < sequence.fork_at:
                continue
            match = self._match(sequence)
            if self._follow(sequence, match.n_tokens):
                continue
            needed = len(sequence.tokens) - self._cache.already_pinned(match)
            headroom = sum(min(s.room, _HEADROOM_CELLS) for s in (*self.running, sequence))
            if self.running and needed + headroom > self.spare_cells:
                return
            self.waiting.remove(sequence)
            slot, sequence.offered = self._cache.acquire(sequence.salt, match), None
            if self._awaits_media(sequence, len(slot.tokens)):  # what was cached has gone since
                self._cache.release(slot)
                continue
            sequence.slot = slot
            self._cache.plan_checkpoints(slot, sequence.request.prompt, match, sequence.spans)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(sequence.cached, sequence.prompt_tokens)
                sequence.queue_ms = now_ms - sequence.arrived_ms
            insort(self.running, sequence, key=_rank)

    def _match(self, sequence: SequenceState) -> Match:
        """It never ends inside a media chunk, whose cells have no positions of their own."""
        limit = sequence.reusable_tokens
        while True:
            match = self._cache.match(sequence, limit, sequence.offered)
            if (limit := sequence.spans.whole(match.n_tokens)) == match.n_tokens:
                return match

    def _awaits_media(self, sequence: SequenceState, n_cached: int) -> bool:
        if missing := sequence.missing_chunks(n_cached):
            self.awaiting_media[sequence] = missing
            self._ask(sequence, missing)
        return bool(missing)

    def _follow(self, sequence: SequenceState, n_cached: int) -> bool:
        """Have the sequence wait for a running one that is about to compute its prefix."""
        sequence.leader = None
        whole = sequence.spans.whole
        limit = whole(sequence.reusable_tokens)
        memory = self._limits.memory
        if not memory.shares or n_cached == limit:
            return False
        enough = min(limit, n_cached + _WORTH_WAITING_TOKENS)
        for other in self.running:
            common = 0 if other.generating else whole(reusable(other, sequence, limit))
            common = min(common, other.reads_up_to or common)
            if other.is_receiving and common < min(limit, n_cached + _WORTH_RECEIVING_TOKENS):
                continue
            if common >= enough and (memory.keeps_history or _passes(other, common)):
                sequence.leader, sequence.fork_at, enough = other, common, common + 1
        if sequence.leader and sequence.leader.slot and not memory.keeps_history:
            _stop_for(sequence, sequence.leader.slot)
        return sequence.leader is not None


def _passes(leader: SequenceState, n_tokens: int) -> bool:
    """Whether it is yet to have that length. A state that it receives skips all but the end."""
    return leader.cached < n_tokens and not (
        leader.is_receiving and n_tokens < leader.reusable_tokens
    )


def _stop_for(follower: SequenceState, slot: Slot) -> None:
    """Memory without history forks only at its end, so a chunk of the leader's ends there."""
    slack = 0 if follower.fork_at == follower.reusable_tokens else _WORTH_WAITING_TOKENS
    if near := [stop for stop in slot.stops if 0 <= follower.fork_at - stop <= slack]:
        follower.fork_at = near[-1]
    else:
        insort(slot.stops, follower.fork_at)
