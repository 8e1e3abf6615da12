"""The drafter's side: a llama.cpp draft model. All its state can be rebuilt from requests."""

from caravan.cluster.backend import Backend, BatchEntry, BatchKind, Clock, Logits
from caravan.cluster.costs import CostCurve
from caravan.cluster.kv.cache import KvCache, Slot
from caravan.cluster.kv.prefixes import Prefix, common_length
from caravan.cluster.sampling.history import TokenMirror
from caravan.cluster.speculation.guessing import goes_on, guess
from caravan.cluster.speculation.messages import (
    MAX_INLINE_CATCH_UP_TOKENS,
    DraftItem,
    DraftReply,
    DraftRequest,
    SequenceDraft,
    SequenceStart,
)

_FORGET_AFTER_MS = 60_000.0  # a target that has died never reports its sequences finished


class _DraftSequence:
    def __init__(self, start_info: SequenceStart) -> None:
        self.start_info = start_info
        self.tokens: list[int] = []
        self.mirror = TokenMirror()
        self.sure_tokens = 0  # the first so many, which the target will not take back
        self.slot: Slot | None = None
        self.used_ms = 0.0

    @property
    def pending(self) -> int:
        return len(self.tokens) - (len(self.slot.tokens) if self.slot else 0)


class _DraftCall:
    """One request while its tokens are drafted."""

    def __init__(self, request: DraftRequest) -> None:
        self.request = request
        self.drafts: list[SequenceDraft] = []
        self.active: list[tuple[_DraftSequence, SequenceDraft]] = []

    def goes_on(self, depth: int) -> bool:
        return goes_on(self.request, [drafted for _, drafted in self.active], depth)


class DraftEngine:
    """Drafts for the sequences of several targets in shared decodes and a shared cache."""

    def __init__(self, backend: Backend, clock_ms: Clock, ram_bytes: int = 0) -> None:
        """`ram_bytes` are for the checkpoints of memory without history."""
        self._limits = backend.limits
        self._clock_ms = clock_ms
        self.costs = CostCurve()
        self.cache = KvCache(backend, self.costs, ram_bytes, clock_ms)
        self.sequences: dict[tuple[str, str], _DraftSequence] = {}  # least recently used first
        self.served = self.drafted_tokens = self.steps = 0

    def draft(self, requests: list[DraftRequest]) -> list[DraftReply]:
        started_ms = self._clock_ms()
        self.expire()
        for request in requests:
            for sequence_id in request.finished:
                self._drop((request.target, sequence_id))
        calls = [_DraftCall(request) for request in requests]
        busy: dict[_DraftSequence, int] = {}  # with the cells that each may still fill
        for call in calls:
            budget = call.request.prefill_tokens
            for item in call.request.items:
                budget -= self._prepare(call, item, budget, busy)

        depth, planned_ms = 0, self._clock_ms() - started_ms
        length = sum(len(sequence.tokens) for sequence in busy) // max(1, len(busy))
        step_ms, token_ms = self.costs.step_ms(length), self.costs.prefill_token_ms(length)
        while going := [call for call in calls if call.goes_on(depth)]:
            pending = [sequence.pending for call in going for sequence, _ in call.active]
            before_ms = self._clock_ms()
            self._step(going)
            if max(pending) > 2:  # catching up on steps that it sat out
                planned_ms += self._clock_ms() - before_ms
            else:
                planned_ms += step_ms + (len(pending) - 1) * token_ms
            depth += 1
        # The rest, such as reading its own last guess in the first step, counts as round trip.
        busy_ms = min(planned_ms, self._clock_ms() - started_ms)
        # Asked again, since times from a start on busy cores are wrong until these steps.
        step_ms, token_ms = self.costs.step_ms(length), self.costs.prefill_token_ms(length)
        return [DraftReply(call.drafts, busy_ms, step_ms, token_ms) for call in calls]

    def expire(self) -> None:
        for key, sequence in list(self.sequences.items()):
            if self._clock_ms() - sequence.used_ms < _FORGET_AFTER_MS:
                break
            self._drop(key)

    def _prepare(
        self, call: _DraftCall, item: DraftItem, budget: int, busy: dict[_DraftSequence, int]
    ) -> int:
        """Bring one sequence up to date, and return how many tokens that decoded."""
        key = call.request.target, item.id
        if self.sequences.get(key) in busy:  # a call that its target gave up on came first
            call.drafts.append(SequenceDraft(item.id, [], lost=True))
            return 0
        if item.start_info is not None:
            self._drop(key)
            self.sequences[key] = _DraftSequence(item.start_info)
            self.served += 1
        drafted = SequenceDraft(item.id, [], lost=key not in self.sequences)
        call.drafts.append(drafted)
        if drafted.lost:
            return 0
        sequence = self.sequences[key] = self.sequences.pop(key)
        sequence.used_ms = self._clock_ms()
        last = self._limits.vocabulary_size - 1  # the target's may be padded further
        sequence.tokens[item.start :] = [min(token, last) for token in item.tokens]
        sequence.mirror.rewind(item.start)
        sequence.sure_tokens = len(sequence.tokens) - item.assumed_tokens
        if sequence.slot is not None:
            if sequence.slot.bookmark == len(sequence.tokens):
                # Asked again at the same place, it could get its logits only by starting afresh.
                self.cache.end_bookmark(sequence.slot, go_back=True)
                self.cache.bookmark(sequence.slot)
                drafted.backlog_tokens = 1
                return 0
            agreed = min(item.start, len(sequence.slot.tokens))
            agreed = common_length(sequence.slot.tokens, sequence.tokens, agreed)
            self.cache.rewind(sequence.slot, min(agreed, len(sequence.tokens) - 1))

        decoded = 0
        if self._reserve(sequence, len(call.request.min_acceptance_by_depth), busy):
            fair_share = max(1, self._limits.batch_tokens // self._limits.parallel)
            inline_tokens = min(MAX_INLINE_CATCH_UP_TOKENS, fair_share)
            while not self._is_ready(sequence, inline_tokens) and decoded < budget:
                size = min(sequence.pending - 1, budget - decoded, self._limits.batch_tokens)
                size = self._next_run(sequence, size)
                self._decode([(sequence, size)], BatchKind.PREFILL_CHUNK)
                decoded += size
                busy[sequence] -= size
            if self._is_ready(sequence, inline_tokens):
                call.active.append((sequence, drafted))
                return decoded
        drafted.backlog_tokens, drafted.refused = sequence.pending, sequence not in busy
        return decoded

    def _is_ready(self, sequence: _DraftSequence, inline_tokens: int) -> bool:
        """Whether the first draft decode can take all that it has yet to read."""
        pending = sequence.pending
        return pending <= inline_tokens and self._next_run(sequence, pending) == pending

    def _next_run(self, sequence: _DraftSequence, n_tokens: int) -> int:
        """Memory without history ends a run where it takes a checkpoint or a bookmark."""
        assert sequence.slot is not None
        sure = sequence.sure_tokens - len(sequence.slot.tokens)
        if self._limits.memory.keeps_history or sure <= 0:
            return n_tokens
        return sequence.slot.until_stop(min(n_tokens, sure))

    def _reserve(
        self, sequence: _DraftSequence, depth: int, busy: dict[_DraftSequence, int]
    ) -> bool:
        """Find it an id and cells, at the cost of sequences that are not in this call."""
        if len(sequence.tokens) + depth > self._limits.ctx_size:
            return False
        if len(busy) >= self._limits.parallel:
            return False
        holding = [f for f in self.sequences.values() if f.slot and f is not sequence]
        spare = [f for f in reversed(holding) if f not in busy]
        if sequence.slot is None:
            if len(holding) >= self._limits.sequence_ids:
                self._release(spare.pop())
            prefix = Prefix(sequence.start_info.salt, sequence.tokens)
            match = self.cache.match(prefix, min(sequence.sure_tokens, len(sequence.tokens) - 1))
            sequence.slot = self.cache.acquire(prefix.salt, match)
            prompt = sequence.tokens[: sequence.start_info.prompt_tokens]
            self.cache.plan_checkpoints(sequence.slot, prompt, match)
        needed = sequence.pending + depth
        while needed + sum(busy.values()) > self.cache.available_cells:
            if not spare:
                self._release(sequence)  # what it has pinned may be promised to others
                return False
            self._release(spare.pop())
        busy[sequence] = needed
        return True

    def _step(self, calls: list[_DraftCall]) -> None:
        batch = [(sequence, sequence.pending) for call in calls for sequence, _ in call.active]
        rows = iter(self._decode(batch, BatchKind.DECODE_STEP))
        for call in calls:
            call.active = [
                (sequence, drafted)
                for sequence, drafted in call.active
                if self._guess(sequence, drafted, next(rows), call.request.runners_up)
            ]

    def _guess(
        self, sequence: _DraftSequence, drafted: SequenceDraft, row: Logits, runner_up: bool
    ) -> bool:
        """Returns whether more can follow."""
        start, tokens = sequence.start_info, sequence.tokens
        guessed = guess(row, start, tokens, sequence.mirror, drafted, runner_up)
        self.drafted_tokens += guessed
        return guessed and sequence.tokens[-1] not in self._limits.end_tokens

    def _decode(self, batch: list[tuple[_DraftSequence, int]], kind: BatchKind) -> Logits:
        slots, entries = [], []
        for sequence, size in batch:
            assert sequence.slot is not None
            cached = len(sequence.slot.tokens)
            if cached == sequence.sure_tokens and not self._limits.memory.keeps_history:
                self.cache.bookmark(sequence.slot)
            tokens = sequence.tokens[cached : cached + size]
            rows = int(kind is BatchKind.DECODE_STEP)
            slots.append(sequence.slot)
            entries.append(BatchEntry(sequence.slot.seq_id, kind, tokens, cached, rows))
        logits = self.cache.decode(entries)
        self.steps += 1
        for slot, entry in zip(slots, entries, strict=True):
            self.cache.record(slot, entry, entry.n_tokens)
        return logits

    def _release(self, sequence: _DraftSequence) -> None:
        if sequence.slot is not None:
            self.cache.release(sequence.slot)
            sequence.slot = None

    def _drop(self, key: tuple[str, str]) -> None:
        if key in self.sequences:
            self._release(self.sequences.pop(key))
