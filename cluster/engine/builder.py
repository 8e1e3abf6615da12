"""The batch builder: running sequences first, then prefill within the inter-token target."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy as np

from caravan.cluster.backend import BatchEntry, BatchKind, Floats, Ints, Limits
from caravan.cluster.costs import DEFAULT_INTER_TOKEN_MS, BatchShape, CostCurve, shape_of
from caravan.cluster.media import MediaPiece
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.proposals import NO_DRAFT, Draft

# Without an inter-token target of the user's, a batch is never so small that its tokens cost much
# more than those of a large one.
_SMALL_BATCH_TOKENS = np.array([16, 32, 64])
_SMALL_BATCH_PREMIUM = 1.5
# With no stream to stall, chunks only have to let newcomers and cancellations in.
_IDLE_CHUNK_TOKENS = 256
# A prefill replica sends each chunk's cells on, and a large transfer stalls a decoder on a CPU.
_HANDED_OVER_CHUNK_TOKENS = 64
_CHUNK_TOKENS = np.unique(np.geomspace(4, 2048, 28).round().astype(np.int64))
_PIPELINED_CHUNK_TOKENS = 2 ** np.arange(4, 12)
_MAX_DECODE_STEP_TOKENS = 64  # more pending tokens than this are prefilled in chunks
_NEW_STREAM_TOKENS = 6  # a stream with no more output than this has only just begun
# Shorter prompts overtake a long one until it has waited this many times what it has left to do.
_OVERTAKING_RATIO = 8.0


class BatchItem(NamedTuple):
    sequence: SequenceState
    entry: BatchEntry
    draft: Draft


class LineLoad(NamedTuple):
    """What a step's prefill has to allow for, in a line of stages."""

    stages: int = 1
    has_streams: bool = False  # in any of the steps that are in flight


_NO_LINE = LineLoad()


def _item(
    sequence: SequenceState, kind: BatchKind, n_known: int, rows: int, draft: Draft
) -> BatchItem:
    assert sequence.slot is not None
    cached = sequence.cached
    tokens = sequence.tokens[cached : cached + n_known] + draft.tokens
    entry = BatchEntry(sequence.slot.seq_id, kind, tokens, cached, rows, draft.branches)
    return BatchItem(sequence, entry, draft)


class BatchBuilder:
    def __init__(self, limits: Limits, costs: CostCurve, inter_token_ms: float | None) -> None:
        self._limits = limits
        self._costs = costs
        self._inter_token_ms = inter_token_ms

    def split(
        self, running: list[SequenceState]
    ) -> tuple[list[SequenceState], list[SequenceState]]:
        """Those that take a decode step, and those with a run too long for one."""
        longest = min(_MAX_DECODE_STEP_TOKENS, self._limits.batch_tokens // self._limits.parallel)
        stepping: list[SequenceState] = []
        prefilling: list[SequenceState] = []
        for sequence in running:
            if sequence.generating and sequence.pending <= longest:
                stepping.append(sequence)
            elif not sequence.is_paused:
                prefilling.append(sequence)
        return stepping, prefilling

    def plan(
        self,
        stepping: list[SequenceState],
        drafts: list[Draft],
        prefilling: list[SequenceState],
        line: LineLoad = _NO_LINE,
    ) -> list[list[BatchItem]]:
        """The decodes of one step."""
        batches = self._batches(stepping, drafts, prefilling, line)
        if any(sequence.spans for sequence in prefilling):
            batches = [part for batch in batches for part in _media_apart(batch)]
        if self._limits.memory.has_state:
            return [runs for batch in batches for runs in _equal_runs(batch)]
        return batches

    def _batches(
        self,
        stepping: list[SequenceState],
        drafts: list[Draft],
        prefilling: list[SequenceState],
        line: LineLoad,
    ) -> list[list[BatchItem]]:
        """In llama.cpp's kernels unequal runs attend over each other's cells, masked, so prefill
        gets a decode of its own when that is quicker."""
        steps = [
            _item(s, BatchKind.DECODE_STEP, s.pending, 1 + len(draft.tokens), draft)
            for s, draft in zip(stepping, drafts, strict=True)
        ]
        if not prefilling:
            return [steps] if steps else []
        token_ms = self._costs.prefill_token_ms()
        queue = sorted(prefilling, key=lambda s: s.rank + _OVERTAKING_RATIO * s.pending * token_ms)
        if not steps:
            return [self._chunks(queue, self._budget_without_steps(queue, line), [])]
        steps_ms = self._time_ms(steps)
        apart_budget, joined_budget = self._prefill_budgets(queue, steps, steps_ms, line.stages)
        apart = self._chunks(queue, apart_budget, [])
        if self._limits.memory.has_state:
            return [steps, apart]
        joined = self._chunks(queue, joined_budget, steps)
        # The two may prefill unequal numbers of tokens, so the difference is priced in.
        apart_ms = steps_ms + self._time_ms(apart) + (_tokens(joined) - _tokens(apart)) * token_ms
        if joined and self._time_ms(steps + joined) <= apart_ms:
            return [steps + joined]
        return [steps, apart]

    def _budget_without_steps(self, queue: list[SequenceState], line: LineLoad) -> int:
        first = queue[0]
        budget = self._fitting_tokens(first, 0.0)
        if line.has_streams:
            return budget if self._inter_token_ms else max(budget, self._efficient_tokens(first))
        budget = max(budget, _HANDED_OVER_CHUNK_TOKENS if first.reads_up_to else _IDLE_CHUNK_TOKENS)
        if line.stages == 1:
            return budget
        # Large chunks are efficient, but stages idle while the first fills the line.
        sizes = _PIPELINED_CHUNK_TOKENS[budget >= _PIPELINED_CHUNK_TOKENS]
        chunks = sum(len(s.tokens) - (s.cached_tokens or 0) for s in queue) / sizes
        return int(sizes[((chunks + line.stages - 1) * self._chunk_ms(first, sizes)).argmin()])

    def _prefill_budgets(
        self, queue: list[SequenceState], steps: list[BatchItem], steps_ms: float, stages: int
    ) -> tuple[int, int]:
        """Tokens of prefill in a decode of its own, and in one that it shares with `steps`."""
        budget = self._fitting_tokens(queue[0], steps_ms)
        if self._inter_token_ms:
            return budget, budget
        # Prefill fills a batch of an efficient size, and gets at least half of it.
        unit, taken = self._efficient_tokens(queue[0]), _tokens(steps)
        budget = max(budget, _burst_tokens(steps, queue) // stages)
        apart, joined = unit * math.ceil(taken / unit), unit * math.ceil(2 * taken / unit) - taken
        return max(budget, apart), max(budget, joined)

    def _time_ms(self, batch: list[BatchItem]) -> float:
        return float(self._costs.predict_ms(shape_of([item.entry for item in batch]))[0])

    def _chunk_ms(self, sequence: SequenceState, sizes: Ints) -> Floats:
        cached = sequence.cached
        return self._costs.predict_ms(BatchShape(sizes, 1, cached, sizes * (cached + sizes // 2)))

    def _fitting_tokens(self, first: SequenceState, spent_ms: float) -> int:
        left_ms = (self._inter_token_ms or DEFAULT_INTER_TOKEN_MS) - spent_ms
        fitting = _CHUNK_TOKENS[self._chunk_ms(first, _CHUNK_TOKENS) <= left_ms]
        return int(fitting.max(initial=_CHUNK_TOKENS[0]))

    def _efficient_tokens(self, first: SequenceState) -> int:
        each_ms = self._chunk_ms(first, _SMALL_BATCH_TOKENS) / _SMALL_BATCH_TOKENS
        return int(_SMALL_BATCH_TOKENS[(each_ms <= _SMALL_BATCH_PREMIUM * each_ms[-1]).argmax()])

    def _chunks(
        self, queue: list[SequenceState], budget: int, beside: list[BatchItem]
    ) -> list[BatchItem]:
        budget = min(budget, self._limits.batch_tokens - _tokens(beside))
        rows = self._limits.output_rows - sum(item.entry.n_outputs for item in beside)
        chunks: list[BatchItem] = []
        for sequence in queue:
            if budget <= 0 or rows <= 0:
                break
            assert sequence.slot is not None
            unread = (sequence.reads_up_to or len(sequence.tokens)) - sequence.cached
            size, piece = _next_run(sequence, sequence.slot.until_stop(min(unread, budget)))
            if chunks and size > budget:
                continue
            if sequence.scoring_prompt:
                size = outputs = min(size, rows)
            else:
                outputs = int(size == sequence.pending)
            chunks.append(_item(sequence, BatchKind.PREFILL_CHUNK, size, outputs, NO_DRAFT))
            chunks[-1].entry.media = piece
            budget -= size
            rows -= outputs
        return chunks


def _next_run(sequence: SequenceState, most_tokens: int) -> tuple[int, MediaPiece | None]:
    """Text up to the next media chunk, or a piece of that. One that is not causal comes whole."""
    cached = sequence.cached
    if not (spans := sequence.spans.after(cached)):
        return most_tokens, None
    start, chunk = spans[0]
    if cached < start:
        return min(most_tokens, start - cached), None
    size = min(most_tokens, spans[0].end - cached) if chunk.causal else chunk.cells
    return size, MediaPiece(chunk, sequence.embeddings[chunk.id], cached - start)


def _media_apart(batch: list[BatchItem]) -> list[list[BatchItem]]:
    """A decode takes tokens or embeddings, and is causal or not."""
    text = [item for item in batch if not item.entry.media]
    return ([text] if text else []) + [[item] for item in batch if item.entry.media]


def _equal_runs(batch: list[BatchItem]) -> list[list[BatchItem]]:
    """Recurrent layers take a pass over the weights for each length of run anyway.

    A later pass may move a state without its snapshots, so each is committed before the next.
    """
    items = sorted(batch, key=lambda item: (item.entry.n_tokens, item.entry.seq_id))
    return [list(runs) for _, runs in groupby(items, lambda item: item.entry.n_tokens)]


def _burst_tokens(steps: list[BatchItem], queue: list[SequenceState]) -> int:
    """Short prompts that came with the streams are read at once, so that all step together.

    Started one by one they would also end one by one, in batches too small to be efficient.
    """
    if any(len(s.tokens) - s.prompt_tokens > _NEW_STREAM_TOKENS for s, _, _ in steps):
        return 0
    short = sum(s.pending for s in queue if s.pending <= _MAX_DECODE_STEP_TOKENS)
    return min(_IDLE_CHUNK_TOKENS, short)


def _tokens(batch: list[BatchItem]) -> int:
    return sum(item.entry.n_tokens for item in batch)
