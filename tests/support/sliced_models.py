"""A real model's slices as one line, all in this process."""

from itertools import pairwise

import numpy as np

from caravan.cluster.backend import BatchEntry, BatchKind
from caravan.cluster.engine.pipeline import PipelinedEngine
from caravan.cluster.specs import EngineSpec
from caravan.cluster.stages.line import Line
from caravan.llama.slice_backend import SliceBackend
from caravan.llama.slicing import ModelSlice, layer_table
from tests.support.disk import DiskHarness
from tests.support.scripted import Clock, Harness
from tests.support.scripted_line import ScriptedRing


def spec_of(path, **settings):
    settings = {"kv_cells": 512, "parallel": 4} | settings
    return EngineSpec(id="t", router="r", model="m", path=str(path), threads=1, **settings)


def write_slice(path, layers, folder):
    cut = ModelSlice(path, layers)
    (folder / cut.name).write_bytes(cut.read(0, cut.size_bytes))
    return folder / cut.name


def write_slices(path, stages, folder):
    """Of about equal lengths."""
    bounds = layer_table(path).bounds
    chosen = [bounds[n * (len(bounds) - 1) // stages] for n in range(stages + 1)]
    return [write_slice(path, range(*pair), folder) for pair in pairwise(chosen)]


class TimedSlice(SliceBackend):
    """With a clock that only decodes move, so that every run makes the same choices."""

    def __init__(self, path, **settings):
        super().__init__(spec_of(path, **settings))
        self.clock = Clock()

    def forward(self, entries, hidden):
        self.clock.now_ms += 4 * (1 + 0.02 * len(hidden))
        return super().forward(entries, hidden)


def line_of(stages):
    *upstream, last = stages
    return Line(last, ScriptedRing(upstream, last.clock), last.clock)


class SlicedHarness(Harness):
    def __init__(self, stages, **settings):
        self.line = line_of(stages)
        super().__init__(stages[-1], **settings)

    def _make_engine(self, **settings):
        return PipelinedEngine(self.line, self._receive, self.clock, **settings)


class SlicedDiskHarness(DiskHarness, SlicedHarness):
    """Takes a folder, and then the stages."""


def ragged_logits(backend, prompt_tokens=70):
    """Of prompts, steps and runs of guesses, in batches whose sequences differ in length."""
    text, lengths, found = iter(np.random.default_rng(1).integers(10, 250, 999).tolist()), {}, []
    batches = [
        [(0, prompt_tokens, 0)],
        [(2, 9, 1), (0, 5, 2), (1, 40, 1)],
        *[[(0, 1, 1), (1, 1, 1), (2, 1, 1)]] * 3,
        [(1, 4, 4), (0, 1, 1), (2, 3, 3)],
        [(2, 1, 1)],
    ]
    for batch in batches:
        entries = []
        for seq_id, size, outputs in batch:
            tokens, start = [next(text) for _ in range(size)], lengths.get(seq_id, 0)
            entries.append(BatchEntry(seq_id, BatchKind.PREFILL_CHUNK, tokens, start, outputs))
            lengths[seq_id] = start + size
        found.append(backend.decode(entries).copy())
    return np.concatenate(found)
