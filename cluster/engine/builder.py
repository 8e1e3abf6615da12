"""The batch builder: running sequences first, then prefill within the inter-token target."""

import math
from typing import NamedTuple

import numpy as np

from caravan.cluster.arrays import Floats, Ints
from caravan.cluster.backend import Limits
from caravan.cluster.batch import BatchEntry, BatchKind
from caravan.cluster.costs import DEFAULT_INTER_TOKEN_MS, CostCurve, Shape, shape_of
from caravan.cluster.engine.verifier import NO_DRAFT, Draft
from caravan.cluster.sequence import Live

# Without an inter-token target of the user's, a batch is never so small that its tokens cost much
# more than those of a large one.
_SMALL_BATCH_TOKENS = np.array([16, 32, 64])
_SMALL_BATCH_PREMIUM = 1.5
# With no stream to stall, chunks only have to let newcomers and cancellations in.
_UNHURRIED_CHUNK_TOKENS = 256
_CHUNK_TOKENS = np.unique(np.geomspace(4, 2048, 28).round().astype(np.int64))
_LONGEST_STEP_TOKENS = 64
_JUST_BEGUN_TOKENS = 6
# Shorter prompts overtake a long one until it has waited this many times what it has left to do.
_PATIENCE = 8.0
# Templates render the start of a reply differently once it is history, so a checkpoint at the
# very end of a prompt would miss the next turn.
_CHECKPOINT_MARGIN_TOKENS = 8


class Work(NamedTuple):
    sequence: Live
    entry: BatchEntry
    draft: Draft


def checkpoint_at(sequence: Live) -> int:
    return sequence.prompt_tokens - _CHECKPOINT_MARGIN_TOKENS


def _work(sequence: Live, kind: BatchKind, n_known: int, rows: int, draft: Draft) -> Work:
    assert sequence.slot is not None
    cached = sequence.cached
    tokens = sequence.tokens[cached : cached + n_known] + draft.tokens
    entry = BatchEntry(sequence.slot.seq_id, kind, tokens, cached, rows, draft.branches)
    return Work(sequence, entry, draft)


class BatchBuilder:
    def __init__(self, limits: Limits, costs: CostCurve, inter_token_ms: float | None) -> None:
        self._limits = limits
        self._costs = costs
        self._inter_token_ms = inter_token_ms

    def split(self, running: list[Live]) -> tuple[list[Live], list[Live]]:
        """Those that take a decode step, and those with a run too long for one."""
        longest = min(_LONGEST_STEP_TOKENS, self._limits.batch_tokens // self._limits.parallel)
        stepping: list[Live] = []
        prefilling: list[Live] = []
        for sequence in running:
            steps = sequence.generating and sequence.pending <= longest
            (stepping if steps else prefilling).append(sequence)
        return stepping, prefilling

    def plan(
        self, stepping: list[Live], drafts: list[Draft], prefilling: list[Live]
    ) -> list[list[Work]]:
        """The decodes of one step. In llama.cpp's kernels unequal runs attend over each other's
        cells, masked, so prefill gets a decode of its own when that is quicker."""
        steps = [
            _work(s, BatchKind.DECODE_STEP, s.pending, 1 + len(draft.tokens), draft)
            for s, draft in zip(stepping, drafts, strict=True)
        ]
        if not prefilling:
            return [steps] if steps else []
        token_ms = self._costs.prefill_token_ms()
        queue = sorted(prefilling, key=lambda s: s.rank + _PATIENCE * s.pending * token_ms)
        if not steps:
            budget = max(self._fitting_tokens(queue[0], 0.0), _UNHURRIED_CHUNK_TOKENS)
            return [self._chunks(queue, budget, [])]

        steps_ms = self._time_ms(steps)
        budget = shared_budget = self._fitting_tokens(queue[0], steps_ms)
        if not self._inter_token_ms:
            # Prefill fills an efficient batch, and gets at least half of it.
            unit, taken = self._efficient_tokens(queue[0]), _tokens(steps)
            budget = max(budget, _burst_tokens(stepping, queue))
            shared_budget = max(budget, unit * math.ceil(2 * taken / unit) - taken)
            budget = max(budget, unit * math.ceil(taken / unit))
        apart, joined = self._chunks(queue, budget, []), self._chunks(queue, shared_budget, steps)
        if joined:
            extra_tokens = _tokens(joined) - _tokens(apart)
            apart_ms = steps_ms + self._time_ms(apart) + extra_tokens * token_ms
            if self._time_ms(steps + joined) <= apart_ms:
                return [steps + joined]
        return [steps, apart]

    def _time_ms(self, batch: list[Work]) -> float:
        return float(self._costs.predict_ms(shape_of([work.entry for work in batch]))[0])

    def _chunk_ms(self, sequence: Live, sizes: Ints) -> Floats:
        cached = sequence.cached
        return self._costs.predict_ms(Shape(sizes, 1, cached, sizes * (cached + sizes // 2)))

    def _fitting_tokens(self, first: Live, spent_ms: float) -> int:
        left_ms = (self._inter_token_ms or DEFAULT_INTER_TOKEN_MS) - spent_ms
        fitting = _CHUNK_TOKENS[self._chunk_ms(first, _CHUNK_TOKENS) <= left_ms]
        return int(fitting.max(initial=_CHUNK_TOKENS[0]))

    def _efficient_tokens(self, first: Live) -> int:
        each_ms = self._chunk_ms(first, _SMALL_BATCH_TOKENS) / _SMALL_BATCH_TOKENS
        return int(_SMALL_BATCH_TOKENS[(each_ms <= _SMALL_BATCH_PREMIUM * each_ms[-1]).argmax()])

    def _chunks(self, queue: list[Live], budget: int, beside: list[Work]) -> list[Work]:
        budget = min(budget, self._limits.batch_tokens - _tokens(beside))
        rows = self._limits.output_rows - sum(work.entry.n_outputs for work in beside)
        chunks = []
        for sequence in queue:
            if budget <= 0 or rows <= 0:
                break
            size = min(sequence.pending, budget)
            if not self._limits.rewindable and sequence.cached < checkpoint_at(sequence):
                size = min(size, checkpoint_at(sequence) - sequence.cached)
            if sequence.scoring_prompt:
                size = outputs = min(size, rows)
            else:
                outputs = int(size == sequence.pending)
            chunks.append(_work(sequence, BatchKind.PREFILL_CHUNK, size, outputs, NO_DRAFT))
            budget -= size
            rows -= outputs
        return chunks


def _burst_tokens(stepping: list[Live], queue: list[Live]) -> int:
    """Short prompts that came with the streams are read at once, so that all step together.

    Started one by one they would also end one by one, in batches too small to be efficient.
    """
    if any(len(s.tokens) - s.prompt_tokens > _JUST_BEGUN_TOKENS for s in stepping):
        return 0
    short = sum(s.pending for s in queue if s.pending <= _LONGEST_STEP_TOKENS)
    return min(_UNHURRIED_CHUNK_TOKENS, short)


def _tokens(batch: list[Work]) -> int:
    return sum(work.entry.n_tokens for work in batch)
