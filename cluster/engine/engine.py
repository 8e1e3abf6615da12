"""A target's step: schedule, draft, plan, decode, verify, commit."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import asdict, replace

from caravan.cluster.backend import Backend, BatchEntry, BatchKind, Clock, Grammar, Logits
from caravan.cluster.costs import CostCurve
from caravan.cluster.engine.builder import BatchBuilder, BatchItem
from caravan.cluster.engine.next_token import take_forced
from caravan.cluster.engine.protocol import Emit, TargetEngine, failure, refusal, settings_refusal
from caravan.cluster.engine.scheduler import Scheduler
from caravan.cluster.engine.slices import AdapterSlices
from caravan.cluster.engine.verifier import NOTHING_KEPT, verify
from caravan.cluster.kv.cache import KvCache
from caravan.cluster.kv.prefixes import BLOCK_TOKENS, Prefix, resume_mark
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.media import ChunkEmbedding
from caravan.cluster.messages import GUESSED, Prefilled, Progress, Sequence, adapter_key
from caravan.cluster.routing.messages import AdapterReport, Report
from caravan.cluster.sampling.row import logprob
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.head import HeadClient
from caravan.cluster.speculation.proposals import NO_DRAFT, Draft
from caravan.cluster.speculation.speculator import Forecast, Speculator
from caravan.cluster.status import ReplicaStatus, Totals

_STARTING_MS = 50.0  # of one step, for setting sequences up


class _Unstarted(NamedTuple):
    request: Sequence
    grammar: Grammar | None  # the whole group's
    offered: SavedState | None
    arrived_ms: float


class Engine(TargetEngine):
    """Everything that a target does, apart from threads and calls."""

    def __init__(
        self,
        backend: Backend,
        emit: Emit,
        clock_ms: Clock,
        *,
        speculation: Literal["auto", "off"] | int = "auto",
        inter_token_ms: float | None = None,
        ram_bytes: int = 0,
        copy_clock_ms: Clock | None = None,
    ) -> None:
        self.limits = limits = backend.limits
        self._sampler = backend.sampler
        # Memory without history may take a checkpoint when tokens are kept, which needs the device.
        self._keeps_early = limits.memory.keeps_history
        self._emit = emit
        self._clock_ms = clock_ms
        self.costs = CostCurve()
        self.cache = KvCache(backend, self.costs, ram_bytes, copy_clock_ms or clock_ms)
        self.scheduler = Scheduler(self.cache, limits, self._ask_for_media)
        self._builder = BatchBuilder(limits, self.costs, inter_token_ms)
        self.slices = AdapterSlices(backend, self.costs, inter_token_ms, clock_ms)
        self.speculator: Speculator | None = None
        if speculation not in ("off", 0):
            gamma = speculation if isinstance(speculation, int) else None
            self.speculator = Speculator(limits, self.costs, gamma, inter_token_ms, clock_ms)
        self.totals = Totals()
        self.sequences: dict[str, SequenceState] = {}
        if backend.head:
            self.use_drafter(HeadClient(backend.head, self.sequences, limits, clock_ms))
        self._unstarted: dict[str, _Unstarted] = {}
        self._announced: dict[str, list[int]] = {}

    @property
    def busy(self) -> bool:
        if self.scheduler.only_waits:
            return bool(self._unstarted) and self._seats_taken < self.limits.parallel
        return bool(self._seats_taken or self._unstarted)

    @property
    def _seats_taken(self) -> int:
        return len(self.sequences) - len(self.scheduler.awaiting_media)

    def add(
        self, request: Sequence, grammar: Grammar | None = None, offered: SavedState | None = None
    ) -> None:
        """One sequence, at once and with every check."""
        self.cancel(request.id)
        if cause := settings_refusal(request, self.limits):
            self._emit([failure(request, cause)])
        else:
            self._start(request, grammar, offered, self._clock_ms())

    def add_group(
        self, requests: list[Sequence], grammar: Grammar | None, offered: SavedState | None
    ) -> None:
        """A started sequence has its own tokens and grammar, so all but the first await a seat."""
        for request in requests:
            self.cancel(request.id)
            self._unstarted[request.id] = _Unstarted(request, grammar, offered, self._clock_ms())
        if requests:
            self._start_waiting(requests[0].id)

    def _start_waiting(self, sequence_id: str) -> None:
        request, grammar, offered, arrived_ms = self._unstarted.pop(sequence_id)
        self._start(request, grammar and grammar.copy(), offered, arrived_ms)

    def _fill_seats(self) -> None:
        deadline_ms = self._clock_ms() + _STARTING_MS
        while self._unstarted and self._seats_taken < self.limits.parallel:
            self._start_waiting(next(iter(self._unstarted)))
            if self._clock_ms() > deadline_ms:
                break

    def _start(
        self,
        request: Sequence,
        grammar: Grammar | None,
        offered: SavedState | None,
        arrived_ms: float,
    ) -> None:
        if cause := refusal(request, self.limits):
            self._emit([failure(request, cause)])
            return
        sequence = SequenceState(request, self.limits, arrived_ms, grammar, offered)
        self.sequences[request.id] = sequence
        self.scheduler.add(sequence)
        self._announce(sequence)
        try:
            take_forced(sequence, self.limits.end_tokens)
        except ValueError as error:
            sequence.fail(str(error))
        if sequence.finish:
            self._publish([sequence])

    def _announce(self, sequence: SequenceState) -> None:
        """The router should send this prefix here from now on, not only once it is computed."""
        hashes = sequence.hashes.copy()
        if not (self.limits.memory.keeps_history or sequence.is_receiving):
            # A follower can fork off what is still to come.
            hashes += map(resume_mark, sequence.hashes[sequence.cached // BLOCK_TOKENS + 1 :])
        self.cache.block_index.add(hashes)
        self.cache.block_index.remove(self._announced.get(sequence.request.id, ()))
        self._announced[sequence.request.id] = hashes

    def read_up_to(self, sequence: SequenceState, n_tokens: int | None) -> None:
        """It keeps its seat and its cells there. None lets it go on."""
        sequence.reads_up_to = n_tokens
        self._announce(sequence)

    def _ask_for_media(self, sequence: SequenceState, chunks: set[str]) -> None:
        request = sequence.request
        self._emit([Progress(request.id, request.attempt, wants_media=sorted(chunks))])

    def supply(self, sequence_id: str, embeddings: list[ChunkEmbedding]) -> None:
        sequence = self.sequences.get(sequence_id)
        if sequence is None or sequence.generating:
            return
        shapes = {c.id: (c.cells, self.limits.embedding_width) for c in sequence.request.media}
        if any(shapes.get(one.id) != one.rows.shape for one in embeddings):
            self._emit([failure(sequence.request, "the projector does not fit this model")])
            self.cancel(sequence_id)
            return
        sequence.embeddings |= {one.id: one for one in embeddings}
        self.scheduler.supplied(sequence)

    def cancel(self, sequence_id: str) -> None:
        self._unstarted.pop(sequence_id, None)
        if sequence := self.sequences.pop(sequence_id, None):
            self.totals.served += sequence.generating or sequence.finish in ("stop", "length")
            self.scheduler.remove(sequence)
            self.cache.block_index.remove(self._announced.pop(sequence_id))
            if self.speculator:
                self.speculator.forget(sequence)

    def report(self, identity: ReplicaStatus, snapshot: bool = False) -> Report:
        running, waiting = self.scheduler.running, self.scheduler.waiting
        added, removed = self.cache.block_index.changes(snapshot)
        status = replace(
            identity,
            **asdict(self.totals),
            **self.cache.usage(),
            running=len(running),
            waiting=len(waiting) + len(self._unstarted),
            awaiting_media=len(self.scheduler.awaiting_media),
            preemptions=self.scheduler.preemptions,
            adapter=self.slices.describe(),
            adapter_switches=self.slices.switches,
        )
        queued = {s: s.pending - (s.fork_at if s.leader else 0) for s in waiting}
        queued |= {s: max(0, s.pending - 1) for s in running}
        return Report(
            status,
            snapshot=snapshot,
            added=added,
            removed=removed,
            queued_prefill_tokens=sum(queued.values()),
            incoming_tokens=sum(tokens for s, tokens in queued.items() if s.is_receiving),
            step_ms=self.costs.step_ms(),
            token_ms=self.costs.prefill_token_ms(),
            bytes_per_cell=self.limits.bytes_per_cell,
            checkpoint_bytes=self.limits.memory.checkpoint_bytes,
            copy_bytes_per_ms=self.cache.copy_bytes_per_ms,
            fingerprint=self.limits.fingerprint,
            adapters=self._adapter_report() if self.limits.adapters else None,
        )

    def _adapter_report(self) -> AdapterReport:
        in_use = {sequence.request.adapters for sequence in self.sequences.values()}
        return AdapterReport(
            loaded=frozenset(self.limits.adapters),
            active=adapter_key(self.slices.active),
            in_use=frozenset(map(adapter_key, in_use)),
            switch_ms=self.costs.switch_ms,
        )

    def export(self, prompt: Prefix) -> SavedState | None:
        return self.cache.export(prompt)

    def use_drafter(self, client: DraftClient) -> None:
        if self.speculator:
            self.speculator.client = client

    def step(self) -> None:
        if self._unstarted:
            self._fill_seats()
        if not self._seats_taken:
            if self.speculator:
                self.speculator.rest()
            return
        self.scheduler.schedule(self._clock_ms())
        switches = self.slices.switches
        stepping, prefilling = self._builder.split(self.slices.choose(self.scheduler.running))
        started_ms, made = self._clock_ms(), self.totals.generated_tokens
        drafts = self._propose(stepping, prompts_wait=bool(prefilling))
        for batch in self._builder.plan(stepping, drafts, prefilling):
            self._prepare(batch)
            entries = [item.entry for item in batch]
            logits = self.cache.decode(entries, partial(self._keep_early, batch))
            self._commit(with_rows(batch, logits))
            self.totals.steps += 1
        if self.speculator and stepping and not prefilling and switches == self.slices.switches:
            tokens, elapsed_ms = self.totals.generated_tokens - made, self._clock_ms() - started_ms
            self._observe(self.speculator.forecast, tokens, elapsed_ms)

    def _observe(self, forecast: Forecast, tokens: int, elapsed_ms: float) -> None:
        assert self.speculator is not None
        self.totals.decode_ms += elapsed_ms
        self.totals.plain_decode_ms += self.speculator.observe(forecast, tokens, elapsed_ms)

    def _prepare(self, batch: list[BatchItem]) -> None:
        memory = self.limits.memory
        for sequence, entry, draft in batch:
            if draft.tokens and sequence.slot and memory.needs_bookmark(entry.n_tokens):
                self.cache.bookmark(sequence.slot)
            if sequence.request.reports_prefill and not sequence.generating:
                self.report_prefill(sequence)

    def report_prefill(self, sequence: SequenceState) -> None:
        request = sequence.request
        if sequence.cached < sequence.prompt_tokens:
            prefilled = Prefilled(sequence.cached_tokens or 0, sequence.cached)
            self._emit([Progress(request.id, request.attempt, prefilled=prefilled)])

    def _propose(
        self, stepping: list[SequenceState], prompts_wait: bool, flights: int = 1
    ) -> list[Draft]:
        if not self.speculator or not stepping:
            return [NO_DRAFT] * len(stepping)
        budget_tokens = min(
            self.scheduler.spare_cells,
            self.limits.output_rows - len(stepping),
            self.limits.batch_tokens - sum(sequence.pending for sequence in stepping),
        )
        # A head that attends over our cells asks for free ones, though it writes none.
        self.cache.make_room(len(stepping))
        drafts = self.speculator.propose(stepping, budget_tokens, prompts_wait, flights)
        gamma = sum(len(draft.tokens) for draft in drafts) / len(drafts)
        self.totals.gamma += 0.1 * (gamma - self.totals.gamma)
        return drafts

    def _is_kept_early(self, draft: Draft) -> bool:
        """An entry with no guess is kept whatever its logits are, so it need not await them."""
        return self._keeps_early and not (draft.tokens or draft.branches)

    def _keep_early(self, batch: list[BatchItem]) -> None:
        for sequence, entry, draft in batch:
            if self._is_kept_early(draft):
                self._keep(sequence, entry, len(entry.input_tokens), None)

    def _commit(self, decoded: Iterable[tuple[BatchItem, Logits]]) -> None:
        unkept, answered = [], []
        for (sequence, entry, draft), rows in decoded:
            known = len(entry.input_tokens) - len(draft.tokens)
            if not self._is_kept_early(draft):
                unkept.append((sequence, entry, known))
            if entry.kind is BatchKind.PREFILL_CHUNK and sequence.scoring_prompt:
                rows = _score_prompt(sequence, entry.cached_len, rows)
            if entry.cached_len + known == len(sequence.tokens):
                sequence.generating = True
                sequence.embeddings.clear()
                if sequence.room <= 0:
                    sequence.finish = "length"
                answered.append((sequence, rows, draft))
        verdicts = verify(answered, self.limits.end_tokens, self._sampler)
        for sequence, entry, known in unkept:
            accepted, branch = verdicts.get(sequence, NOTHING_KEPT)
            self._keep(sequence, entry, known + accepted, branch)
        if answered:
            self._publish([sequence for sequence, _, _ in answered])

    def _keep(
        self, sequence: SequenceState, entry: BatchEntry, n_kept: int, branch: int | None
    ) -> None:
        assert sequence.slot is not None
        self.cache.record(sequence.slot, entry, n_kept, branch)
        self.cache.end_bookmark(sequence.slot)
        self._announce_progress(sequence, entry)

    def _announce_progress(self, sequence: SequenceState, entry: BatchEntry) -> None:
        if entry.kind is BatchKind.PREFILL_CHUNK and not self.limits.memory.keeps_history:
            self._announce(sequence)

    def _publish(self, sequences: list[SequenceState]) -> None:
        events = [sequence.take_progress() for sequence in sequences]
        self._emit(events)
        totals = self.totals
        for sequence, event in zip(sequences, events, strict=True):
            if event.cached_tokens is not None:
                totals.prompt_tokens += sequence.prompt_tokens
                totals.cached_tokens += event.cached_tokens
            totals.generated_tokens += len(event.tokens)
            for origin in event.origins:
                totals.accepted_prediction_tokens += origin in GUESSED
            totals.rejected_prediction_tokens += event.rejected_tokens
            if event.finish:
                self.cancel(event.id)


def with_rows(batch: list[BatchItem], logits: Logits) -> Iterator[tuple[BatchItem, Logits]]:
    row = 0
    for item in batch:
        yield item, logits[row : (row := row + item.entry.n_outputs)]


def _score_prompt(sequence: SequenceState, start: int, rows: Logits) -> Logits:
    """Take the logprobs of the prompt tokens that these rows predict, and return the last row."""
    following = sequence.tokens[start + 1 : start + 1 + len(rows)]
    alternatives = sequence.request.logprobs or 0
    sequence.prompt_logprobs[start:] = [
        logprob(row, token, alternatives) for row, token in zip(rows, following, strict=False)
    ]
    return rows[-1:]
