"""The drafter's side: a llama.cpp draft model. Its state is all soft."""

from collections.abc import Callable

import numpy as np

from caravan.cluster.arrays import Logits
from caravan.cluster.backend import Backend
from caravan.cluster.batch import BatchEntry, BatchKind
from caravan.cluster.costs import CostCurve, shape_of
from caravan.cluster.kv.cache import KvCache, Slot
from caravan.cluster.kv.prefixes import Prefix, common_length
from caravan.cluster.sampling.logprobs import confidence
from caravan.cluster.sampling.penalties import adjust
from caravan.cluster.sampling.sampler import sample
from caravan.cluster.speculation.acceptance import probability_bin
from caravan.cluster.speculation.messages import (
    RIDING_TOKENS,
    Drafted,
    DraftItem,
    DraftReply,
    DraftRequest,
    Opening,
)

_FORGET_AFTER_MS = 60_000.0  # a dead target says nothing


class _Followed:
    def __init__(self, opening: Opening) -> None:
        self.opening = opening
        self.tokens: list[int] = []
        self.slot: Slot | None = None
        self.used_ms = 0.0

    @property
    def pending(self) -> int:
        return len(self.tokens) - (len(self.slot.tokens) if self.slot else 0)


class _Job:
    """One request while its tokens are drafted."""

    def __init__(self, request: DraftRequest) -> None:
        self.request = request
        self.drafts: list[Drafted] = []
        self.active: list[tuple[_Followed, Drafted]] = []

    def goes_on(self, depth: int) -> bool:
        if depth >= len(self.request.floors) or not self.active:
            return False
        total = 0.0
        for _, drafted in self.active:
            chance = 1.0
            for _, probability in drafted.guesses:
                chance *= self.request.chances[probability_bin(probability)]
            total += chance
        return total >= self.request.floors[depth] * len(self.active)


class DraftEngine:
    """Drafts for the sequences of several targets in shared decodes and a shared cache."""

    def __init__(self, backend: Backend, clock_ms: Callable[[], float]) -> None:
        self._backend = backend
        self._limits = backend.limits
        self._clock_ms = clock_ms
        self.costs = CostCurve()
        self.cache = KvCache(backend, self.costs, 0, clock_ms)
        self.followed: dict[tuple[str, str], _Followed] = {}  # least recently used first
        self.served = self.drafted_tokens = self.steps = 0

    def draft(self, requests: list[DraftRequest]) -> list[DraftReply]:
        started_ms = self._clock_ms()
        self.expire()
        for request in requests:
            for sequence_id in request.finished:
                self._drop((request.target, sequence_id))
        jobs = [_Job(request) for request in requests]
        busy: dict[_Followed, int] = {}  # with the cells that each may still fill
        for job in jobs:
            budget = job.request.prefill_tokens
            for item in job.request.items:
                budget -= self._prepare(job, item, budget, busy)

        depth, planned_ms = 0, self._clock_ms() - started_ms
        length = sum(len(followed.tokens) for followed in busy) // max(1, len(busy))
        step_ms, token_ms = self.costs.step_ms(length), self.costs.prefill_token_ms(length)
        while going := [job for job in jobs if job.goes_on(depth)]:
            pending = [followed.pending for job in going for followed, _ in job.active]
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
        return [DraftReply(job.drafts, busy_ms, step_ms, token_ms) for job in jobs]

    def expire(self) -> None:
        for key, followed in list(self.followed.items()):
            if self._clock_ms() - followed.used_ms < _FORGET_AFTER_MS:
                break
            self._drop(key)

    def _prepare(self, job: _Job, item: DraftItem, budget: int, busy: dict[_Followed, int]) -> int:
        """Bring one sequence up to date, and return how many tokens that decoded."""
        key = job.request.target, item.id
        if self.followed.get(key) in busy:  # a call that its target gave up on came first
            job.drafts.append(Drafted(item.id, [], lost=True))
            return 0
        if item.opening is not None:
            self._drop(key)
            self.followed[key] = _Followed(item.opening)
            self.served += 1
        drafted = Drafted(item.id, [], lost=key not in self.followed)
        job.drafts.append(drafted)
        if drafted.lost:
            return 0
        followed = self.followed[key] = self.followed.pop(key)
        followed.used_ms = self._clock_ms()
        last = self._limits.vocabulary_size - 1  # the target's may be padded further
        followed.tokens[item.start :] = [min(token, last) for token in item.tokens]
        if followed.slot is not None:
            agreed = min(item.start, len(followed.slot.tokens))
            agreed = common_length(followed.slot.tokens, followed.tokens, agreed)
            self.cache.rewind(followed.slot, min(agreed, len(followed.tokens) - 1))

        decoded = 0
        if self._seat(followed, len(job.request.floors), busy):
            riding = max(1, min(RIDING_TOKENS, self._limits.batch_tokens // self._limits.parallel))
            while followed.pending > riding and decoded < budget:
                size = min(followed.pending - 1, budget - decoded, self._limits.batch_tokens)
                self._decode([(followed, size)], BatchKind.PREFILL_CHUNK)
                decoded += size
                busy[followed] -= size
            if followed.pending <= riding:
                job.active.append((followed, drafted))
                return decoded
        drafted.backlog_tokens, drafted.refused = followed.pending, followed not in busy
        return decoded

    def _seat(self, followed: _Followed, depth: int, busy: dict[_Followed, int]) -> bool:
        """Find it an id and cells, at the cost of sequences that are not in this call."""
        if len(followed.tokens) + depth > self._limits.ctx_size:
            return False
        if len(busy) >= self._limits.parallel:
            return False
        seated = [f for f in self.followed.values() if f.slot and f is not followed]
        spare = [f for f in reversed(seated) if f not in busy]
        if followed.slot is None:
            if len(seated) >= self._limits.sequence_ids:
                self._unseat(spare.pop())
            prefix = Prefix(followed.opening.salt, followed.tokens)
            match = self.cache.match(prefix, len(followed.tokens) - 1)
            followed.slot = self.cache.acquire(prefix.salt, match)
        needed = followed.pending + depth
        while needed + sum(busy.values()) > self.cache.available_cells:
            if not spare:
                self._unseat(followed)  # what it has pinned may be promised to others
                return False
            self._unseat(spare.pop())
        busy[followed] = needed
        return True

    def _step(self, jobs: list[_Job]) -> None:
        batch = [(followed, followed.pending) for job in jobs for followed, _ in job.active]
        rows = iter(self._decode(batch, BatchKind.DECODE_STEP))
        for job in jobs:
            job.active = [
                (followed, drafted)
                for followed, drafted in job.active
                if self._guess(followed, drafted, next(rows), job.request.runners_up)
            ]

    def _guess(self, followed: _Followed, drafted: Drafted, row: Logits, runner_up: bool) -> bool:
        """Sample as the target will, noise and all. Returns whether more can follow."""
        settings, position = followed.opening.sampling, len(followed.tokens)
        if max(settings.logit_bias, default=0) >= len(row):
            return False
        adjust(row, settings, followed.tokens, followed.opening.prompt_tokens)
        try:
            token = sample(row, settings, position)
            probability = confidence(row, token)
            if runner_up:
                row[token] = -np.inf
                second = sample(row, settings, position)
                drafted.runners_up.append((second, (1 - probability) * confidence(row, second)))
        except ValueError:
            return False
        drafted.guesses.append((token, probability))
        followed.tokens.append(token)
        self.drafted_tokens += 1
        return token not in self._limits.end_tokens

    def _decode(self, batch: list[tuple[_Followed, int]], kind: BatchKind) -> Logits:
        slots, entries = [], []
        for followed, size in batch:
            assert followed.slot is not None
            cached = len(followed.slot.tokens)
            tokens = followed.tokens[cached : cached + size]
            rows = int(kind is BatchKind.DECODE_STEP)
            slots.append(followed.slot)
            entries.append(BatchEntry(followed.slot.seq_id, kind, tokens, cached, rows))
        self.cache.make_room(sum(size for _, size in batch))
        started_ms = self._clock_ms()
        logits = self._backend.decode(entries)
        self.costs.observe(shape_of(entries), self._clock_ms() - started_ms)
        self.steps += 1
        for slot, entry in zip(slots, entries, strict=True):
            self.cache.record(slot, entry, entry.n_tokens)
        return logits

    def _unseat(self, followed: _Followed) -> None:
        if followed.slot is not None:
            self.cache.release(followed.slot)
            followed.slot = None

    def _drop(self, key: tuple[str, str]) -> None:
        if key in self.followed:
            self._unseat(self.followed.pop(key))
