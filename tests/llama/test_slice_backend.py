"""A line of slices on real llama.cpp, against the whole model."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from caravan.cluster.backend import BatchEntry, BatchKind
from caravan.cluster.media import MediaPiece
from caravan.llama.backend import LlamaBackend
from caravan.llama.errors import DecodeError, TokenError
from tests.llama import test_media_in_engine as media
from tests.llama.test_backend import TEXT, check_logprobs
from tests.llama.test_memories import walk
from tests.support.sliced_models import (
    SlicedHarness,
    TimedSlice,
    line_of,
    ragged_logits,
    spec_of,
    write_slice,
    write_slices,
)

KINDS = [
    *("llama3", "experts", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3moe"),
    *("window", "gpt-oss", "qwen35-mtp", "qwen35moe"),
]
# As a slice keeps its memory: every cell of a window, and no snapshots of a state.
LIKE_A_SLICE = {"speculation": "off", "context_options": {"swa_full": True}}


def assert_equal_logits(path, files, **settings):
    settings = LIKE_A_SLICE | settings
    whole = LlamaBackend(spec_of(path, **settings))
    line = line_of([TimedSlice(file, **settings) for file in files])
    np.testing.assert_array_equal(ragged_logits(line), ragged_logits(whole))
    for name in ("weights", "vocabulary", "end_tokens", "bytes_per_cell", "kernels"):
        assert getattr(line.limits, name) == getattr(whole.limits, name)


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_the_whole_models(tiny_path, tmp_path, kind, stages):
    path = tiny_path(kind, layers=6)
    assert_equal_logits(path, write_slices(path, stages, tmp_path))


@pytest.mark.parametrize(("stages", "kernels"), [(2, "auto"), (3, "auto"), (2, "stock")])
def test_so_are_those_of_a_quantised_model_with_a_tied_matrix(
    small_model, tmp_path, stages, kernels
):
    files = write_slices(small_model, stages, tmp_path)
    assert_equal_logits(small_model, files, model_options={"kernels": kernels})


def test_llama_cpp_finds_nothing_to_warn_of_in_the_dummy_vocabulary(tiny_path, tmp_path, caplog):
    TimedSlice(write_slice(tiny_path(), range(1), tmp_path))
    assert not caplog.messages


@pytest.mark.parametrize("kind", ["qwen2", "qwen35"])
def test_a_batch_may_take_several_micro_batches(tiny_path, tmp_path, kind):
    path = tiny_path(kind, layers=4)
    assert_equal_logits(path, write_slices(path, 2, tmp_path), context_options={"n_ubatch": 16})


def test_gemma_3_keeps_its_window_pattern_and_the_attention_scale_of_27b(tiny_path, tmp_path):
    path = tiny_path("gemma3", layers=62, head_size=64, tied=True)
    parts = (range(2), range(2, 27), range(27, 62))  # the first has only windowed layers
    assert_equal_logits(path, [write_slice(path, layers, tmp_path) for layers in parts])


@pytest.mark.parametrize("case", ["mrope with a state", "not causal, in whole windows"])
def test_a_picture_gives_the_whole_models_logits(tiny_path, tmp_path, case):
    scene = media.Scene(tmp_path, tiny_path, case)
    path = tiny_path("qwen35" if "mrope" in case else "window", layers=4)
    [chunk] = scene.layouts[0].chunks
    piece, kind = MediaPiece(chunk, scene.embeddings[chunk.id], 0), BatchKind.PREFILL_CHUNK
    entries = [
        BatchEntry(0, kind, TEXT[:40], 0),
        BatchEntry(0, kind, [0] * chunk.cells, 40, media=piece),
        BatchEntry(0, kind, TEXT[:9], 40 + chunk.cells, 9),
    ]
    line = line_of([TimedSlice(file) for file in write_slices(path, 2, tmp_path)])
    whole = LlamaBackend(spec_of(path, **LIKE_A_SLICE))
    for entry in entries:
        np.testing.assert_array_equal(line.decode([entry]), whole.decode([entry]))


class Counting(TimedSlice):
    def __init__(self, path, seen):
        self.seen = seen
        super().__init__(path)

    def __getattribute__(self, name):
        super().__getattribute__("seen")[name] += 1
        return super().__getattribute__(name)


@pytest.mark.parametrize("kind", ["qwen2", "window", "qwen35"])
def test_whatever_happens_in_a_line_its_logits_are_those_of_a_fresh_decode(
    tiny_path, tmp_path, kind
):
    path, seen = tiny_path(kind, layers=4), Counter()
    files, whole = write_slices(path, 2, tmp_path), LlamaBackend(spec_of(path))
    for seed, gamma in enumerate([3, "auto"]):
        stages = [Counting(file, seen) for file in files]
        harness = SlicedHarness(stages, speculation=gamma, ram_bytes=1 << 26)
        peer = SlicedHarness(list(map(TimedSlice, files)), speculation="off", ram_bytes=1 << 26)
        requests = walk(harness, peer, random.Random(seed))
        results = SimpleNamespace(backend=whole, outputs=harness.outputs, events=harness.events)
        check_logprobs(results, requests)
        seen["preempted"] += harness.engine.scheduler.preemptions
        seen["rejected"] += harness.engine.totals.rejected_prediction_tokens
    wanted = {"share", "save", "restore", "preempted", "rejected"}
    wanted |= {"resume", "bookmark"} if kind == "qwen35" else set()
    assert {name for name in wanted if not seen[name]} == set()


def test_pictures_go_through_all_that_a_lines_engine_does(tiny_path, tmp_path):
    scene, path = (
        media.Scene(tmp_path, tiny_path, "mrope with a state"),
        tiny_path("qwen35", layers=4),
    )
    files, whole = write_slices(path, 2, tmp_path), LlamaBackend(spec_of(path))
    harness, peer = (
        SlicedHarness(list(map(TimedSlice, files)), speculation=gamma, ram_bytes=1 << 26)
        for gamma in (3, "off")
    )
    harness.embedding_of = peer.embedding_of = lambda chunk: scene.embeddings[chunk.id]
    prompts = media.walk(scene, harness, peer, random.Random(0))
    results = SimpleNamespace(backend=whole, outputs=harness.outputs, events=harness.events)
    answered = [name for name in prompts if harness.outputs.get(name)]
    assert len(answered) > 5
    for name in answered:
        scene.check(results, name, prompts[name])


def test_bad_input_reaches_no_layer_and_a_state_fits_no_other_slice(tiny_path, tmp_path):
    first, last = map(TimedSlice, write_slices(tiny_path(), 2, tmp_path))
    entry = BatchEntry(0, BatchKind.PREFILL_CHUNK, [5, 6], 0)
    with pytest.raises(TokenError, match="9999"):
        last.look_up([BatchEntry(0, entry.kind, [9999], 0)])
    with pytest.raises(DecodeError, match="shape"):
        first.forward([entry], last.look_up([entry])[:1])
    first.forward([entry], last.look_up([entry]))
    with pytest.raises(ValueError, match="another model"):
        last.restore(0, first.save(0))
